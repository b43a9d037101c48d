"""Every shipped type is fuzzed, and every shipped spec mutated: the share of planted faults that are caught.

python benchmarks/mutation.py --results DIR [TYPE...] [--examples 100]

A type whose result is in DIR is not run again, so a run can be resumed, or shared between processes.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.mutate.mutation import run_mutants
from specloom.registry.discovery import model_types


def measure(model_type: str, examples: int) -> dict[str, Any]:
    """A spec that serves several types is mutated under the first."""
    fuzzer = Fuzzer.of(model_type)
    if model_type != fuzzer.space.spec.model_type:
        return fuzzer.run(examples, 0).to_dict()
    return run_mutants(fuzzer, examples, 0).to_dict()


def summarize(results: list[dict[str, Any]]) -> None:
    failed = [result["model_type"] for result in results if result["failure"]]
    print(f"{len(results) - len(failed)} of {len(results)} types pass.", *failed)
    mutated = [result for result in results if "caught" in result]
    caught = sum((Counter(result["caught"]) for result in mutated), Counter[str]())
    survivors = [f"{result['model_type']}: {mutant}" for result in mutated for mutant in result["survived"]]
    share = caught.total() / (caught.total() + len(survivors))
    print(f"{len(mutated)} specs: {caught.total()} caught, {len(survivors)} survived ({share:.2%} caught).")
    print("Caught:", ", ".join(f"{count} {kind}" for kind, count in caught.most_common()))
    print("Equivalent:", sum(len(result["equivalent"]) for result in mutated))
    print("Invalid:", sum(result["invalid"] for result in mutated))
    print(*survivors, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=[name for name in model_types() if name in CONFIG_MAPPING])
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--examples", type=int, default=100)
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    paths = {model_type: arguments.results / f"{model_type}.json" for model_type in arguments.types}
    for model_type, path in paths.items():
        if not path.exists():
            print(model_type, flush=True)
            path.write_text(json.dumps(measure(model_type, arguments.examples)))
    summarize([json.loads(path.read_text()) for path in paths.values()])


if __name__ == "__main__":
    main()
