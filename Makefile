# Each target installs what it needs into $(VENV), and again whenever pyproject.toml changes.
# ARGS goes to the command that it runs: make bench ARGS="grid --only lstm"

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# This release of torch is the one that results are compared with. Any from 2.9 on will do: make peers TORCH=torch
TORCH ?= torch==2.13.0

.PHONY: help demo test test-gpu test-arm test-x86 soak bench peers lint

help:
	@echo "make demo      train a character language model (ARGS=FILE for your own text)"
	@echo "make test      run the tests; those that need a peer are skipped until 'make peers'"
	@echo "make test-gpu  interpret the GPU kernel and compile it for an H100 (Linux, Python 3.12; no GPU needed)"
	@echo "make test-arm  run the CPU kernel's tests on an emulated Arm processor (Debian's qemu-user)"
	@echo "make test-x86  run them as built for other x86 processors (see tests/processors/x86.py)"
	@echo "make soak      run the back ends' long randomised tests"
	@echo "make bench     install the peers and race them (ARGS=--help for the suites)"
	@echo "make peers     install torch, ONNX Runtime and Keras"
	@echo "make lint      check style and types"

demo: $(VENV)/.has-plots
	$(BIN)/python examples/language_model.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

# Each part of an interpreted kernel blocks one of XLA's threads while it waits for the others.
test-gpu: $(VENV)/.has-h100
	PJRT_NPROC=16 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 tests/gpu tests/backends/test_launches.py $(ARGS)

test-arm:
	tests/processors/arm.sh $(ARGS)

test-x86: $(VENV)/.has-test
	for kind in sse2 avx narrow avx512; do $(BIN)/python tests/processors/x86.py $$kind $(ARGS) || exit; done

soak: $(VENV)/.has-test
	JAXRNN_SOAK=1 $(BIN)/python -m pytest tests/backends $(ARGS)

# A peer that has no build for this machine is skipped by name, so failing to install it stops nothing.
bench: $(VENV)/.has-bench
	-@$(MAKE) --no-print-directory --silent peers
	$(BIN)/python -m benchmarks $(ARGS)

peers: $(VENV)/.has-peers

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "jaxrnn needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# A stamp is named after the extra of pyproject.toml that it stands for.
PACKAGES = --editable ".[$*]"
$(VENV)/.has-peers: PACKAGES = "$(TORCH)" --editable ".[peers]"

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) $(PACKAGES)
	@touch $@
