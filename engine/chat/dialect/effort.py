"""From `reasoning_effort` to the variables that a template takes."""

import re
from typing import Any, get_args

from specloom.engine.chat.dialect.habits import Prober
from specloom.registry.formats.schema import Effort, Level

LEVELS: tuple[Level, ...] = get_args(Level)

_USUAL: tuple[Level, ...] = ("low", "medium", "high")


def effort_variables(wanted: Level, effort: Effort, source: str, prober: Prober) -> dict[str, Any]:
    """The switch for thinking, and the nearest level that the template accepts. Of two as near, the higher."""
    question = [{"role": "user", "content": "a"}]
    names = [name for name in effort.variables if name in source]
    switch = {name: value for name, value in (effort.off if wanted == "none" else effort.on).items() if name in source}
    named = [level for level in LEVELS if re.search(rf"""['"]{level}['"]""", source)]
    levels = effort.levels or (named if set(named) - {"none"} else [*named, *_USUAL])
    levels = [level for level in levels if level != "none" or wanted == "none"]

    def distance(level: Level) -> tuple[int, int]:
        return abs(LEVELS.index(level) - LEVELS.index(wanted)), -LEVELS.index(level)

    for level in sorted(levels, key=distance) if names else ():
        variables = dict.fromkeys(names, level) | switch
        if prober.render(question, **variables):
            return variables
    return switch
