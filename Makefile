# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test lint check-install

demo: .venv-demo/ready
	.venv-demo/bin/python examples/diffusion_sorption.py --out out

test: .venv/ready
	.venv/bin/python -m pytest -n auto --dist worksteal -q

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
