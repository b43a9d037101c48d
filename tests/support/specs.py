"""Specs with faults planted in them, and a checkpoint that has its own modeling code."""

import shutil
from pathlib import Path

from support import tiny
from support.own_model.modeling_weft import WeftConfig, WeftForCausalLM


def relative(folder, base, body):
    """A spec file that extends `base`, under the same model type. Its body starts on line 4."""
    path = folder / "mine.yaml"
    path.write_text(f"spec_version: 1\nmodel_type: {base}\nextends: {base}\n{body}\n")
    return path


def own_model(folder):
    model = WeftForCausalLM(WeftConfig(symbols=90, width=40, depth=2, readers=4, writers=2, strand=12, spread=56))
    model.save_pretrained(folder)
    shutil.copy(Path(__file__).parent / "own_model" / "modeling_weft.py", folder)
    classes = {"AutoConfig": "modeling_weft.WeftConfig", "AutoModelForCausalLM": "modeling_weft.WeftForCausalLM"}
    tiny.edit_json(folder / "config.json", auto_map=classes)
    return folder
