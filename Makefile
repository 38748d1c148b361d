PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/demo-installed
	$(BIN)/python examples/denoise.py

test: .venv/dev-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/demo-installed
	$(BIN)/python -m benchmarks.race

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt -e .
	touch $@

.venv/dev-installed: requirements-dev.txt .venv/demo-installed
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
