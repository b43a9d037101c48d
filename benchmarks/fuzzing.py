"""Examples a second that the fuzzer compares, and its time as a ratio to that of transformers alone on one core.

python benchmarks/fuzzing.py [TYPE...] [--examples 200]
"""

import argparse
import time
from contextlib import suppress

import specloom
from specloom.parity.configs.cases import Case
from specloom.parity.configs.rope_draws import Pick
from specloom.parity.configs.space import Unusable
from specloom.parity.fuzz.examples import explore
from specloom.parity.fuzz.fuzzing import Fuzzer, one_thread
from specloom.parity.fuzz.trial import Inconclusive, trial_of
from specloom.parity.reference import quietly

TYPES = ["llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"]


def reference_seconds(model_type: str, examples: int) -> float:
    """For one example: transformers alone builds, saves and runs a model from the same draws."""
    space = Fuzzer.of(model_type).space
    cases = list[Case]()

    def collect(pick: Pick) -> bool | None:
        with suppress(Unusable):
            cases.append(space.draw(pick, ["reference"], 0))
            return True
        return None

    with quietly(), one_thread():
        explore(collect, examples, 0)
        start = time.perf_counter()
        for case in cases:
            with suppress(Inconclusive), trial_of(space.reference, case) as trial:
                for tokens in case.prompts(30):
                    trial.expected(tokens)
    return (time.perf_counter() - start) / len(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--examples", type=int, default=200)
    arguments = parser.parse_args()
    print("| Type | Examples a second | Time, as a ratio to transformers alone |\n| --- | --- | --- |")
    for model_type in arguments.types:
        alone = reference_seconds(model_type, 30)  # it also imports the reference
        start = time.perf_counter()
        report = specloom.fuzz(model_type, examples=arguments.examples)
        each = (time.perf_counter() - start) / report.compared
        report.assert_passed()
        print(f"| {model_type} | {1 / each:.1f} | {each / alone:.1f} |", flush=True)


if __name__ == "__main__":
    main()
