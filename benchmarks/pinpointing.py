"""The share of planted faults for which a failure names the right part.

python benchmarks/pinpointing.py [TYPE...]

It plants each mutant that lies within one step and gives wrong logits. Those that move a norm or a whole step are left
out, since no one part is wrong in them.
"""

import argparse
from collections import Counter
from dataclasses import replace

from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.trial import KeptTrials
from specloom.parity.mutate.mutants import Mutant
from specloom.parity.mutate.mutation import Original
from specloom.parity.reports import Failure

TYPES = [
    *("llama", "qwen3_moe", "qwen3_5_text", "gemma2", "deepseek_v3", "gpt_oss", "mamba2", "lfm2", "gpt2"),
    *("afmoe", "olmo", "hunyuan_v1_dense", "granite", "falcon_h1", "llama4_text", "phi3"),
]

# By the first word of an option: the values that it has a direct part in.
COMPUTED_BY = {
    "activation": {"activation", "shared.activation", "experts", "conv"},
    "beta_scale": {"recurrence"},
    "branch_scale": {"output"},
    "clip": {"clip"},
    "gate_scale": {"activation"},
    "input_scale": {"input_scale"},
    "latent_norm": {"q_norm", "kv_norm"},
    "out_norm": {"out_norm"},
    "output_gate": {"output_gate"},
    "qk_norm": {"q_norm", "k_norm"},
    "rope": {"rope"},
    "router": {"router"},
    "scores": {"scores"},
    "shared": {"shared.activation", "shared.output_gate"},
    "skip_scale": {"output"},
    "values": {"v", "v_norm", "values.scale"},
    "weight_input": {"experts"},
    "window": {"scores"},
}
# Tensors that are not a projection or a norm's weight, by the value that they go into.
USED_IN = dict.fromkeys(("log_rate", "decay_bias", "step_bias", "feedthrough"), "recurrence") | {"sinks": "scores"}


def right_answers(mutant: Mutant) -> set[tuple[str, str]]:
    """Pairs of a step and a value within it. There are none for a mutant that is left out."""
    answers = set[tuple[str, str]]()
    for path in (path[path.index("layer") + 1 :] for path in mutant.paths if "layer" in path):
        step = str(path[0])
        role = str(path[-1])
        if mutant.kind != "swap":
            names = COMPUTED_BY.get(mutant.option.partition(".")[0], set())
        elif "experts" in path:
            names = {"experts"}
        else:
            names = {f"shared.{role}" if "shared" in path else USED_IN.get(role, role)}
        answers |= {("", name) if name == "output" else (step, name) for name in names}
    return answers


def named(failure: Failure) -> tuple[str, str]:
    step, _, norm = (failure.part or "").partition(".")
    return ("", step) if step == "output" else (step, norm or failure.inner or "")


def score(model_type: str, counts: Counter[str]) -> None:
    fuzzer = Fuzzer.of(model_type, backend="reference")
    fuzzer.run(10, 0).assert_passed()
    original = Original(fuzzer)
    with KeptTrials() as kept:
        for mutant, space in original.planted():
            if not space or not (answers := right_answers(mutant)) or original.is_same_as(space.spec):
                continue
            planted = replace(fuzzer, space=space, kept=kept)
            failure = planted.run(10, 0).failure
            if not (failure and planted.mismatch and planted.mismatch.kind == "logits"):
                continue
            counts["planted"] += 1
            counts["right"] += named(failure) in answers
            if named(failure) not in answers:
                print(f"{model_type}: {mutant.description}: named {failure.part}, {failure.inner}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=TYPES)
    counts = Counter[str]()
    for model_type in parser.parse_args().types:
        score(model_type, counts)
    print(f"The right part is named for {counts['right']} of {counts['planted']} faults", end=" ")
    print(f"({counts['right'] / counts['planted']:.1%}).")


if __name__ == "__main__":
    main()
