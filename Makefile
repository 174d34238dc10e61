# Each target makes the virtual environment that it needs.
PYTHON ?= python3

NEWEST ?= 3.15

.PHONY: demo test test-newest lint check-install

demo: .venv-demo/ready
	.venv-demo/bin/python examples/diffusion_sorption.py --out out

test: .venv/ready
	.venv/bin/python -m pytest -n auto --dist worksteal -q

# Tracing leans on the interpreter, so its tests also run on the newest Python.
test-newest: .venv-$(NEWEST)/ready
	.venv-$(NEWEST)/bin/python -m pytest -n auto --dist worksteal -q tests/tracing/adapting \
		tests/compiler/test_jit_means_python.py tests/problems/test_plain_python.py \
		-k "not (Adjoint or Sensitivity or differences)"

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

check-install: .venv/ready
	.venv/bin/python .ci/check_install.py

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[test,lint]"
	touch $@

.venv-$(NEWEST)/ready: pyproject.toml
	if command -v python$(NEWEST); then python$(NEWEST) -m venv $(@D); \
	else micromamba create --quiet --yes --prefix ./$(@D) --channel conda-forge python=$(NEWEST) pip; fi
	$(@D)/bin/python -m pip install --quiet --editable . pytest pytest-xdist pandas
	touch $@
