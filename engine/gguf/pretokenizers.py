"""What a GGUF file leaves to its reader: how text is cut into words, and which tokens end an answer."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml
from tokenizers import Regex, pre_tokenizers

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's


@dataclass(frozen=True)
class Pretokenizer:
    """An entry of pretokenizers.yaml, which describes the fields."""

    names: list[str]
    split: list[str]
    whole_words: bool = False
    characters: bool = False
    start: bool | Literal["always"] = False

    def build(self, first_space: bool = False) -> pre_tokenizers.PreTokenizer:
        """With `first_space`, a text that is spelt in characters is made to start with a space."""
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.split]
        if self.characters:
            spaces = pre_tokenizers.Metaspace(SPACE, "first" if first_space else "never", split=False)
            return pre_tokenizers.Sequence([spaces, *splits])
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def pretokenizers() -> list[Pretokenizer]:
    return [Pretokenizer(**entry) for entry in _table()["pretokenizers"]]


def bpe_models() -> dict[str, str | None]:
    return _table()["bpe_models"]


def ending(tokens: Collection[str]) -> list[str]:
    """Those of a vocabulary's added tokens that end an answer."""

    def ends(company: dict[str, list[str]]) -> bool:
        has_all = all(other in tokens for other in company.get("with", ()))
        return has_all and not any(other in tokens for other in company.get("without", ()))

    return [text for text, company in _table()["ends"].items() if text in tokens and ends(company or {})]


def swallowing_space(tokens: Collection[str], model_name: str) -> set[str]:
    """Those of a vocabulary's added tokens that take the white space after them."""
    return set(tokens) - set(_table()["swallows_space"]["except"]) if _says_swallowing(model_name) else set()


def fitting_name(model_name: str, tokens: Collection[str], swallows: bool) -> str | None:
    """A `general.name` from which readers learn rightly whether added tokens take the white space after them."""
    rule = _table()["swallows_space"]
    swallows = swallows and all(text in tokens for text in rule["needs"])
    if swallows == _says_swallowing(model_name):
        return model_name
    return f"{model_name} ({rule['names'][0]} tokenizer)" if swallows else None


def _says_swallowing(model_name: str) -> bool:
    return any(name in model_name.lower() for name in _table()["swallows_space"]["names"])


@cache
def _table() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
