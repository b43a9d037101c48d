"""How alike two names are, such as a config key and an option, or a tensor and a role."""

import re
from functools import lru_cache

# Words that configs and blocks use for one thing.
_SYNONYMS = {
    word: words[0]
    for words in (
        ("dim", "size", "width", "d", "dims", "channels"),
        ("taps", "kernel"),
        ("topk", "top", "tok", "budget"),
        ("step", "dt", "time"),
        ("rank", "lora", "lowrank"),
        ("q", "query", "wq"),
        ("k", "key", "wk"),
        ("v", "value", "wv"),
        ("out", "o", "output", "wo"),
        ("norm", "layernorm", "ln"),
        ("conv", "conv1d", "convolution"),
        ("index", "indexer", "select"),
        ("streams", "mult"),
        ("scale", "scaling", "multiplier", "factor"),
        ("activation", "act"),
        ("expert", "experts", "moe"),
        ("renormalize", "prob"),
    )
    for word in words
}
_FILLERS = {"", "n", "num", "use", "per", "proj", "count", "weight"}


@lru_cache(50_000)
def likeness(first: str, second: str) -> float:
    """From 0 to 1: the share of their words that the two have in common."""
    ours = _words(first)
    theirs = _words(second)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs) or 1)


@lru_cache(10_000)
def _words(name: str) -> frozenset[str]:
    words = re.split(r"[_.+]", name.lower().replace("top_k", "topk"))
    # Four letters are enough to tell words apart, and make `head` of `heads`.
    return frozenset(_SYNONYMS.get(word, word)[:4] for word in words if word not in _FILLERS)
