PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PEER_VERSION := 0.1.74
PEER := .peer/slm388_torchdiff-$(PEER_VERSION).dist-info
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda,float8]')

.PHONY: demo test test-quick setup lint docs dist bench-peer gpu-check

demo: $(VENV)/.core  ## train on Tiny Shakespeare and print samples
	$(BIN)/python -m mdlm.train run_dir=runs/demo hub.repo_id=null

# The tests start many interpreters, each of which would compile the source again where bytecode is not written.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q mdlm
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-quick: $(VENV)/.dev  ## the core of the tests, in about a minute
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

setup: $(VENV)/.dev

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.core  ## write docs/keys.md from conf/
	$(BIN)/python scripts/keys.py

dist: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/twine check --strict dist/*

bench-peer: $(VENV)/.dev $(PEER)  ## time a step beside TorchDiff's
	$(BIN)/python benchmarks/peer/compare.py --peer .peer

# With no network the first line fails, and the check runs in the Python that is there.
gpu-check:  ## check and time the CUDA-only code on a GPU
	-PIP_RETRIES=0 PIP_TIMEOUT=5 $(MAKE) $(VENV)/.core $(PEER)
	$$(test -e $(VENV)/.core && echo $(BIN)/python || echo $(PYTHON)) -m benchmarks.gpu_check

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 10) <= sys.version_info < (3, 14) else "mdlm needs Python 3.10 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.$(GPU_EXTRA)'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.core $@

$(PEER): | $(VENV)/.core
	$(INSTALL) --no-deps --upgrade --target .peer slm388-torchdiff==$(PEER_VERSION)
