"""llama.cpp as an engine to compare with, and its converter."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from specloom.engine.loader import load
from specloom.errors import RequestError, SpecloomError
from specloom.parity.against.engines import LOGITS, SECONDS, Child, NoLogits, OtherEngine, read_logits
from specloom.parity.reference import brief

FILE = "model.gguf"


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
        arguments = {"folder": str(folder), "file": str(file), "flags": list(flags), "own_vocabulary": own_vocabulary}
        self._child.do("is not converted", **arguments)

    def close(self) -> None:
        self._child.close()


class GgufEngine(OtherEngine):
    """An engine that runs the GGUF file that `writer` makes of each checkpoint."""

    def __init__(self, writer: Converter) -> None:
        self.writer = writer

    def logits(self, folder: Path, tokens: list[int]) -> Tensor:
        _write_tokenizer(folder)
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
    def __init__(self, writer: Converter, seconds: float = SECONDS) -> None:
        super().__init__(writer)
        self._child = Child("run", seconds=seconds)
        self.name = f"llama.cpp (llama-cpp-python {self._child.greeting()}), with files from {writer.name}"

    def run(self, file: Path, tokens: list[int]) -> Tensor:
        logits = file.with_name(LOGITS)
        self._child.do("is refused", file=str(file), tokens=tokens, logits=str(logits))
        return read_logits(logits, len(tokens))

    def close(self) -> None:
        super().close()
        self._child.close()


class GgufReading(GgufEngine):
    """specloom itself, which proves that it reads the writer's files."""

    name = "specloom, reading GGUF"
    exact = True

    def run(self, file: Path, tokens: list[int]) -> Tensor:
        try:
            with load(file, "float32", "cpu", "reference", max_context=len(tokens)) as model:
                return model(torch.tensor([tokens])).logits[0]
        except SpecloomError as error:
            raise NoLogits("is refused", " ".join(str(error).split())) from error
        except Exception as error:
            raise NoLogits("crashes", brief(error)) from error


def _write_tokenizer(folder: Path) -> None:
    """Some classes of the converter count a tokenizer's tokens before they read a tensor."""
    config = json.loads((folder / "config.json").read_text())
    count = config.get("text_config", config)["vocab_size"]
    tokenizer = Tokenizer(models.BPE({f"<{token}>": token for token in range(count)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


@cache
def _hints() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("llama_cpp.yaml").read_bytes())
