"""Drawing rotary settings, in every form and spelling."""

from collections.abc import Callable, Sequence
from typing import Any

Pick = Callable[[Sequence[Any]], Any]  # one of the values, the first being the simplest

PAIRS = "one for each pair"  # stands for longrope's divisors until the rotary width is known
THETAS = (10000.0, 100.0, 500000.0)


def draw_rope(pick: Pick, kinds: Sequence[str], partial: bool, sections: bool) -> dict[str, Any]:
    """Keys of a config. `kinds` are the kinds of layer that have settings of their own, if any."""
    config: dict[str, Any] = {}
    spelling = pick(("absent", "old", "new", "new", "old"))
    fraction = pick((None, 0.5, 0.25, 1.0, 0.75) if partial else (None,) * 6 + (0.5,))
    if spelling == "absent":
        return {"partial_rotary_factor": fraction} if fraction else {}
    if spelling == "new" and kinds and fraction and not partial:
        # The spec would refuse it beside any scaling. Alone, it shows whether the spec is right to ignore it.
        plain = {"rope_type": "default", "partial_rotary_factor": fraction}
        return {"rope_parameters": {kind: plain | {"rope_theta": pick(THETAS)} for kind in kinds}}
    if spelling == "new" and kinds:
        return {"rope_parameters": {kind: _new_settings(pick, fraction) for kind in kinds}}
    if spelling == "new":
        nested = pick((True, False))
        settings = _new_settings(pick, fraction if nested else None)
        config["rope_parameters"] = settings
        if nested:
            fraction = None
    else:
        settings = _scaling(pick)
        theta = pick((*THETAS, None))
        if theta:
            config["rope_theta"] = theta
        if settings["rope_type"] == "default":
            config |= pick(({}, {"rope_scaling": None}))
        else:
            config["rope_scaling"] = settings
            settings[pick(("rope_type", "type"))] = settings.pop("rope_type")
    if sections and pick((False, True)):
        settings |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    if fraction:
        config["partial_rotary_factor"] = fraction
    return config


def with_pairs(node: Any, pairs: int) -> Any:
    """The settings, with a list of `pairs` divisors in place of each `PAIRS`."""
    if not isinstance(node, dict):
        return node
    growth = {"short_factor": 0.1, "long_factor": 1.5}
    return {
        key: [1 + growth[key] * (i + 1) for i in range(pairs)] if value == PAIRS else with_pairs(value, pairs)
        for key, value in node.items()
    }


def _new_settings(pick: Pick, fraction: float | None) -> dict[str, Any]:
    settings = _scaling(pick)
    settings["rope_theta"] = pick(THETAS)
    if fraction:
        settings["partial_rotary_factor"] = fraction
    return settings


def _scaling(pick: Pick) -> dict[str, Any]:
    name = pick(("default", "linear", "yarn", "llama3", "default", "yarn", "longrope", "dynamic", "proportional"))
    settings: dict[str, Any] = {"rope_type": name}
    if name != "default":
        settings["factor"] = pick((2.0, 8.0))
    if name in ("yarn", "llama3", "longrope"):
        settings["original_max_position_embeddings"] = pick((32, 16, 64))
    if name == "llama3":
        settings |= {"low_freq_factor": pick((1.0, 0.5)), "high_freq_factor": pick((4.0, 2.0))}
    if name == "longrope":
        settings |= {"short_factor": PAIRS, "long_factor": PAIRS} | pick(({}, {"attention_factor": 1.3}))
    if name == "yarn":
        settings |= pick(({}, {"attention_factor": 1.3}, {"mscale": 1.0, "mscale_all_dim": 0.7}))
        settings |= pick(({}, {"beta_fast": 4.0, "beta_slow": 0.5}))
        settings |= pick(({}, {"truncate": False}, {"truncate": True}))
    return settings
