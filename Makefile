PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: leaderboard test lint gate bench

leaderboard: .venv/.installed
	$(BIN)/robench run --suite mujoco-linf

test: .venv/.installed-tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: .venv/.installed-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gate: .venv/.installed
	$(BIN)/robench check --baseline .ci/baseline --agent Reacher-v5/convex --agent InvertedPendulum-v5/convex

bench: .venv/.installed-tests
	$(BIN)/pytest tests/benchmarks/test_*.py --benchmark-columns=median,min,max,rounds

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-tests: .venv/.installed tests/lirpa.py
	$(PIP) --editable '.[test]'
	$(BIN)/python tests/lirpa.py
	touch $@
