"""Has mlx-lm load and save fuzzed tiny models, and compares specloom's logits from its files with transformers'.

    PYTHONPATH=.venv/makers python benchmarks/mlx_proof.py qwen3_next falcon_h1

`make test-makers` installs mlx-lm there. With no types, it takes all that mlx-lm has. Nothing is quantised, so this
proves the names, shapes and values under which mlx-lm keeps each family.
"""

import argparse
import dataclasses
import json
import re
import shutil
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
from mlx_lm import utils
from safetensors.torch import load_file, save_file

import specloom
from specloom.errors import SpecloomError
from specloom.parity.against.folders import case_of, write_example
from specloom.parity.against.variants import draws, tiny_configs
from specloom.parity.bounds import FLOAT32_BOUND, largest_error
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.reference import brief, logits_of, quietly
from specloom.registry.discovery import model_types

AGREES = "agree"
NOT_WRITTEN = "not written"
# mlx-lm reads these as they were published, and transformers now saves them otherwise.
PUBLISHED_KINDS = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}
PUBLISHED_NAMES = {"kimi_linear": (r"block_sparse_moe(?=\.\w+_proj)", "mlp")}


def arguments_of(model_type):
    """The fields of mlx-lm's config for a type, or None if it lacks the type."""
    try:
        return dataclasses.fields(utils._get_classes({"model_type": model_type})[1])
    except (ValueError, SystemExit):  # it exits where a type needs a further package
        return None


def for_mlx(config, fields):
    """mlx-lm requires keys that transformers no longer writes. Their values change no tensor."""
    config = {key: value for key, value in config.items() if value is not None}
    if "text_config" in config:
        text = config["text_config"]
        config["text_config"] = for_mlx(text, arguments_of(text["model_type"]) or ())
    if kinds := PUBLISHED_KINDS.get(config["model_type"]):
        config["layer_types"] = [kinds.get(kind, kind) for kind in config["layer_types"]]
    rotary = {"rope_theta": 10000.0, "rotary_emb_base": 10000.0, "rotary_pct": 1.0, "partial_rotary_factor": 1.0}
    required = [field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING]
    return dict.fromkeys(required) | rotary | config


def rename(file, pattern, replacement):
    save_file({re.sub(pattern, replacement, name): own.clone() for name, own in load_file(file).items()}, file)


def configs(space, tries, seed):
    """One with every option at its default, and then drawn ones."""
    yield from (usual.config({}) for usual in islice(tiny_configs(space, {}), 1))
    yield from (space.config_of(drawn) for drawn in islice(draws(space, tries, seed), tries))


def outcome(space, config, seed, folder):
    source = folder / "source"
    source.mkdir()
    try:
        trial, tokens = write_example(space, case_of(config, seed), source)
        shutil.copy(source / "config.json", folder)
        complete = json.loads(json.dumps(trial.module.config.to_dict(), default=str))
        (source / "config.json").write_text(json.dumps(for_mlx(config | complete, arguments_of(space.model_type))))
        if names := PUBLISHED_NAMES.get(space.model_type):
            rename(source / "model.safetensors", *names)
        utils.save_model(folder, utils.load_model(source)[0])
    except Exception as error:  # mlx-lm has fewer options than transformers
        return NOT_WRITTEN, brief(error)
    try:
        ours = specloom.load(folder, "float32", "cpu", "reference")
    except SpecloomError as error:
        return "refused", str(error).replace(str(folder), "")
    error = largest_error(ours(torch.tensor([tokens])).logits[0], logits_of(trial.module, tokens))
    return (AGREES, "") if error <= FLOAT32_BOUND else ("differ", f"by {error:.2g}: {json.dumps(config)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--examples", type=int, default=3, help="for each type")
    parser.add_argument("--tries", type=int, default=12, help="configs to draw for them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    proved = []
    for model_type in options.types or filter(arguments_of, model_types()):
        counts = Counter()
        details = {}
        with quietly():
            try:
                space = Fuzzer.of(model_type).space
            except SpecloomError:  # transformers lacks it
                continue
            for config in configs(space, options.tries, options.seed):
                with tempfile.TemporaryDirectory() as folder:
                    verdict, detail = outcome(space, config, options.seed, Path(folder))
                counts[verdict] += 1
                details.setdefault(verdict, detail)
                if counts.total() - counts[NOT_WRITTEN] == options.examples:
                    break
        print(f"{model_type}: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}", flush=True)
        for verdict in details.keys() - {AGREES} - ({NOT_WRITTEN} if counts[AGREES] else set()):
            print(f"  {verdict}: {details[verdict]}")
        if counts.keys() - {NOT_WRITTEN} == {AGREES}:
            proved.append(model_type)
    print(f"{len(proved)} types agree in every example that mlx-lm wrote: {', '.join(proved)}")


if __name__ == "__main__":
    main()
