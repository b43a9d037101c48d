"""specloom diff"""

from dataclasses import asdict
from itertools import groupby
from typing import Annotated

from typer import Argument

from specloom.cli import options
from specloom.cli.subjects import subject

_WIDEST = 44  # a longer value of the first side pushes the second along


def diff(
    first: Annotated[str, Argument(metavar="A", help="Name a model type, a spec file, a config or a model.")],
    second: Annotated[str, Argument(metavar="B", help="Name another.")],
    json: options.Json = False,
) -> None:
    """Say how two architectures differ, in blocks and options.

    It reads no weights.
    """
    from specloom.registry.export.contrast import contrasts

    sides = [subject(first), subject(second)]
    found = contrasts(sides[0].blueprint, sides[1].blueprint, of_types=all(side.note for side in sides))
    if json:
        options.print_json({"first": first, "second": second, "differences": [asdict(each) for each in found]})
        return
    if not found:
        print(f"{first} and {second} have the same blocks and options.")
        return
    names = max(len(each.option) for each in found)
    values = min(_WIDEST, max(len(text) for text in (first, *(each.first for each in found))))
    print(f"  {'':{names}}  {first:{values}}  {second}")
    for part, rows in groupby(found, lambda each: each.part):
        print(part)
        for each in rows:
            print(f"  {each.option:{names}}  {each.first:{values}}  {each.second}")
    notes = {side.note: name for side, name in zip(sides, (first, second), strict=True) if side.note}
    for note, name in notes.items():
        print(note if sides[0].note == sides[1].note else f"{name}: {note}")
