PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NATIVE := $(shell find kernels/cpu/native -name '*.h' -o -name '*.cpp')

.PHONY: demo install test test-deep lint bench

demo: $(INSTALLED)
	$(BIN)/specloom generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Many more examples for each property, and fresh ones on every run.
test-deep: $(INSTALLED)
	HYPOTHESIS_PROFILE=deep $(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/versus_transformers.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

# The kernels are optional, so a failed build would otherwise leave the old libraries in use.
$(INSTALLED): pyproject.toml constraints.txt setup.py $(NATIVE) | $(BIN)/pip
	rm -f kernels/cpu/_native_*.so
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
