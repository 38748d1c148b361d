PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
NEWEST_PYTHON ?= 3.14
OLDEST_PYTHON := 3.11

PYTEST = OMP_WAIT_POLICY=PASSIVE $(1)/bin/python -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
UNPINNED := sed -E '/^-r/d; s/==[^;]*//' requirements.txt requirements-dev.txt

.PHONY: demo test lint bench gpu-check docs test-torch-scatter test-newest test-oldest

demo: .venv/demo-installed
	$(BIN)/python examples/denoise.py

test: .venv/dev-installed
	$(call PYTEST,.venv)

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

# CI leaves out the next three. Each makes an environment of its own, which takes minutes.
test-newest: .venv-python$(NEWEST_PYTHON)/installed
	$(call PYTEST,$(<D))

test-oldest: .venv-oldest/installed
	$(call PYTEST,$(<D))

test-torch-scatter: .venv-torch-scatter/installed
	$(call PYTEST,$(<D)) --backend torch_scatter $(addprefix tests/kernels/test_,contract.py dtypes.py backends.py)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_OPTIONS) -r requirements.txt -e .
	touch $@

.venv/dev-installed: requirements-dev.txt .venv/demo-installed
	$(BIN)/python -m pip install $(PIP_OPTIONS) -r requirements-dev.txt
	touch $@

# The latest release of every package.
.venv-python%/installed: pyproject.toml requirements.txt requirements-dev.txt
	$(CONDA) $(CURDIR)/$(@D) python=$* pip
	$(UNPINNED) > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) -r $(@D)/requirements.txt -e .
	touch $@

# Every lower bound in pyproject.toml, as an exact version.
.venv-oldest/installed: pyproject.toml requirements.txt requirements-dev.txt
	$(CONDA) $(CURDIR)/$(@D) python=$(OLDEST_PYTHON) pip
	$(UNPINNED) > $(@D)/requirements.txt
	grep -oE '[a-z][a-z-]*>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) -c $(@D)/constraints.txt -r $(@D)/requirements.txt -e .
	touch $@

# conda-forge has a build of torch-scatter, with the torch that it was made for. pip compiles one, in about 15 minutes.
.venv-torch-scatter/installed: requirements.txt requirements-dev.txt
ifneq ($(shell command -v micromamba),)
	$(CONDA) $(CURDIR)/$(@D) python=$(OLDEST_PYTHON) pip 'pytorch_scatter=2.1.2=cpu*' 'pytorch>=2.8'
else
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) -c requirements.txt torch setuptools wheel ninja
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) --no-build-isolation torch-scatter==2.1.2
endif
	grep -hE '^(numpy|scipy|networkx|numba|pytest|hypothesis)' $^ > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) -r $(@D)/requirements.txt
	touch $@
