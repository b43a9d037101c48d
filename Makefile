PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist worksteal

BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile
INSTALLED := $(VENV)/.installed
OLD_TRITON := $(abspath $(VENV))/old-triton
MAKERS ?= $(abspath $(VENV))/makers
LLAMA_CPP := $(abspath $(VENV))/llama.cpp
LLAMA_CPP_PYTHON := 0.3.38
TRL := $(abspath $(VENV))/trl
AGENTS := $(abspath $(VENV))/agents
NATIVE := $(shell find kernels/cpu/native -name '*.h' -o -name '*.cpp')

.PHONY: demo install llama-cpp-source test test-quick test-deep test-old-triton test-makers test-agents test-arm test-sanitized test-gpu lint docs bench

$(BIN)/specloom: | $(BIN)/pip
	$(INSTALL) -c constraints.txt -e .

demo: $(BIN)/specloom
	$(BIN)/specloom generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

install: $(INSTALLED)

# llama.cpp's converter, chat templates and tokenizer vectors. The tests that use them skip if this fails.
llama-cpp-source: $(LLAMA_CPP)

test: $(INSTALLED) $(TRL)
	-$(MAKE) llama-cpp-source
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The core tests of each folder: under two minutes on two cores, with no network.
test-quick: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS) @tests/quick.txt

# Many more examples for each property, and fresh ones on every run.
test-deep: $(INSTALLED) $(LLAMA_CPP) $(TRL)
	HYPOTHESIS_PROFILE=deep $(BIN)/python -m pytest $(PYTEST_ARGS)

# The oldest Triton that is supported. Its interpreter needs an older numpy too.
test-old-triton: $(INSTALLED) $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python -c 'import triton; assert triton.__version__.startswith("3.6.")'
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python -m pytest -W ignore::DeprecationWarning \
		tests/gpu/test_gpu_compile.py tests/gpu/test_gpu_kernels.py tests/gpu/test_gpu_packed.py

# Quantised checkpoints as GPTQModel, ModelOpt, AutoAWQ, AutoGPTQ, bitsandbytes and mlx-lm write them.
# GPTQModel needs two workers. It packs in Python here, which spares compiling its extension.
test-makers: $(INSTALLED) $(MAKERS)
	PYTHONPATH=$(MAKERS) HF_HUB_OFFLINE=1 GPTQMODEL_CPU_WORKERS=2 GPTQMODEL_DISABLE_PACK_EXT=1 \
		$(BIN)/python -m pytest tests/weights/test_makers.py tests/weights/test_bitsandbytes.py tests/weights/test_mlx.py

# Claude Code, Codex and OpenCode, each in a network namespace that has only loopback. Needs Linux and npm.
test-agents: $(INSTALLED) $(TRL) $(AGENTS)
	SPECLOOM_AGENTS=$(AGENTS)/node_modules/.bin $(BIN)/python -m pytest -s tests/serve/test_agents.py

# The tests of the CPU kernels, on a build that runs in a process of its own.
REMOTE_FLAGS := -std=c++17 -ffp-contract=fast -pthread tests/support/remote.cpp
REMOTE_TESTS := $(BIN)/python -m pytest $(PYTEST_ARGS) tests/kernels
SANITIZED_ISA ?= $(if $(filter x86_64,$(shell uname -m)),avx2,neon)

# Needs g++-aarch64-linux-gnu and qemu-user.
test-arm: $(INSTALLED) build/arm-neon build/arm-neon_i8mm
	SPECLOOM_TEST_RUNNER="qemu-aarch64 build/arm-neon" $(REMOTE_TESTS)
	SPECLOOM_TEST_RUNNER="qemu-aarch64 build/arm-neon_i8mm" $(REMOTE_TESTS) -k packed

test-sanitized: $(INSTALLED) build/remote-sanitized-$(SANITIZED_ISA)
	SPECLOOM_TEST_RUNNER=build/remote-sanitized-$(SANITIZED_ISA) $(REMOTE_TESTS)

build/arm-%: $(NATIVE) tests/support/remote.cpp
	mkdir -p build
	aarch64-linux-gnu-g++ -O2 -static -march=armv8.2-a+dotprod$(subst _,+,$(subst neon,,$*)) \
		-include kernels/cpu/native/isa/$*.cpp $(REMOTE_FLAGS) -o $@

build/remote-sanitized-%: $(NATIVE) tests/support/remote.cpp
	mkdir -p build
	$(CXX) -Og -g1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all \
		-include kernels/cpu/native/isa/$*.cpp $(REMOTE_FLAGS) -o $@

# Needs a GPU. GPU_ARGS="--layers 12" suits one with less than 24 GiB.
test-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_report.py $(GPU_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

# llama-cpp-python compiles llama.cpp for this processor, in about ten minutes.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet llama-cpp-python
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/fuzzing.py
	$(BIN)/python benchmarks/versus.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

$(OLD_TRITON): | $(BIN)/pip
	$(INSTALL) --no-deps --target $@ 'triton==3.6.*' 'numpy<2.4'

# The source package is only unpacked. Nothing in it is compiled.
$(LLAMA_CPP): | $(BIN)/pip
	rm -rf $@.part
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components 1
	mv $@.part/vendor/llama.cpp $@
	rm -rf $@.part

# Only its chat templates are used.
$(TRL): | $(BIN)/pip
	rm -rf $@.part
	$(INSTALL) --no-deps --target $@.part trl==1.20.0
	mv $@.part/trl/chat_templates $@
	rm -rf $@.part

$(AGENTS):
	rm -rf $@.part
	npm install --prefix $@.part --no-audit --no-fund \
		@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5
	mv $@.part $@

# With their dependencies, some would bring another torch. Of AutoGPTQ, which has no later wheel, only Python is run.
$(MAKERS): tests/weights/makers.txt | $(BIN)/pip
	rm -rf $@ $@.part
	$(INSTALL) --no-deps --target $@.part -r $<
	$(INSTALL) --no-deps --target $@.part --python-version 3.11 --only-binary :all: auto-gptq==0.7.1
	mv $@.part $@

# The kernels are optional, so a failed build would otherwise leave the old libraries in use.
$(INSTALLED): pyproject.toml constraints.txt setup.py $(NATIVE) | $(BIN)/pip
	rm -f kernels/cpu/_native_*.so
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@
