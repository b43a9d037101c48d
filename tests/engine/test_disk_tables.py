"""N-gram embeddings in the engine, with their table in memory and on disk."""

import json
import shutil

import pytest
import torch

import specloom
from specloom.engine.load import memory
from specloom.engine.model import loaded_of
from specloom.errors import CheckpointError
from specloom.tools.convert.conversion import convert
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from support import tiny

SPEC = """
spec_version: 1
model_type: llama
extends: parts/decoder
layer:
  ngrams:
    match: $layer == 0
    cases:
      true: {block: ngram_embedding, conv_taps: 3, conv_dilation: 2,
             table: {longest: 3, heads: 1, width: 128, buckets: $buckets, boundary: 7}}
      false: null
config: {defaults: {buckets: 10000}}
weights:
  safetensors:
    layer:
      ngrams: {table: ["table.{shard}", table], multipliers: multipliers, sizes: sizes, offsets: offsets,
               k: k, v: v, q_norm: q_norm, k_norm: k_norm, conv_norm: conv_norm, conv: conv}
"""
SIZES = [10007, 10009]
COLUMNS = 64
TABLE_BYTES = sum(SIZES) * COLUMNS * 4
PROMPT = [3, 9, 7, 7, 4, 3, 9, 7, 5] * 5
LAYER = "model.layers.0."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The table is in three shards of unequal heights."""
    folder = tmp_path_factory.mktemp("ngrams")
    tiny.saved(folder)
    (folder / "spec.yaml").write_text(SPEC)
    generator = torch.Generator().manual_seed(0)
    shapes = {"k": (36, 128), "v": (36, 128), "conv": (36, 1, 3), "q_norm": (36,), "k_norm": (36,), "conv_norm": (36,)}
    shapes |= {"table.0": (9000, COLUMNS), "table.1": (9000, COLUMNS), "table.2": (2016, COLUMNS)}
    own = {name: torch.randn(shape, generator=generator) / 3 for name, shape in shapes.items()}
    own["multipliers"] = torch.tensor([23703573157769, 20109073645365, 8052911324071])
    own["sizes"] = torch.tensor(SIZES)
    own["offsets"] = torch.tensor([0, SIZES[0]])
    tiny.edit_tensors(folder, lambda tensors: tensors | {LAYER + name: tensor for name, tensor in own.items()})
    return folder


def load(folder, **options):
    spec = folder / "spec.yaml"
    return specloom.load(folder, spec=spec if spec.exists() else None, **options)


def load_on_disk(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "LARGE_TABLES", 0)
        model = load(folder, **options)
    assert is_on_disk(model)
    return model


def is_on_disk(model):
    (table,) = loaded_of(model).stacks[0].weights.tables
    return table.on_disk


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, {"quantize": "int4"}, {"backend": "reference"}], ids=str
)
def test_a_table_on_disk_gives_the_same_bits(folder, options):
    resident = load(folder, **options)
    assert not is_on_disk(resident)
    assert torch.equal(tiny.logits(load_on_disk(folder, **options), PROMPT), tiny.logits(resident, PROMPT))


def test_only_the_rows_of_a_step_are_read(folder, monkeypatch):
    counts = []
    read = SafetensorsFiles.read

    def counted(self, name, first, count):
        if ".table." in name:
            counts.append(count)
        return read(self, name, first, count)

    monkeypatch.setattr(SafetensorsFiles, "read", counted)
    model = load_on_disk(folder)
    assert counts == []
    tiny.logits(model, [1, 2, 1, 2, 1, 2])
    assert counts == [COLUMNS] * (3 + 4)  # the distinct pairs and triples


def test_a_table_that_does_not_fit_stays_on_disk_and_is_not_counted(folder, cli):
    def check(*flags):
        return json.loads(cli("check", folder, "--spec", folder / "spec.yaml", "--json", *flags).out)

    tight = check("--memory", TABLE_BYTES // 2)
    assert check()["weight_bytes"] - tight["weight_bytes"] == TABLE_BYTES
    assert tight["shortfall"] is None
    assert "4.9 MiB of look-up tables stay on disk" in tight["notices"][-1]
    assert is_on_disk(load(folder, memory=TABLE_BYTES // 2))


def test_weights_that_are_in_no_file_stay_in_memory(folder, monkeypatch):
    monkeypatch.setattr(memory, "LARGE_TABLES", 0)
    config = tiny.config(buckets=50)
    model = specloom.from_config(config, "cpu", spec=folder / "spec.yaml")
    assert not is_on_disk(model)
    assert tiny.logits(model, PROMPT).isfinite().all()


@pytest.mark.parametrize("plan", [None, "int8"])
def test_a_converted_table_stays_on_disk(folder, tmp_path, plan):
    convert(folder, tmp_path / "converted", plan, str(folder / "spec.yaml"))
    expected = tiny.logits(load(folder, quantize=plan), PROMPT)
    assert torch.equal(tiny.logits(load_on_disk(tmp_path / "converted"), PROMPT), expected)


def test_the_latest_tokens_survive_chunks_batches_prefixes_and_speculation(folder):
    resident = load(folder, prefix_cache=False)
    prompts = [PROMPT, [*PROMPT[:34], 1, 7], [7]]
    expected = [tiny.greedy(resident, prompt, 8) for prompt in prompts]
    second = specloom.load(load_on_disk(folder), max_batch_tokens=5, speculate=3)
    assert is_on_disk(second)
    for _ in range(2):
        answers = second.generate_batch(prompts, max_new_tokens=8, temperature=0)
        assert [answer.token_ids for answer in answers] == expected


def test_a_changed_file_is_reported(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model = load_on_disk(tmp_path)
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(CheckpointError, match="changed or removed after the model was loaded"):
        tiny.logits(model, PROMPT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors[LAYER + "sizes"].add_(2), r"stores the sizes \[10009, 10011\], but its config"),
        (lambda tensors: tensors.pop(LAYER + "table.1"), r"lacks model.layers.0.table.1"),
        (lambda tensors: tensors.pop(LAYER + "table.2"), r"table.1 is \[9000, 64\], but"),
    ],
    ids=["other_primes", "gap", "last_shard"],
)
def test_a_table_that_does_not_match_its_config_is_refused(folder, tmp_path, change, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny.edit_tensors(tmp_path, change)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)
