"""Runs the converter in the folder of llama.cpp's source that is the one argument.

That folder has its own `gguf` package, which cannot share a process with the installed one.
"""

import json
import logging
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from specloom.parity.against.children.forks import serve


def prepare(folder: str, **_: Any) -> None:
    with suppress(Exception):  # the converter meets the same fault
        conversion = import_module("conversion")
        config = conversion.ModelBase.load_hparams(Path(folder), False)
        conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))


def convert(folder: str, file: str, flags: list[str], own_vocabulary: bool) -> None:
    conversion = import_module("conversion")
    config = json.loads(Path(folder, "config.json").read_text())
    flags = ["--outtype", "f32", "--no-lazy", *flags]
    if own_vocabulary:
        # It knows a pre-tokenizer by a hash of its output, so it has to be told that of a tiny one.
        import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    else:
        name = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
        model_class = conversion.get_model_class(name)
        model_class.set_vocab = _number_tokens
        for inner in vars(model_class).values():  # a class may leave the work to one that it holds
            if isinstance(inner, type):
                inner.set_vocab = _number_tokens  # type: ignore[attr-defined]
        if model_class.supports_mtp_export:
            flags.append("--no-mtp")  # transformers saves no draft head
    sys.argv[1:] = [folder, "--outfile", file, *flags]
    import_module("convert_hf_to_gguf").main()


def _number_tokens(model: Any) -> None:
    """Each class of the converter expects its family's real tokenizer. Logits need only a token for each row."""
    writer = model.gguf_writer
    tensors = {name: info for shard in writer.tensors for name, info in shard.items()}
    writer.add_tokenizer_model("llama")
    count = model.hparams.get("unpadded_vocab_size") or tensors["token_embd.weight"].shape[0]
    writer.add_token_list([f"<{token}>" for token in range(count)])


if __name__ == "__main__":
    source = Path(sys.argv[1])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    logging.basicConfig(level=logging.ERROR)
    import_module("convert_hf_to_gguf")
    serve(convert, json.dumps(sorted(import_module("conversion").TEXT_MODEL_MAP)), prepare)
