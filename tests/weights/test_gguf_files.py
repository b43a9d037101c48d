"""Finding a GGUF model's files, and refusing those that are damaged."""

import random
import struct

import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.gguf.choosing import choose
from specloom.engine.load.opening import open_source
from support import gguf_files, tiny
from support.gguf_files import metadata_of, tensors_of, write

IDS = [1, 2, 3]


@pytest.fixture
def path(tmp_path, llama_reference):
    return gguf_files.saved(tmp_path / "m.gguf", llama_reference, gguf_files.vocabulary())


@pytest.fixture
def parts(tmp_path, llama_reference):
    gguf_files.saved(tmp_path / "m-F32.gguf", llama_reference, split_max_tensors=8, small_first_shard=True)
    return sorted(tmp_path.glob("m-F32-*-of-00004.gguf"))


def assert_loads(source, reference):
    tiny.assert_same(tiny.logits(specloom.load(source, device="cpu"), IDS), tiny.logits(reference, IDS))


def test_a_split_model_by_any_part_or_by_its_folder(parts, tmp_path, llama_reference):
    (tmp_path / "mmproj-F16.gguf").touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for source in (parts[0], str(parts[2]), tmp_path):
        assert_loads(source, llama_reference)


def test_a_folder_with_several_models_needs_a_tag(parts, tmp_path, llama_reference, refused):
    (tmp_path / "m-Q4_K_M.gguf").touch()
    assert "The choices are F32, Q4_K_M." in refused("generate", tmp_path, "Hi")
    assert_loads(f"{tmp_path}:f32", llama_reference)


def test_safetensors_come_first_in_a_folder_that_has_both(llama_folder, llama_reference):
    (llama_folder / "m.gguf").touch()
    assert_loads(llama_folder, llama_reference)


def test_a_file_with_no_suffix(path, llama_reference):
    assert_loads(path.rename(path.with_name("sha256-0123")), llama_reference)


