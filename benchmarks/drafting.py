"""How often `specloom new` drafts a passing spec for a type whose own spec is hidden.

With each type go the other types of its file, and every spec that inherits a line from that file.
A draft that passes only by refusing a key which the hidden spec obeys, or under an assumption that the hidden spec
does not make, is counted apart. Types run in a shuffled order, so that a part of a run is a fair sample.
For a multimodal wrapper, its text model's spec is hidden too.

    python benchmarks/drafting.py [TYPE...] [--since COMMIT] [--tiers FAMILIES.tsv] [--results FILE]
"""

import argparse
import csv
import random
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from transformers import CONFIG_MAPPING

import specloom
from specloom.parity.reference import quietly, stock_reference
from specloom.parity.synthesize import SEARCH_SECONDS
from specloom.parity.synthesize.clock import processor_time
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.synthesis import synthesize_spec
from specloom.registry.spec import load_spec
from specloom.registry.unknown import generating_classes
from specloom.registry.validate.outline import used_keys


def first_tiers(table: Path) -> list[str]:
    with table.open() as file:
        return [row["model_type"] for row in csv.DictReader(file, delimiter="\t") if int(row["tier"]) <= 2]


def added_since(commit: str) -> list[str]:
    """The first type of each spec file that this checkout has gained since `commit`."""
    root = Path(__file__).parent.parent
    command = ["git", "diff", "--name-only", "--diff-filter=A", commit, "--", ":(glob)specs/*.yaml"]
    files = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.split()
    return [runnable(load_spec(root / name).model_type) for name in files]


def runnable(model_type: str) -> str:
    """The type itself, or the wrapper that holds it if transformers cannot generate with it alone."""
    if generating_classes(model_type):
        return model_type
    wrapper = model_type.removesuffix("_text")
    return wrapper if wrapper in CONFIG_MAPPING else model_type


def text_type(model_type: str) -> str | None:
    return getattr(CONFIG_MAPPING[model_type].sub_configs.get("text_config"), "model_type", None)


def attempt(model_type: str, folder: Path, seconds: float, examples: int, verbose: bool) -> tuple[str, str]:
    """The outcome, and a remark."""
    start = processor_time()

    def say(text: str) -> None:
        if verbose:
            print(f"  {processor_time() - start:4.0f} s  {text}", flush=True)

    try:
        with quietly():
            reference = stock_reference(model_type)
        library = SpecLibrary.registered(without=[model_type, text_type(model_type) or model_type])
        result = synthesize_spec(reference, folder / f"{model_type}.yaml", library, examples, seconds, say=say)
    except Exception as error:  # one type's crash is its failure, and the others still run
        return "failed", f"{type(error).__name__}: {error}"
    if result.report.failure:
        return "failed", f"from {result.base}: {result.report.failure.message}"
    hidden = load_spec(model_type)
    rules = hidden.schema.config
    obeyed = {name for key in used_keys(hidden) for name in (key, *rules.aliases.get(key, ()))} - rules.fixed.keys()
    lost = [f"refusing {key}" for key in result.refused if key in obeyed]
    lost += [f"assuming {text}" for text in result.assumed if text not in hidden.schema.fuzz.assume]
    return "narrower" if lost else "passed", ", ".join([f"from {result.base}", *lost])


def recorded(results: Path) -> dict[str, str]:
    """The outcome of each type that has been run."""
    lines = results.read_text().splitlines() if results.exists() else []
    return {words[0]: words[1] for words in map(str.split, lines) if words}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="by default, every registered type that transformers has")
    parser.add_argument("--since", metavar="COMMIT", help="run the types whose specs were added after this commit")
    parser.add_argument("--tiers", type=Path, help="a table of model_type and tier: only tiers 1 and 2 are run")
    parser.add_argument("--seconds", type=float, default=SEARCH_SECONDS)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the drafts")
    parser.add_argument("--results", type=Path, help="a file that gains a line for each type; those in it are skipped")
    parser.add_argument("--order", type=int, default=0, help="a seed; give another to a second process on one file")
    parser.add_argument("--verbose", action="store_true", help="print each step of the search")
    arguments = parser.parse_args()
    types = arguments.types or (added_since(arguments.since) if arguments.since else specloom.architectures())
    types = [name for name in types if name in CONFIG_MAPPING]
    if arguments.tiers:
        types = [name for name in types if name in first_tiers(arguments.tiers)]
    random.Random(arguments.order).shuffle(types)

    with tempfile.TemporaryDirectory() as scratch:
        results = arguments.results or Path(scratch, "results")
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for model_type in (name for name in types if name not in recorded(results)):
            start = processor_time()
            outcome, remark = attempt(model_type, folder, arguments.seconds, arguments.examples, arguments.verbose)
            line = f"{model_type:22} {outcome:9} {processor_time() - start:4.0f} s  {' '.join(remark.split())[:110]}"
            with results.open("a") as file:
                print(line, file=file)
            print(line, flush=True)
        outcomes = Counter(outcome for name, outcome in recorded(results).items() if name in types)
    print(
        f"{outcomes['passed']} of {len(types)} passed ({outcomes['passed'] / len(types):.0%}); "
        f"{outcomes['narrower']} more passed by giving up something that the hidden spec does"
    )


if __name__ == "__main__":
    main()
