"""What a GGUF file says of text: its tokenizer, chat template, end tokens and sampling defaults."""

import logging
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from specloom.engine.gguf.pretokenizers import SPACE, Pretokenizer, bpe_models, ending, pretokenizers, swallowing_space
from specloom.errors import CheckpointError

_log = logging.getLogger("specloom.loading")

SENTENCEPIECE = "llama"  # as a value of tokenizer.ggml.model
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_LONGEST_PIECE = 256  # characters; every way to cut a piece in two is tried
_NORMALIZERS = {"nfc": normalizers.NFC, "lowercase": normalizers.Lowercase, "strip_accents": normalizers.StripAccents}
_COMPARED = 1000  # tokens


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any], origin: str) -> None:
        self._metadata = metadata
        self._origin = origin
        self.kind = self._setting("model", str, "none")
        self.tokens: list[str] = self._list("tokens", str)
        self.types: list[int] = self._list("token_type", int, len(self.tokens)) or [TokenType.NORMAL] * len(self.tokens)

    def end_tokens(self) -> list[int]:
        added = (token for token, kind in enumerate(self.types) if kind in (TokenType.CONTROL, TokenType.USER_DEFINED))
        ids = {self.tokens[token]: token for token in added}
        known = [ids[text] for text in ending(ids)]
        named = [token for role in ("eos", "eot", "eom") if (token := self._id(role)) is not None]
        return list(dict.fromkeys(named + known))

    def generation_config(self) -> dict[str, Any]:
        given = {name: self._metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
        given = {name: value for name, value in given.items() if isinstance(value, int | float) and value > 0}
        return given | {"do_sample": "temperature" in given, "eos_token_id": self.end_tokens()}

    def refusal(self) -> str | None:
        """Why text cannot be read, where the file has a tokenizer that could only be guessed at."""
        if self._is_absent() or self.kind == SENTENCEPIECE or self._pretokenizer():
            return None
        key = "pre" if self.kind in bpe_models() else "model"
        value = self._setting(key, str, None)
        state = "missing" if value is None else f"{value!r:.40}, which is not supported"
        return (
            f"{self._origin}: tokenizer.ggml.{key} is {state}, so prompts must be token ids. To use text, give the "
            "model's own tokenizer: load(tokenizer=...) or --tokenizer takes a folder, a hub id or a file."
        )

    def tokenizer(self) -> Any:
        """A transformers tokenizer. None where the file has none, or has a `refusal`."""
        if refusal := self.refusal():
            _log.warning("%s", refusal)
        if refusal or self._is_absent():
            return None
        from transformers import PreTrainedTokenizerFast

        # transformers copies the tokenizer that it is given, which is slow, so it gets an empty one to fill later.
        wrapper = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), clean_up_tokenization_spaces=False)
        tokenizer = wrapper.backend_tokenizer
        if rules := self._pretokenizer():
            self._bpe(tokenizer, rules)
        else:
            self._sentencepiece(tokenizer)
        self._add_tokens(tokenizer)
        self._add_bos_and_eos(tokenizer, rules.start if rules else True)
        self.complete(wrapper)
        return wrapper

    def complete(self, tokenizer: Any) -> None:
        """Gives a transformers tokenizer the file's chat template and special tokens, where it has none."""
        for name, role in ROLES.items():
            if getattr(tokenizer, name) is None and (token := self._id(role)) is not None:
                setattr(tokenizer, name, self.tokens[token] if self.tokens else tokenizer.convert_ids_to_tokens(token))
        tokenizer.chat_template = tokenizer.chat_template or self._templates()

    def resembles(self, tokenizer: Any) -> bool:
        """Whether most ids stand for the same tokens in a transformers tokenizer."""
        normal = [token for token, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        sample = normal[:: len(normal) // _COMPARED + 1]
        theirs = tokenizer.get_vocab()
        return 2 * sum(theirs.get(self.tokens[token]) == token for token in sample) >= len(sample)

    def _is_absent(self) -> bool:
        return not self.tokens or self.kind in ("none", "no_vocab")

    def _pretokenizer(self) -> Pretokenizer | None:
        if self.kind not in bpe_models():
            return None
        name = bpe_models()[self.kind] or self._setting("pre", str, None)
        return next((rules for rules in pretokenizers() if name in rules.names), None)

    def _bpe(self, tokenizer: Tokenizer, rules: Pretokenizer) -> None:
        merges = [tuple(merge.split(" ")) for merge in self._list("merges", str) if merge]
        vocabulary = self._ids()
        for merge in merges:
            is_pair = len(merge) == 2 and merge[0] in vocabulary and merge[1] in vocabulary
            if not is_pair or "".join(merge) not in vocabulary:
                raise self._damaged("merges", f"has {' '.join(merge)!r:.60}, which is not two tokens that make a third")
        tokenizer.model = models.BPE(
            vocabulary, merges, ignore_merges=rules.whole_words, byte_fallback=rules.characters
        )
        if steps := [step() for key, step in _NORMALIZERS.items() if self._setting(f"normalizer.{key}", bool, False)]:
            tokenizer.normalizer = normalizers.Sequence(steps)
        first_space = self._setting("metaspace.prepend_scheme", str, "never") == "first"
        tokenizer.pre_tokenizer = rules.build(first_space)
        tokenizer.decoder = _character_decoder(first_space) if rules.characters else decoders.ByteLevel()

    def _sentencepiece(self, tokenizer: Tokenizer) -> None:
        """SentencePiece joins the neighbours that make the best-scoring piece: BPE with a merge for every cut."""
        vocabulary = self._ids()
        scores = self._list("scores", float, len(self.tokens)) or [0.0] * len(self.tokens)
        pieces = [piece for piece, token in vocabulary.items() if self.types[token] == TokenType.NORMAL]
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: (-scores[vocabulary[piece]], vocabulary[piece]))
            for cut in range(1, len(piece) if len(piece) <= _LONGEST_PIECE else 0)
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary
        ]
        unknown_id = self._id("unknown")
        unknown = None if unknown_id is None else self.tokens[unknown_id]
        tokenizer.model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        first_space = self._setting("add_space_prefix", bool, True)
        if first_space:
            normalizing.insert(0, normalizers.Prepend(SPACE))
        tokenizer.normalizer = normalizers.Sequence(normalizing)
        tokenizer.decoder = _character_decoder(first_space)

    def _ids(self) -> dict[str, int]:
        """The id of each token, without the unused ones that pad the embedding. A repeated text has its first id."""
        count = len(self.tokens)
        while count and self.types[count - 1] == TokenType.UNUSED:
            count -= 1
        return dict(zip(reversed(self.tokens[:count]), reversed(range(count)), strict=True))

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
        listed = zip(self.tokens, self.types, strict=True)
        added = {text: special[kind] for text, kind in listed if text and kind in special}
        greedy = swallowing_space(added, str(self._metadata.get("general.name")))
        tokenizer.add_tokens(
            [AddedToken(text, special=flag, rstrip=text in greedy, normalized=False) for text, flag in added.items()]
        )

    def _add_bos_and_eos(self, tokenizer: Tokenizer, start: bool | str) -> None:
        """Make the tokenizer add those that the file asks for. `start` is as in `Pretokenizer`."""
        wanted = {
            "bos": start == "always" or self._setting("add_bos_token", bool, start),
            "eos": self._setting("add_eos_token", bool, False),
        }
        ids = {role: token for role in wanted if wanted[role] and (token := self._id(role)) is not None}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in ids or piece == "$A"],
            special_tokens=[
                {"id": role, "ids": [token], "tokens": [self.tokens[token]]} for role, token in ids.items()
            ],
        )

    def _templates(self) -> str | dict[str, str] | None:
        key = "tokenizer.chat_template"
        found = {name: text for name, text in self._metadata.items() if f"{name}.".startswith(f"{key}.")}
        if not all(isinstance(text, str) for text in found.values()):
            raise CheckpointError(f"{self._origin} is damaged: {key} is not text. Download or copy it again.")
        named = {name[len(key) + 1 :] or "default": text for name, text in found.items()}
        return named if named.keys() - {"default"} else named.get("default")

    def _id(self, role: str) -> int | None:
        """A special token's id, or None. Files mark a token that the model lacks with an id past the vocabulary."""
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == SENTENCEPIECE else None
        token = self._setting(f"{role}_token_id", int, default)
        limit = len(self.tokens) or 2**31
        return token if token is not None and 0 <= token < limit else None

    def _setting(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{key}")
        if value is not None and type(value) is not kind:
            raise self._damaged(key, f"is {value!r:.40}")
        return default if value is None else value

    def _list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self._setting(key, list, [])
        if values and type(values[0]) is not kind:
            raise self._damaged(key, f"starts with {values[0]!r:.40}")
        if values and length not in (None, len(values)):
            raise self._damaged(key, f"has {len(values):,} entries for {length:,} tokens")
        return values

    def _damaged(self, key: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self._origin} is damaged: tokenizer.ggml.{key} {fault}. Download or copy it again.")


def _character_decoder(first_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if first_space:
        steps.append(decoders.Strip(" ", 1))
    return decoders.Sequence(steps)
