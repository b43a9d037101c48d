"""transformers' processor, which prepares an image's pixels and writes its tokens."""

import copy
import inspect
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specloom.errors import CheckpointError, RequestError, SpecError
from specloom.weights.text_files import read_json


class Processor:
    def __init__(self, name: str, source: Path | Mapping[str, Any] | None, tokenizer: Any) -> None:
        """`name` is that of its class. `source` is the folder with its files, or else what they would say."""
        import transformers

        kind = getattr(transformers, name, None)
        if getattr(kind, "is_dummy", False):  # what transformers puts in the place of a class that lacks a package
            raise RequestError(f"transformers' {name} needs torchvision. Install it: pip install torchvision")
        if not (isinstance(kind, type) and issubclass(kind, transformers.ProcessorMixin)):
            raise SpecError(f"vision.prompt.processor: transformers {transformers.__version__} has no {name}.")
        if source is None:
            raise RequestError(
                "this model was not loaded from files, so it has no processor for images. "
                "Load it from its folder, or call it on what your own processor returns."
            )
        self._lock = threading.Lock()
        tokenizer = copy.deepcopy(tokenizer)  # a processor changes its tokenizer
        try:
            self._processor = _built(kind, source, tokenizer)
        except CheckpointError:
            raise
        except Exception as cause:  # it raises errors of many kinds
            raise CheckpointError(f"the model's {name} cannot be loaded: {str(cause).strip():.300}") from cause
        self.marker: str = self._processor.image_token  # what a chat template writes for an image

    def prepare(self, image: Any, name: str) -> tuple[str, Mapping[str, Any]]:
        """The text that takes the marker's place, and the tensors."""
        options = {"return_tensors": "pt", "padding": False, "return_text_replacement_offsets": True}
        try:
            with self._lock:
                inputs = self._processor(images=[[image]], text=[self.marker], **options)
        except ValueError as cause:
            raise RequestError(f"{name}: the model's processor refuses the image: {cause!s:.200}") from cause
        return inputs["text_replacement_offsets"][0][0]["replacement"], inputs


def _built(kind: Any, source: Path | Mapping[str, Any], tokenizer: Any) -> Any:
    """Without its parts for video and sound, which need further packages."""
    import transformers

    if isinstance(source, Path):
        path = source / "processor_config.json"
        settings = read_json(path, CheckpointError) if path.exists() else {}
        if "image_processor" not in settings and not (source / "preprocessor_config.json").exists():
            raise CheckpointError(f"{source} has no preprocessor_config.json, which images need. Download it too.")
        images = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    else:
        settings = source["processor"]
        own = dict(source["image_processor"])
        name = own.pop("image_processor_type")
        images = getattr(transformers, name if transformers.is_torchvision_available() else f"{name}Pil")(**own)
        for role, token in source["special_tokens"].items():
            setattr(tokenizer, role, token)
            setattr(tokenizer, f"{role}_id", tokenizer.convert_tokens_to_ids(token))
    known = inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs", "chat_template"}
    arguments = {name: settings[name] for name in known & settings.keys()} | dict.fromkeys(kind.get_attributes())
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**arguments | {"image_processor": images, "tokenizer": tokenizer})
