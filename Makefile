# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

REPORT ?= build/gpu.md

.PHONY: demo test quick newest lint docs bench gpu gpu-virtual

demo: $(VENV)/.examples
	@mkdir -p build
	$(BIN)/python examples/one_device.py build/one.safetensors
	@echo; echo "The same script on three ranks, with sharded weights:"
	$(BIN)/onemesh spread -n 3 --shard --devices cpu examples/one_device.py build/three.safetensors
	$(BIN)/python examples/distance.py build/one.safetensors build/three.safetensors
	@echo; echo "A faulty script, rehearsed on two virtual GPUs:"
	$(BIN)/onemesh rehearse -n 2 examples/faulty/stray_tensor.py; test $$? -eq 1
	@echo; echo "Would a Llama of 8 billion weights fit eight H100s?"
	$(BIN)/onemesh fit -n 8 --gpu h100 examples/llama.py --size 8b --recompute

test: $(VENV)/.dev build/triton
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

QUICK := -m pytest -n 2 --dist loadfile -q -m "quick or not slow"

quick: $(VENV)/.dev
	$(BIN)/python $(QUICK)

# Users get the newest torch, so this takes it, with all else as in constraints.txt.
newest:
	$(PYTHON) -m venv build/newest
	grep -v '^\(torch\|triton\)==' constraints.txt > build/newest/constraints.txt
	build/newest/bin/python -m pip install --quiet --upgrade --constraint build/newest/constraints.txt torch --editable '.[dev]'
	build/newest/bin/python -c "import torch; print('torch', torch.__version__)"
	build/newest/bin/python $(QUICK)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/all.py

# With the Python that is there, since a rented machine may have no network.
gpu:
	$(PYTHON) benchmarks/gpu.py $(REPORT)

gpu-virtual: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py --virtual $(REPORT)

build/triton: | $(BIN)/python
	$(INSTALL) --no-deps --no-compile --target $@ triton

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[$*]'
	@# pip would compile on one core. Some packages ship files that do not compile, and are never imported.
	@$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib > /dev/null 2>&1 || true
	@touch $@
