PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check docs test-torch-scatter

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

# It installs nothing, so it also works with no network and no .venv.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

# torch-scatter compiles for up to 15 minutes, so CI leaves it out.
test-torch-scatter: .venv/dev-installed
	$(BIN)/python -m pip install setuptools wheel ninja
	$(BIN)/python -m pip install --no-build-isolation torch-scatter==2.1.2
	$(BIN)/python -m pytest -q tests/kernels/test_contract.py tests/kernels/test_dtypes.py tests/kernels/test_backends.py --backend torch_scatter

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_OPTIONS) -r requirements.txt -e .
	touch $@

.venv/dev-installed: requirements-dev.txt .venv/demo-installed
	$(BIN)/python -m pip install $(PIP_OPTIONS) -r requirements-dev.txt
	touch $@
