"""Where the dropouts of a config apply."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from specloom.errors import ConfigError, SpecError, did_you_mean
from specloom.registry.factory import Blueprint

EMBEDDING = "embedding"
SCORES = "scores"
ACTIVATION = "activation"
BRANCHES = "branches"  # the output of every sublayer

_USUAL = {
    SCORES: ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"),
    EMBEDDING: ("embedding_dropout", "embed_dropout", "embd_pdrop", "emb_pdrop"),
    ACTIVATION: ("activation_dropout",),
    BRANCHES: ("residual_dropout", "resid_dropout", "resid_pdrop", "hidden_dropout", "hidden_dropout_prob", "dropout"),
}
_NOISE = re.compile("dropout|pdrop|layerdrop|drop_?path|jitter")
_OF_OTHER_HEADS = re.compile("^(classifier|summary)_")


@dataclass(frozen=True)
class Dropout:
    rates: Mapping[str, float]  # by place
    unapplied: Mapping[str, Any]  # keys that ask for noise in training, and have no place

    @staticmethod
    def of(blueprint: Blueprint, config: Mapping[str, Any]) -> "Dropout":
        """`config` has the text model's keys."""
        own = blueprint.spec.schema.training.dropout
        _check_places(blueprint)
        places = {key: [place] for place, keys in _USUAL.items() for key in keys} | own
        rates: dict[str, float] = {}
        unapplied = {}
        for key, rate in _settings(config):
            name = key.rpartition(".")[2]
            if not rate or (key in blueprint.scope.values and name not in places):
                continue
            if name not in places:
                if _NOISE.search(name) and not _OF_OTHER_HEADS.match(name):
                    unapplied[key] = rate
                continue
            if not isinstance(rate, int | float) or not 0 <= rate <= 1:
                raise ConfigError(f"{blueprint.scope.origin}: {key} = {rate!r:.40}: a rate is from 0 to 1.", [key])
            for place in places[name]:
                rates[place] = _together(rates.get(place, 0.0), rate)
        return Dropout(rates, unapplied)

    def at(self, *places: str) -> float:
        rate = 0.0
        for place in places:
            rate = _together(rate, self.rates.get(place, 0.0))
        return rate

    def require_applied(self) -> None:
        for key, value in self.unapplied.items():
            raise ConfigError(
                f"the config sets {key} = {value!r:.40}, which training does not implement. "
                f'Pass config_overrides={{"{key}": 0.0}} to train without it.',
                [key],
            )


NO_DROPOUT = Dropout({}, {})


def _together(first: float, second: float) -> float:
    return first + second - first * second


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A nested config with layers of its own is that of a tower, which is not trained."""
    for key, value in config.items():
        if not isinstance(value, Mapping):
            yield str(key), value
        elif not re.search("vision|audio|visual", str(key)):
            yield from ((f"{key}.{inner}", rate) for inner, rate in _settings(value))


def _check_places(blueprint: Blueprint) -> None:
    spec = blueprint.spec
    known = {*_USUAL, *(key for key in _keys(spec.tree["layer"]))}
    for key, places in spec.schema.training.dropout.items():
        for place in set(places) - known:
            where = spec.tree["training"]["dropout"].where[key]
            raise SpecError(f'{where}: dropout: there is no place "{place}".{did_you_mean(place, known)}')


def _keys(layer: Mapping[str, Any]) -> Iterator[str]:
    """The names of the sublayers, in every case."""
    yield from layer.keys() - {"match", "cases"}
    for case in layer.get("cases", {}).values():
        yield from _keys(case or {})
