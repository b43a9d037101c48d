"""Reading older checkpoints, saved by `torch.save`."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from specloom.errors import CheckpointError
from specloom.weights.tensors import TensorDict
from specloom.weights.text_files import refuse_pointer


def read_pickles(paths: Sequence[Path], origin: str) -> TensorDict:
    """Only tensors are unpickled, so the files can run no code."""
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                refuse_pointer(file.read(64), path, CheckpointError)
            shard = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except CheckpointError:
            raise
        except Exception as cause:
            raise CheckpointError(
                f"{path} is truncated, or holds more than plain tensors ({type(cause).__name__}). "
                "Nothing else is ever unpickled."
            ) from None
        if not isinstance(shard, dict):
            raise CheckpointError(f"{path} holds a {type(shard).__name__}, not a state dict.")
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in both {path} and an earlier shard.")
        tensors |= shard
    return TensorDict(tensors, origin)
