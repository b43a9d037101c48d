import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this once, when it is imported, which torch and transformers may do unasked.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.fixtures"]

if runner := os.environ.get("SPECLOOM_TEST_RUNNER"):  # see the Makefile
    from support import remote

    remote.install(runner)

_ALWAYS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_ALWAYS)
settings.register_profile("deep", max_examples=500, derandomize=False, **_ALWAYS)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A shell ignores Ctrl-C for a job that it starts in the background, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tiny models gain nothing from threads, and those of parallel workers would wait on each other.
torch.set_num_threads(1)
