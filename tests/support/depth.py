"""How much the tests do. `make test-deep` asks for the deep profile."""

import os

DEEP = os.environ.get("HYPOTHESIS_PROFILE") == "deep"
