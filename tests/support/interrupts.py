"""Ctrl-C at a chosen point of a step."""

import signal

from specloom.engine.model import engine_of
from support.serving import until


def interrupt_in(patch, model, owner, name, before=False):
    """Once, after (or before) a call of `owner.name`. The step goes on when the caller has been interrupted."""
    original = getattr(owner, name)
    submitted = engine_of(model)._thread.open
    presses = [signal.SIGINT]

    def press():
        if presses:
            jobs = list(submitted)
            signal.raise_signal(presses.pop())
            until(lambda: any(job.interrupted for job in jobs))

    def interrupted(*arguments):
        if before:
            press()
        result = original(*arguments)
        press()
        return result

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    patch.setattr(owner, name, interrupted)
