"""llama.cpp as an engine to compare with, and its converter."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
import yaml
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from specloom.engine.loader import load
from specloom.errors import RequestError, SpecloomError
from specloom.parity.against.engines import LOGITS, SECONDS, Child, NoLogits, OtherEngine, Verdict, read_logits
from specloom.parity.against.published import published
from specloom.parity.reference import brief
from specloom.registry.spec import Spec
from specloom.tools.convert.gguf_file import convert_to_gguf

FILE = "model.gguf"


class Writer(Protocol):
    """What makes a float32 GGUF file of a checkpoint."""

    name: str

    def convert(self, folder: Path, file: Path) -> None:
        """Raises NoLogits."""

    def close(self) -> None: ...


class Converter:
    """llama.cpp's convert_hf_to_gguf.py, from the folder of its source."""

    name = "its own converter"

    def __init__(self, source: Path, seconds: float = SECONDS) -> None:
        if not (source / "conversion").is_dir():
            raise RequestError(f"{source} is not the source of a recent llama.cpp: it has no folder named conversion.")
        self._child = Child("convert", str(source.resolve()), seconds=seconds)

    def classes(self) -> list[str]:
        """The names of the model classes whose checkpoints it takes."""
        return list(json.loads(self._child.greeting()))

    def convert(self, folder: Path, file: Path, flags: Sequence[str] = (), own_vocabulary: bool = False) -> None:
        """Writes float32. Unless `own_vocabulary`, the file's tokens are only numbers. Raises NoLogits."""
        if not own_vocabulary:
            _write_tokenizer(folder)
            folder = published(folder)
        arguments = {"folder": str(folder), "file": str(file), "flags": list(flags), "own_vocabulary": own_vocabulary}
        self._child.do("is not converted", **arguments)

    def close(self) -> None:
        self._child.close()


class Export:
    """`specloom convert`. A checkpoint is read with the spec that `specs` has for its type, or else the shipped one."""

    name = "specloom convert"

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self._specs = specs

    def convert(self, folder: Path, file: Path) -> None:
        spec = self._specs.get(_config(folder)["model_type"])
        with _as_verdict("is not converted"):
            convert_to_gguf(folder, file, spec=spec, quantize="fp32")

    def close(self) -> None:
        """It has no process."""


class GgufEngine(OtherEngine):
    """An engine that runs the GGUF file that `writer` makes of each checkpoint."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def logits(self, folder: Path, tokens: list[int]) -> Tensor:
        self.writer.convert(folder, folder / FILE)
        return self.run(folder / FILE, tokens)

    def run(self, file: Path, tokens: list[int]) -> Tensor:
        raise NotImplementedError

    def hints(self, model_type: str) -> dict[str, Any]:
        return dict(_hints().get(model_type, {}))

    def file(self, folder: Path) -> bytes | None:
        return (folder / FILE).read_bytes() if (folder / FILE).exists() else None

    def close(self) -> None:
        self.writer.close()


class LlamaCpp(GgufEngine):
    def __init__(self, writer: Writer, seconds: float = SECONDS) -> None:
        super().__init__(writer)
        self._child = Child("run", seconds=seconds)
        self.name = f"llama.cpp (llama-cpp-python {self._child.greeting()}), with files from {writer.name}"

    def run(self, file: Path, tokens: list[int]) -> Tensor:
        logits = file.with_name(LOGITS)
        flash = self.hints(_config(file.parent)["model_type"]).get("flash_attention", False)
        self._child.do("is refused", file=str(file), tokens=tokens, logits=str(logits), flash_attention=flash)
        return read_logits(logits, len(tokens))

    def close(self) -> None:
        super().close()
        self._child.close()


class GgufReading(GgufEngine):
    """specloom itself, which proves that it reads the writer's files."""

    name = "specloom, reading GGUF"
    exact = True

    def run(self, file: Path, tokens: list[int]) -> Tensor:
        with _as_verdict("is refused"), load(file, "float32", "cpu", "reference", max_context=len(tokens)) as model:
            return model(torch.tensor([tokens])).logits[0]


@contextmanager
def _as_verdict(refusal: Verdict) -> Iterator[None]:
    try:
        yield
    except SpecloomError as error:
        raise NoLogits(refusal, " ".join(str(error).split())) from error
    except Exception as error:
        raise NoLogits("crashes", brief(error)) from error


def _config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def _write_tokenizer(folder: Path) -> None:
    """Some classes of the converter count a tokenizer's tokens before they read a tensor."""
    config = _config(folder)
    count = config.get("text_config", config)["vocab_size"]
    tokenizer = Tokenizer(models.BPE({f"<{token}>": token for token in range(count)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


@cache
def _hints() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("llama_cpp.yaml").read_bytes())
