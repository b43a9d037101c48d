"""A tokenizer as GGUF metadata. Its name there is found by trial: the first that reads back and gives the same ids."""

import json
import logging
import random
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gguf import TokenType
from tokenizers import models

from specloom.engine.gguf.pretokenizers import SPACE, bpe_models, ending, fitting_name, pretokenizers
from specloom.engine.gguf.vocabulary import ROLES, SENTENCEPIECE, GgufVocabulary
from specloom.errors import CheckpointError

_log = logging.getLogger("specloom.conversion")

# Between them, these tell every two pre-tokenizers apart.
_PROBES = (
    "It's what THEY'RE told, isn't it? We'Ll see: camelCaseHTTPServer, snake_case, a/b.\n/c ...)\n\n\n(d",
    "A 1 12 123 1234 12345 123456 1234567, 3.14159 x2 1000km $5+7=12^2 |~` <a> \u0661\u0662\u0663\u0664 \xbd",
    "Spaces  and   tabs\t\t at \n the \n\n  ends\r\n\r\n" + " " * 21 + "of lines.  \n  ",
    "Caf\xe9 cafe\u0301 \xc9t\xe9\xc9 \ufb01n \u043c\u0438\u0440\u041c\u0418\u0420 a\u200cb \u0939\u093f\u0928\u094d",
    "Mixed\u4e2d\u6587abc\u304b\u306a\u30ab123\ud55c\uae00 \u0e44\u0e17\u0e22\u3002\uff0c\u2026\u201c \U0001f999!\xa0x",
)
_SAMPLES = 400  # further probes, each a few of the vocabulary's own tokens
_TRIES = 4  # pre-tokenizers, of those that cut the probes most as the model's does
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_REMEDY = "Give another with --tokenizer, or convert to a folder instead."


