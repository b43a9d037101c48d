"""How often `specloom new` drafts a passing spec for a type whose own spec is hidden.

With each type go the other types of its file, and every spec that inherits a line from that file.
A draft that passes only by refusing a key which the hidden spec obeys is counted apart.

    python benchmarks/drafting.py [TYPE...] [--tiers FAMILIES.tsv] [--seconds 75] [--examples 100]
"""

import argparse
import csv
import tempfile
import time
from collections import Counter
from pathlib import Path

from transformers import CONFIG_MAPPING

import specloom
from specloom.parity.draft.drafting import SEARCH_SECONDS, draft_spec
from specloom.parity.draft.library import Library
from specloom.parity.reference import quietly, stock_reference
from specloom.registry.outline import used_keys
from specloom.registry.spec import load_spec


def first_tiers(table: Path) -> list[str]:
    with table.open() as file:
        return [row["model_type"] for row in csv.DictReader(file, delimiter="\t") if int(row["tier"]) <= 2]


def attempt(model_type: str, folder: Path, seconds: float, examples: int) -> tuple[str, str]:
    """The outcome, and a remark."""
    try:
        with quietly():
            reference = stock_reference(model_type)
        library = Library.registered(without=[model_type])
        drafted = draft_spec(reference, folder / f"{model_type}.yaml", library, examples, seconds)
    except Exception as error:  # one type's crash is its failure, and the others still run
        return "failed", f"{type(error).__name__}: {error}"
    if drafted.report.failure:
        return "failed", f"from {drafted.base}: {drafted.report.failure.message}"
    hidden = load_spec(model_type)
    obeyed = {name for key in used_keys(hidden) for name in (key, *hidden.schema.config.aliases.get(key, ()))}
    if lost := obeyed & set(drafted.refused):
        return "narrower", f"from {drafted.base}, refusing {', '.join(sorted(lost))}"
    return "passed", f"from {drafted.base}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="by default, every registered type that transformers has")
    parser.add_argument("--tiers", type=Path, help="a table of model_type and tier: only tiers 1 and 2 are run")
    parser.add_argument("--seconds", type=float, default=SEARCH_SECONDS)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the drafts")
    arguments = parser.parse_args()
    types = [name for name in arguments.types or specloom.architectures() if name in CONFIG_MAPPING]
    if arguments.tiers:
        types = [name for name in types if name in first_tiers(arguments.tiers)]

    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in types:
            start = time.process_time()
            outcome, remark = attempt(
                model_type, arguments.keep or Path(scratch), arguments.seconds, arguments.examples
            )
            outcomes[outcome] += 1
            remark = " ".join(remark.split())[:110]
            print(f"{model_type:22} {outcome:9} {time.process_time() - start:4.0f} s  {remark}", flush=True)
    print(
        f"{outcomes['passed']} of {len(types)} passed ({outcomes['passed'] / len(types):.0%}); "
        f"{outcomes['narrower']} more passed by refusing a key that the hidden spec obeys"
    )


if __name__ == "__main__":
    main()
