"""A folder's tokenizer and chat templates, found wherever transformers or llama.cpp's converter finds them."""

import codecs
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import TOKENIZER_FILES
from specloom.weights.text_files import MAX_JSON_BYTES, read_json, read_text, refuse_pointer

_log = logging.getLogger("specloom.loading")

# A folder with one of these has a tokenizer, so a failure to load it is an error.
_USUAL = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken", "sp*.model")
# These may be another program's, need a package that is not installed, or only describe a tokenizer that is absent.
_POSSIBLE = ("tekken.json", "vocab.txt", "*.model", "tokenizer.*.json", "tokenizer_config.json")
_TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".codes")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def load_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> Any:
    """None where the folder has none."""
    if not _files(folder, *_USUAL, *_POSSIBLE):
        return None
    try:
        tokenizer = _load(folder, name, trust_remote_code)
    except CheckpointError as error:
        if _files(folder, *_USUAL):
            raise
        _log.warning("%s. The model has no tokenizer, so prompts must be token ids.", str(error).rstrip(". \n"))
        return None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) and not _files(folder, *_USUAL):
        return None  # with no vocabulary to read, transformers makes one of the special tokens alone
    if _files(folder, "tekken.json") and not _files(folder, "tokenizer.json", "tokenizer_config.json"):
        _name_tekken_roles(tokenizer)
    tokenizer.chat_template = _chat_templates(folder, name, tokenizer.chat_template)
    return tokenizer


def load_tokenizer_file(path: Path, trust_remote_code: bool) -> Any:
    """A tokenizer.json or a SentencePiece model of any name, with the settings and chat template that lie beside it."""
    usual = "tokenizer.json" if path.suffix == ".json" else "tokenizer.model"
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for other in _files(path.parent, *_SETTINGS):
            (folder / other.name).symlink_to(other.resolve())
        (folder / (path.name if path.name == "tekken.json" else usual)).symlink_to(path.resolve())
        try:
            return load_tokenizer(folder, str(path), trust_remote_code)
        except CheckpointError as error:  # it may name the link
            message = str(error).replace(str(folder / usual), str(path)).replace(temporary, str(path.parent))
            raise CheckpointError(message) from None


def _load(folder: Path, name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    with _without_byte_order_marks(folder) as clean:
        # With an empty config, the tokenizer's own files choose its class.
        for config in (_config(clean, name, trust_remote_code), PreTrainedConfig()):
            try:
                # Where Mistral's package is installed, transformers would use its tokenizer, which has no template.
                return AutoTokenizer.from_pretrained(
                    clean, config=config, trust_remote_code=trust_remote_code, mistral_format=False
                )
            except Exception as cause:  # it raises errors of many kinds
                problem = cause
    _name_damaged_file(folder)
    if "trust_remote_code" in str(problem) and not trust_remote_code:
        raise CheckpointError(f"the tokenizer of {name} is its own code. To run it, pass --trust-remote-code.")
    raise CheckpointError(f"the tokenizer of {name} cannot be loaded: {str(problem).strip()}") from problem


def _config(folder: Path, name: str, trust_remote_code: bool) -> Any:
    """transformers picks some tokenizers by the model's type or hub id, but may not know the type."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception:
        given = read_json(folder / "config.json", CheckpointError) if _files(folder, "config.json") else {}
        config = PreTrainedConfig(**{key: given[key] for key in ("model_type", "tokenizer_class") if key in given})
    config.name_or_path = name
    return config


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """transformers fails on a mark, or takes it for text. So it gets a folder of links, with those files rewritten."""
    texts = [path for path in _files(folder, "config.json", *TOKENIZER_FILES) if path.suffix in _TEXT_SUFFIXES]
    marked = [path for path in texts if _start(path).startswith(_BYTE_ORDER_MARKS)]
    if not marked:
        yield folder
        return
    with TemporaryDirectory() as temporary:
        for path in _files(folder, "*", *TOKENIZER_FILES):
            twin = temporary / path.relative_to(folder)
            twin.parent.mkdir(exist_ok=True)
            if path in marked:
                twin.write_bytes(_text(path).encode())
            else:
                twin.symlink_to(path.resolve())
        yield Path(temporary)


def _name_damaged_file(folder: Path) -> None:
    """transformers' own errors do not say which file is at fault."""
    for path in _files(folder, *TOKENIZER_FILES):
        refuse_pointer(_start(path), path, CheckpointError)
        if path.suffix == ".json":
            read_json(path, CheckpointError)
        elif path.suffix in _TEXT_SUFFIXES:
            _text(path)


def _name_tekken_roles(tokenizer: Any) -> None:
    """The file does not say which token starts or ends a text. Mistral's reader and llama.cpp know them by name."""
    for role, spelling in _TEKKEN_ROLES.items():
        if spelling in tokenizer.get_added_vocab():
            setattr(tokenizer, role, spelling)
    tokenizer.add_bos_token = tokenizer.bos_token is not None


def _chat_templates(folder: Path, name: str, found: Any) -> str | dict[str, str] | None:
    """`found` is what transformers gave the tokenizer. A model that sees images may keep its template elsewhere."""
    for path in _files(folder, "chat_template.jinja", "additional_chat_templates/*.jinja"):
        _text(path)  # transformers would take a Git LFS pointer for the template
    templates = _by_name(found, f"the tokenizer of {name}")
    # Files of named templates hide the default one in the tokenizer's config.
    others = ["tokenizer_config.json", *_PROCESSOR_FILES] if templates else _PROCESSOR_FILES
    for path in (path for other in others for path in _files(folder, other)):
        if "default" not in templates:
            templates = _by_name(read_json(path, CheckpointError).get("chat_template"), str(path)) | templates
    return templates if templates.keys() - {"default"} else templates.get("default")


def _by_name(templates: Any, origin: str) -> dict[str, str]:
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    if not all(isinstance(text, str | None) for text in templates.values()):
        raise CheckpointError(f'{origin}: "chat_template" must be text, or a list of names and templates. Mend it.')
    return {name: text for name, text in templates.items() if text}


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _text(path: Path) -> str:
    return read_text(path, MAX_JSON_BYTES, CheckpointError)


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as cause:
        raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None
