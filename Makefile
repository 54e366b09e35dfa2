PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	@$(BIN)/incload demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q airflow_incload
	@touch $@
