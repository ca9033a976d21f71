PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# `make TORCH=gpu` takes PyPI's build of torch. See docs/install.md.
TORCH ?= cpu
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu

.PHONY: leaderboard test lint gate bench

leaderboard: .venv/.installed
	$(BIN)/robench run --suite mujoco-linf

# Tests start many interpreters. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
test: .venv/.installed-tests
	$(BIN)/python -m compileall -q robench
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gate: .venv/.installed
	$(BIN)/robench check --baseline .ci/baseline --agent Reacher-v5/convex --agent InvertedPendulum-v5/convex

bench: .venv/.installed-tests
	$(BIN)/pytest tests/benchmarks/test_*.py --benchmark-columns=median,min,max,rounds

# On Linux, PyPI's torch brings 3 GB of CUDA packages. So try in turn: a torch that is installed or in a local folder
# of wheels, the CPU build from pip's own index or mirror, and the CPU build from TORCH_INDEX.
.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
ifeq ($(TORCH)-$(shell uname -s),cpu-Linux)
	@$(PIP) --no-deps --no-index torch 2> /dev/null \
	  || $(PIP) --no-deps --retries 1 --timeout 15 '$(CPU_TORCH)' 2> /dev/null \
	  || $(PIP) --no-deps --retries 1 --timeout 15 --index-url '$(TORCH_INDEX)' '$(CPU_TORCH)' \
	  || echo "No CPU build of torch was found, so the default build follows (3 GB). See docs/install.md." >&2
endif
	touch $@

.venv/.installed: .venv/.torch pyproject.toml
	$(PIP) --editable .
	touch $@

.venv/.installed-tests: .venv/.installed tests/lirpa.py
	$(PIP) --editable '.[test]'
	$(BIN)/python tests/lirpa.py
	touch $@
