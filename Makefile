PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install bytecode train test test-all pytest lint format benchmark chaos cluster-check examples gpu-check portable-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	@# On all cores, and without the packages' own tests. Some packages hold files for a newer Python, which fail.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

train: install
	$(BIN)/python cli.py train --fold 3 --threads 8

test: install
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint pytest

# Where PYTHONDONTWRITEBYTECODE is set, each new interpreter would compile the package again.
bytecode: install
	$(BIN)/python -m compileall -qq parallel_trainer tests/support

pytest: bytecode
	$(BIN)/pytest --quiet --numprocesses 3 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

test-all:
	ALL_TESTS=1 $(MAKE) --no-print-directory test

chaos: install
	$(BIN)/python -m tools.chaos

# Needs root, and iproute2.
cluster-check: install
	$(BIN)/python -m tools.cluster_check

examples: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --requirement examples/requirements.txt
	$(BIN)/python examples/run.py

# With the torch that the machine already has: .venv holds the CPU build.
gpu-check:
	$(PYTHON) -m tools.gpu_check

# Needs root on Debian 12, the first time.
PLATFORMS ?= build/platforms
portable-check: install
	tools/other_platforms.sh $(PLATFORMS) $(BIN)/python
	$(BIN)/python -m tools.portable_check $(PLATFORMS)