LISTING = [
    *(f"Model-3.5B-{tag}.gguf" for tag in ("Q4_0", "UD-Q4_0", "Q4_K_M", "Q4_K_S", "IQ4_XS", "BF16", "F16", "Q6_K_L")),
    *(f"Q8_0/Model-3.5B-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
    *("mmproj-F16.gguf", "mtp-Model-3.5B-Q8_0.gguf", "imatrix_mine.gguf", "README.md"),
    *("dflash-Model-3.5B-Q8_0.gguf", "drafts/eagle3-Model-3.5B-F16.gguf", "DSpark-Model-3.5B-Q5_0.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [("Q4_0", [0]), ("ud-q4_0", [1]), ("q4_k_m", [2]), ("F16", [6]), ("Q8_0", [8, 9]), ("Model-3.5B-BF16.gguf", [5])],
)
def test_tags(tag, files):
    assert choose(LISTING, tag, "org/model") == [LISTING[index] for index in files]


@pytest.mark.parametrize("tag", [None, "Q4_K", "Q6_K", "Q4_XS", "Q5_0", "3.5B", "(", "K_M"])
def test_a_tag_that_does_not_pick_one_model_lists_the_choices(tag):
    with pytest.raises(
        SpecloomError, match=r"choices are BF16, F16, IQ4_XS, Q4_0, Q4_K_M, Q4_K_S, Q6_K_L, UD-Q4_0, Q8_0\."
    ):
        choose(LISTING, tag, "org/model")


def test_parts_that_are_missing_or_mixed_up(parts, refused, tmp_path):
    first, second = parts[1].read_bytes(), parts[2].read_bytes()
    parts[1].write_bytes(second)
    assert "split.no = 2 and split.count = 4 do not fit its name" in refused("check", parts[0])
    parts[1].write_bytes(patched(second, b"split.no", 4, "H", 1))
    assert "is in both" in refused("check", parts[0])
    parts[1].write_bytes(patched(first, b"split.tensors.count", 4, "i", 20))
    assert "has 21 tensors, but split.tensors.count is 20" in refused("check", parts[0])
    parts[1].unlink()
    assert f"lacks 1 of its 4 parts, first {parts[1].name}" in refused("check", parts[0])
    assert "must keep their names" in refused("check", parts[0].rename(tmp_path / "renamed.gguf"))


def patched(data, after, skip, code, *values):
    start = data.index(after) + len(after) + skip
    return data[:start] + struct.pack(f"<{code}", *values) + data[start + struct.calcsize(f"<{code}") :]


Q = b"blk.0.attn_q.weight"  # then its rank, two sizes, its type and its offset
DAMAGE = {
    "header runs to byte 4": lambda data: b"",
    "not a GGUF file": lambda data: b"<!DOCTYPE html>",
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "GGUF version 1,": lambda data: patched(data, b"GGUF", 0, "I", 1),
    "big-endian": lambda data: patched(data, b"GGUF", 0, "I", 3 << 24),
    "claims 9,223,372,036,854,775,808 tensors": lambda data: patched(data, b"GGUF", 4, "Q", 2**63),
    "claims 1,099,511,627,776 keys": lambda data: patched(data, b"GGUF", 12, "Q", 2**40),
    "1,000 bytes in a name, past the limit of 256": lambda data: patched(data, b"GGUF", 20, "Q", 1000),
    "entries in tokenizer.ggml.tokens": lambda data: patched(data, b"ggml.tokens", 8, "Q", 2**50),
    "header runs to byte 1,152,921": lambda data: patched(data, b"ggml.tokens", 16, "Q", 2**60),
    "tokenizer.ggml.tokens has values of type 9": lambda data: patched(data, b"ggml.tokens", 4, "I", 9),
    r"'blk.0.attn_\x1b.weight' is not a name": lambda data: data.replace(Q, b"blk.0.attn_\x1b.weight"),
    "blk.0.attn_k.weight is given twice": lambda data: data.replace(Q, b"blk.0.attn_k.weight"),
    "attn_q.weight claims 4,000,000,000 dimensions": lambda data: patched(data, Q, 0, "I", 4 * 10**9),
    "attn_q.weight, of shape [4611686018427387904, 36]": lambda data: patched(data, Q, 12, "Q", 2**62),
    "attn_q.weight is [0, 36]": lambda data: patched(data, Q, 12, "Q", 0),
    "not whole blocks of Q4_K": lambda data: patched(data, Q, 20, "I", 12),
    "attn_q.weight has the type number 999": lambda data: patched(data, Q, 20, "I", 999),
    "attn_q.weight has the type I16": lambda data: patched(data, Q, 20, "I", 25),
    "attn_q.weight does not start at a multiple of 32": lambda data: patched(data, Q, 24, "Q", 4),
    "overlap": lambda data: patched(data, Q, 24, "Q", 0),
    "is truncated: output.weight": lambda data: data[:-100],
    "is truncated or damaged": lambda data: data[:2000],
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_file_is_refused_by_name(path, refused, words):
    path.write_bytes(DAMAGE[words](path.read_bytes()))
    message = refused("generate", path, "Hi")
    assert words in message
    assert path.name in message


def test_a_huge_sparse_file_cannot_claim_a_huge_header(path, refused):
    data = path.read_bytes()
    for skip, words in ((8, "past the limit of 4,194,304"), (16, "larger than the limit of 134,217,728 bytes")):
        with path.open("wb") as file:
            file.write(patched(data, b"ggml.tokens", skip, "Q", 2**31))
            file.truncate(2**33)
        assert words in refused("check", path)


def test_no_changed_byte_of_the_header_gives_another_kind_of_error(path):
    data, draw, refusals = path.read_bytes(), random.Random(0), 0
    places = [*range(data.index(b"ggml.tokens") + 40), *range(data.index(b"ggml.eos"), data.index(b"blk.0.attn_v"))]
    for place in draw.sample(places, 150):
        path.write_bytes(data[:place] + bytes([draw.choice([0, 1, 6, 7, 8, 9, 127, 255])]) + data[place + 1 :])
        try:
            source = open_source(path)
            source.match(source.blueprint(None, None))
            source.tokenizer(False)
        except SpecloomError:
            refusals += 1
    assert refusals > 75


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({".attention.layer_norm_rms_epsilon": None}, "lacks llama.attention.layer_norm_rms_epsilon"),
        ({".block_count": 4 * 10**9}, "layers is 4000000000"),
        ({".block_count": 3}, "lacks blk.2.attn_norm.weight"),
        ({".block_count": 1}, "no part of the model uses blk.1."),
        ({".feed_forward_length": 50}, "ffn_gate.weight is [52, 36], but hidden_size = 36, intermediate_size = 50"),
        ({".attention.head_count_kv": [3, 2]}, "num_key_value_heads = [3, 2]"),
        ({".embedding_length": "wide"}, 'hidden_size = "wide"'),
        ({".attention.causal": False}, "llama.attention.causal = false: only true"),
        ({".attention.value_length": 8}, "llama.attention.value_length = 8: only 16"),
        ({".rope.dimension_count": 8}, "llama.rope.dimension_count = 8: only 16"),
        ({".rope.scaling.type": "longrope"}, '"longrope" is not implemented'),
        ({".attn_logit_softcapping": 50.0}, "llama.attn_logit_softcapping = 50.0 is not implemented"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version = 1: this is not implemented"),
        ({"general.type": "adapter"}, 'its general.type is "adapter"'),
        ({"general.alignment": 24}, "general.alignment is 24"),
        ({"tokenizer.ggml.tokens": ["a"] * 300}, "300 tokens, but an embedding of only 263 rows"),
    ],
)
def test_metadata_that_is_inconsistent_or_not_implemented(tmp_path, llama_reference, refused, changes, words):
    assert words in refused("generate", gguf_files.saved(tmp_path / "m.gguf", llama_reference, changes), "Hi")


def test_files_that_are_no_model_of_ours(tmp_path, llama_reference, refused, path):
    metadata, tensors = metadata_of(llama_reference.config), tensors_of(llama_reference)
    message = refused("check", write(tmp_path / "a.gguf", "novel", metadata, tensors))
    assert 'architecture "novel". There are maps for' in message
    assert "llama, " in message
    assert "only a vocabulary" in refused("check", write(tmp_path / "b.gguf", "llama", metadata, {}))
    assert 'there is no file "missing.gguf"' in refused("generate", "missing.gguf", "Hi")
    assert "has no revision" in refused("check", path, "--revision", "main")


def test_frequencies_are_never_dropped_for_another_scaling(tmp_path, llama_reference, refused):
    metadata = metadata_of(llama_reference.config) | {".rope.scaling.factor": 2.0}
    tensors = tensors_of(llama_reference) | {"rope_freqs.weight": torch.full([8], 2.0)}
    assert "uses rope_freqs.weight" in refused("check", write(tmp_path / "m.gguf", "llama", metadata, tensors))


def test_rates_that_were_not_converted(tmp_path):
    theirs = gguf_files.reference("qwen3_5_text")
    tensors = tensors_of(theirs) | {"blk.0.ssm_a": torch.ones(4)}
    with pytest.raises(SpecloomError, match=r"ssm_a must hold -exp"):
        specloom.load(write(tmp_path / "m.gguf", "qwen35", metadata_of(theirs.config), tensors), device="cpu")


def test_a_file_that_shrinks_after_its_header_is_read(path):
    tensors = open_source(path).checkpoint.open()
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(SpecloomError, match="cut short"):
        tensors.read("output.weight", 0, 263 * 36)
