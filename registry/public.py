"""The registry's part of the public surface. Listing the architectures does not import torch."""

import logging
import os

from specloom.arguments import public
from specloom.errors import SpecError
from specloom.registry import discovery
from specloom.registry.formats.files import is_format_file, read_format
from specloom.registry.language.files import read_source
from specloom.registry.spec import resolve
from specloom.weights.text_files import user_path


def architectures() -> list[str]:
    """The registered model types, sorted."""
    return discovery.model_types()


@public
def register(path: str | os.PathLike[str] | type) -> None:
    """Add a spec file or a chat format, or a folder of them, ahead of those that are shipped or installed.

    A broken file is an error. In a folder it is a warning, and the others still load.
    Given a block's class, it lets specs name that block: `ValueResidual` is `block: value_residual`.
    """
    from specloom.blocks.catalog import register_block
    from specloom.registry.validate.validation import validate  # imports torch

    if isinstance(path, type):
        register_block(path)
        return
    if not isinstance(path, str | os.PathLike):
        raise SpecError(
            f"register takes the path of a spec file or a folder, or a block's class, not a {type(path).__name__}."
        )
    root = user_path(path).resolve()
    files = discovery.files_in(root)
    if not files:
        raise SpecError(f"{path} holds no .yaml file.")
    if root in discovery.registered:
        return
    discovery.registered.append(root)
    try:
        for file in files:
            try:
                if is_format_file(file):
                    read_format(file)
                    continue
                source = read_source(file)
                if source.header.model_type or not os.path.isdir(root):
                    validate(resolve(source))
            except SpecError as error:
                if not os.path.isdir(root):
                    raise
                logging.getLogger("specloom").warning("%s", error)
                continue
            for name in source.header.model_type:
                discovery.find(name)  # raises if two claim it
    except SpecError:
        discovery.registered.remove(root)
        raise