def tokenizer_metadata(tokenizer: Any, rows: int, ends: Collection[int], name: str) -> dict[str, Any]:
    """`rows` are the embedding's, `ends` the tokens that end an answer, and `name` the model's."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.BPE):
        kind = type(backend.model if backend else tokenizer).__name__
        raise CheckpointError(f"the tokenizer of {name} is a {kind}, and only BPE is written to GGUF. {_REMEDY}")
    vocabulary = _Vocabulary(tokenizer, rows, name)
    shared = _under_ggml(vocabulary.settings() | vocabulary.end_tokens(ends))
    probes = vocabulary.probes()
    expected = [tokenizer.encode(probe, add_special_tokens=False) for probe in probes]
    faults: list[str] = []
    for form in vocabulary.forms():
        metadata = shared | _under_ggml(form)
        theirs = GgufVocabulary(metadata, f"the tokenizer of {name}").tokenizer()
        differing = (
            probe
            for probe, ids in zip(probes, expected, strict=True)
            if theirs.encode(probe, add_special_tokens=False) != ids
        )
        if (fault := next(differing, None)) is None:
            return metadata | _templates(tokenizer.chat_template) | vocabulary.name()
        faults.append(fault)
    raise CheckpointError(
        f"GGUF has no pre-tokenizer that behaves as that of {name} does: the nearest gives other ids for "
        f"{faults[0]!r:.120}. {_REMEDY}"
    )


class _Vocabulary:
    def __init__(self, tokenizer: Any, rows: int, name: str) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._name = name
        model = json.loads(self._backend.to_str())["model"]
        self._ids: dict[str, int] = model["vocab"]
        self._merges = [(left, right) for left, right in model["merges"]]
        self._characters = model["byte_fallback"]
        self._unknown = model["unk_token"] or tokenizer.unk_token
        self._added = tokenizer.added_tokens_decoder
        self._tokens = [f"[PAD{token}]" for token in range(rows)]
        self._types = [TokenType.UNUSED] * rows
        # An added token past the embedding, such as an image's, is left out.
        for text, token in (self._ids | tokenizer.get_added_vocab()).items():
            if token < rows:
                self._tokens[token] = text
                self._types[token] = self._type(text, token)
            elif token not in self._added:
                raise CheckpointError(
                    f"the tokenizer of {name} has the id {token:,}, but the embedding has only {rows:,} rows. {_REMEDY}"
                )
        self._starts, self._finishes = self._surrounding()

    def settings(self) -> dict[str, Any]:
        ids = {role: getattr(self._tokenizer, f"{name}_id") for name, role in ROLES.items()}
        added = {}
        for role, tokens in (("bos", self._starts), ("eos", self._finishes)):
            if len(tokens) == 1 and ids[role] is None:
                ids[role] = tokens[0]
            added[f"add_{role}_token"] = tokens == [ids[role]]
            if tokens not in ([], [ids[role]]):
                texts = " ".join(self._tokenizer.convert_ids_to_tokens(tokens))
                _log.warning("The tokenizer adds %s to plain text, which GGUF cannot say. Chat is not affected.", texts)
        settings = {f"{role}_token_id": token for role, token in ids.items() if self._has(token)}
        normalizer = self._backend.normalizer
        if normalizer and "\xe9" in normalizer.normalize_str("e\u0301"):
            settings["normalizer.nfc"] = True
        # llama.cpp would otherwise take the spaces before punctuation out of some models' answers.
        return (
            settings | added | {"tokens": self._tokens, "token_type": [*map(int, self._types)], "clean_spaces": False}
        )

    def end_tokens(self, ends: Collection[int]) -> dict[str, int]:
        """A file names three. Those that every reader knows by their text need a place the least."""
        known = ending({token.content for token in self._added.values()})
        eos = self._tokenizer.eos_token_id
        others = [token for token in sorted(ends) if token != eos and self._has(token)]
        others.sort(key=lambda token: self._tokens[token] in known)
        roles = ["eot", "eom"] if self._has(eos) else ["eos", "eot", "eom"]
        for token in others[len(roles) :]:
            if self._tokens[token] not in known:
                _log.warning("GGUF names only three end tokens, so %s will not end an answer.", self._tokens[token])
        return {f"{role}_token_id": token for role, token in zip(roles, others, strict=False)}

    def name(self) -> dict[str, str]:
        swallows = any(token.rstrip for token in self._added.values())
        name = fitting_name(self._name, self._ids.keys() | self._tokenizer.get_added_vocab(), swallows)
        return {"general.name": name} if name else {}

    def forms(self) -> Iterator[dict[str, Any]]:
        """The ways in which a file might describe the tokenizer, the likeliest first."""
        # llama.cpp needs the key, and the writer takes no empty list.
        merges = [" ".join(pair) for pair in self._merges] or [""]
        if not self._characters:
            for name in self._nearest_pretokenizers():
                yield {"model": "gpt2", "pre": name, "merges": merges}
            return
        first_space = "".join(self._tokenizer.tokenize("A")).startswith(SPACE)
        yield {"model": SENTENCEPIECE, "scores": self._scores(), "add_space_prefix": first_space}
        implying = {name: model for model, name in bpe_models().items()}
        for rules in pretokenizers():
            if rules.characters and (self._starts or rules.start != "always"):
                name = rules.names[0]
                scheme = "first" if first_space else "never"
                form = {"model": implying.get(name, "gpt2"), "pre": name, "merges": merges}
                yield form | {"metaspace.prepend_scheme": scheme}

    def probes(self) -> list[str]:
        """None starts with a space or holds a special token: there SentencePiece's own readers disagree."""
        normal = [token for token, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        draw = random.Random(0)
        runs = [draw.choices(normal, k=8) for _ in range(_SAMPLES if normal else 0)]
        if not self._characters:  # tokens that no merges make show whether a word is looked up whole
            merging = models.BPE(self._ids, self._merges)
            runs += [[token] for token in normal if len(merging.tokenize(self._tokens[token])) > 1][:_SAMPLES]
        texts = self._backend.decode_batch(runs)
        return [*_PROBES, *(f"A{text}" if text.startswith(" ") else f"A\n{text}" for text in texts)]

    def _type(self, text: str, token: int) -> TokenType:
        added = self._added.get(token)
        if self._characters and text == self._unknown:
            return TokenType.UNKNOWN
        if added and added.special:
            return TokenType.CONTROL
        if self._characters and _BYTE.fullmatch(text):
            return TokenType.BYTE
        # An added token is matched as it is spelt, so one that stands for spaces is left to the merges.
        merged = self._characters and SPACE in text and text in self._ids
        return TokenType.USER_DEFINED if added and not merged else TokenType.NORMAL

    def _surrounding(self) -> tuple[list[int], list[int]]:
        """The tokens that are put before a text, and after it."""
        encoding = self._backend.encode("A")
        own = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def _has(self, token: int | None) -> bool:
        return token is not None and 0 <= token < len(self._tokens)

    def _scores(self) -> list[float]:
        """SentencePiece makes the best-scoring piece first, so a piece scores by its earliest merge."""
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self._merges)))}
        return [-float(ranks.get(text, len(self._merges))) for text in self._tokens]

    def _nearest_pretokenizers(self) -> list[str]:
        def cuts(splitter: Any) -> set[tuple[str, tuple[int, int]]]:
            return {(probe, span) for probe in _PROBES for _, span in splitter.pre_tokenize_str(probe)}

        own = cuts(self._backend.pre_tokenizer) if self._backend.pre_tokenizer else set()
        byte_level = [rules for rules in pretokenizers() if not rules.characters]
        byte_level.sort(key=lambda rules: len(cuts(rules.build()) ^ own))
        return [rules.names[0] for rules in byte_level[:_TRIES]]


def _under_ggml(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def _templates(templates: str | Mapping[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, Mapping) else {"default": templates}
    default = named.pop("default", None)
    metadata: dict[str, Any] = {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    if named:
        metadata["tokenizer.chat_templates"] = list(named)
    if default:
        metadata["tokenizer.chat_template"] = default
    return metadata
