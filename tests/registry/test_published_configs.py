"""Published configs, from a folder beside the checkout, build with transformers' parameter count."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import specloom
from specloom.weights.text_files import read_json

CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"


def cases(quantized):
    if not CHECKPOINTS.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason="../shared/checkpoints is absent"))]
    types = [name for name in specloom.architectures() if name in transformers.CONFIG_MAPPING]  # others: tests/specs
    paths = sorted(CHECKPOINTS.glob("*/config.json"))
    folders = [path.parent for path in paths if json.loads(path.read_text()).get("model_type") in types]
    return [pytest.param(folder, id=folder.name) for folder in folders if bool(format_of(folder)) == quantized]


def format_of(folder):
    config, side = json.loads((folder / "config.json").read_text()), folder / "hf_quant_config.json"
    settings = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    if not settings and side.exists():
        settings = json.loads(side.read_text())["quantization"]
    return settings and (settings.get("quant_method") or settings.get("quant_algo") or "MLX")


def text_parameters(folder):
    config = transformers.AutoConfig.for_model(**read_json(folder / "config.json", specloom.SpecloomError))
    text = config.get_text_config()
    if text is not config and hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.tie_word_embeddings  # the wrapper obeys the outer flag
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(text).num_parameters()


@pytest.mark.parametrize("folder", cases(quantized=False))
def test_parameter_count(folder):
    assert specloom.from_config(folder / "config.json").num_parameters == text_parameters(folder)


@pytest.mark.parametrize("folder", cases(quantized=True))
def test_quantised_checkpoints_are_planned_at_their_size(folder, cli):
    outcome = cli("check", folder, "--json", "--dtype", "bfloat16")
    assert outcome.status == 0, outcome.err
    report = json.loads(outcome.out)
    assert format_of(folder).lower() in report["quantization"].lower()
    # Most keep their tables at 16 bits, and some their attention too.
    low, high = (8, 9.5) if format_of(folder) == "fp8" or "8bit" in folder.name else (4, 5.5)
    if '"bits": 3' in (folder / "config.json").read_text():
        low, high = 3, 3.5
    size = sum(sum(sizes.values()) for sizes in report["storage"].values())  # with the experts that would be streamed
    assert low < 8 * size / report["parameters"] < high
