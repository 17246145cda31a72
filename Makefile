PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
FRONT_END := extension/package-lock.json $(shell find extension/src)
LOWEST ?= .venv-lowest
ENGINE_TESTS ?= --ignore=tests/browser --ignore=tests/test_notebooks.py
BENCHMARKS ?= overhead scaling stepping sidebar hints graph onnx_speed onnx_memory converted watch saving \
	profiling extraction planted_faults planted_miscompiles bisection training_faults

.PHONY: install lab test test-subshells test-lowest lint lint-types lint-front-end bench

install: $(READY)

lab: $(READY)  ## open the tour in JupyterLab
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/01_tour.ipynb \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

# Each worker has one core. The tests start many kernels and scripts, which share the bytecode.
test: $(READY)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS)

# The engine's tests, with each `>=` of pyproject.toml read as `==`.
test-lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(LOWEST)/bin/pytest $(ENGINE_TESTS) $(PYTEST_FLAGS)

# JupyterLab 4.4 to 4.6 send comm messages to a subshell. Only JupyterLab itself is installed again.
test-subshells: LAB := $(CURDIR)/.venv-lab46
test-subshells: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(LAB) "httpx<1"  # which 4.7 no longer brings
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(LAB) "jupyterlab==4.6.*"
	PYTHONPATH=$(LAB) JUPYTERLAB_DIR=$(LAB)/share/jupyter/lab $(BIN)/pytest tests/browser $(PYTEST_FLAGS)

lint: lint-types lint-front-end
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

lint-types: $(READY)
	$(BIN)/mypy

lint-front-end: $(READY)
	npm --prefix extension run --silent check

# Installing builds the front end, so it is done again when that changes.
$(READY): pyproject.toml constraints.txt $(FRONT_END)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(LOWEST)/.installed: pyproject.toml $(FRONT_END) | $(LOWEST)
	grep -oE '[a-z][a-z0-9-]*>=[0-9.]+' $< | sed 's/>=/==/' > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt --editable ".[dev]"
	touch $@

$(LOWEST):
	$(PYTHON) -m venv $@

# TorchLens, a peer, patches torch, so the benchmarks have an environment of their own.
bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --constraint constraints.txt -r benchmarks/requirements.txt
	set -e; for name in $(BENCHMARKS); do .venv-bench/bin/python -m benchmarks.$$name; echo; done
