"""A model's tokenizer: its own, or the one that the caller gives in its place."""

import copy
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloom.arguments import owing_to
from specloom.engine.gguf.choosing import wanted_gguf
from specloom.engine.load.source import Source
from specloom.engine.text.tokenizer_files import load_tokenizer, load_tokenizer_file
from specloom.errors import CheckpointError, RequestError
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.text_files import user_path

if TYPE_CHECKING:
    from specloom.engine.gguf.vocabulary import GgufVocabulary

_log = logging.getLogger("specloom.loading")


def choose_tokenizer(source: Source, given: Any, trust_remote_code: bool) -> Any:
    """`given` is None, a folder, a hub id, a file or a tokenizer, which is left as it is."""
    if given is None:
        return source.tokenizer(trust_remote_code)
    is_named = isinstance(given, str | os.PathLike)
    with owing_to("tokenizer"):
        tokenizer = _named(given, trust_remote_code) if is_named else _wrapped(given)
    if vocabulary := _vocabulary_in(source.checkpoint):
        if not vocabulary.resembles(tokenizer):
            _log.warning("Most of the given tokenizer's ids stand for other tokens in %s. Check it.", source.origin)
        tokenizer = copy.deepcopy(tokenizer) if tokenizer is given else tokenizer
        vocabulary.complete(tokenizer)
    return tokenizer


def tokenizer_refusal(source: Source) -> str | None:
    """Why the tokenizer that the source holds cannot be used, if it cannot."""
    vocabulary = _vocabulary_in(source.checkpoint)
    return vocabulary.refusal() if vocabulary else None


def _named(place: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    name = os.fspath(place)
    if wanted := wanted_gguf(place):
        from specloom.engine.gguf.checkpoint import find_checkpoint

        if vocabulary := _vocabulary_in(find_checkpoint(wanted, None)):
            if refusal := vocabulary.refusal():
                raise CheckpointError(refusal)
            return _required(vocabulary.tokenizer(), name)
    path = user_path(place)
    if os.path.isfile(path):
        return _required(load_tokenizer_file(path, trust_remote_code), name)
    if Path(name).suffix in (".json", ".model") and not os.path.exists(path):
        raise CheckpointError(f'there is no tokenizer file "{name}".')
    folder = Checkpoint(place, None, trust_remote_code).folder
    return _required(load_tokenizer(folder, name, trust_remote_code), name)


def _required(tokenizer: Any, name: str) -> Any:
    if tokenizer is None:
        raise CheckpointError(f"{name} holds no tokenizer. Give the folder or hub id of the model's own release.")
    return tokenizer


def _wrapped(given: Any) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

    if isinstance(given, Tokenizer):
        return PreTrainedTokenizerFast(tokenizer_object=given, clean_up_tokenization_spaces=False)
    if not isinstance(given, PreTrainedTokenizerBase):
        raise RequestError(
            f"tokenizer must be a folder, a hub id, a file or a transformers tokenizer, not a {type(given).__name__}."
        )
    return given


def _vocabulary_in(checkpoint: Checkpoint | None) -> "GgufVocabulary | None":
    """Only a GGUF checkpoint has a header. The `gguf` package is not imported for any other."""
    if (header := getattr(checkpoint, "header", None)) is None:
        return None
    from specloom.engine.gguf.vocabulary import GgufVocabulary

    return GgufVocabulary(header.metadata, header.origin)
