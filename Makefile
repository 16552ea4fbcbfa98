# Every target sets up what it needs, in .venv.
#   make demo ARGS="--ranks 2"      make test ARGS="-k topology"
#   make demo PYTHON=python3.12 TORCH="torch==2.11.0"

PYTHON ?= python3
VENV ?= .venv
TORCH ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 'torch>=2.11' || echo 'torch==2.13.0')

BIN := $(VENV)/bin
# Compiling every dependency to bytecode takes minutes, so only what is imported gets cached.
PIP := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Compat mode puts the checkout on the path, so that ranks started by tests can import `tests`.
INSTALL := $(PIP) --config-settings editable_mode=compat --editable
# The tests import only its two communication modules, which need none of its other packages.
TORCHTITAN := torchtitan==0.4.0 torch_remat==0.2.2
# The reference for MXFP8 and NVFP4. The tests use only its casts, which are pure Python.
TORCHAO := torchao==0.18.0
# The drop-in's tests read a few files from each of these wheels, and install none.
WHEELS := vllm==0.36.0 sglang==1.0.1 megatron-core==0.21.0 nemo-automodel==0.7.0
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/host/*)

.PHONY: demo test lint generated schemas

demo: $(VENV)/.installed
	$(BIN)/hybrid-ep demo $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generated schemas: $(VENV)/.installed
	$(BIN)/python -m hybrid_ep.plan.abi_header
	$(BIN)/python -m hybrid_ep.topology.schema

# torch goes first, or the package's own range would pick the build.
$(VENV)/.torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)'
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-test: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) '.[test]'
	$(PIP) --no-deps $(TORCHTITAN) $(TORCHAO)
	$(BIN)/python -m pip download --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 \
		--dest build/frameworks $(WHEELS)
	touch $@ $(VENV)/.installed
