"""Varied text, and vocabularies that show how it was cut."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

_WORDS = "the The THE camelCase snake_case I x é É naïve мир МИР 中文 かな カナ 한글 ไทย عربي हिन्दी e\u0301 a\u200cb"
_SIGNS = "'s 'S 'll 'VE 't ' . , ! ? ... ( ) / - + = $ | ` ~ _ \" “ \uff0c 。 … € 🦙 ✅"
_NUMBERS = "1 23 456 7890 12345 1234567 ٣٤ ½"
PARTS = [
    *f"{_WORDS} {_SIGNS} {_NUMBERS}".split(),
    *[" "] * 12,
    *["  ", "     ", " " * 13, "\t", "\n", "\n\n", "\n\n\n", "\r\n", " \n", "\n ", "\u00a0", "\u3000"],
]


def varied(count, parts=PARTS, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(parts, k=draw.randint(1, 12))) for _ in range(count)]


def merging(texts, size=2500, words=None):
    """Byte-level BPE. With no `words`, its merges cross every boundary, so that each cut changes the ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = words or pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    return core
