"""Shielding the engine from the modes in which its caller has put torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def plain_torch() -> Iterator[None]:
    """No gradients and no autocast. New tensors are on the CPU unless placed, and may be written to later."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as undone:
        # These are entered only when needed: a device context slows every call to torch.
        if torch.get_default_device().type != "cpu":
            undone.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undone.enter_context(torch.autocast(kind, enabled=False))
        yield
