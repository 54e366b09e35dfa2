PYTHON ?= python3
BIN := .venv/bin
INSTALL := pip install --quiet --only-binary :all:
QUICK := tests/unit tests/conformance tests/test_model.py tests/engines/test_interference.py tests/formats

.PHONY: demo quick test lint ui bench soak celery-proof

demo: .venv/installed
	@$(BIN)/incload demo

quick: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -q -k 'sqlite or unit or postgres-0' $(QUICK)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: .venv/installed
	@$(BIN)/python -m airflow_incload.ui.demo

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.speed --peers .venv-peers/bin/python --chart docs/performance.svg

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak

celery-proof: .venv-celery/installed
	.venv-celery/bin/python -m benchmarks.celery_proof

.venv-peers/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/$(INSTALL) --requirement $<
	@touch $@

.venv-celery/installed: benchmarks/celery-requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-celery
	.venv-celery/bin/$(INSTALL) --requirement $< --editable '.[postgres]'
	@touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q airflow_incload
	@touch $@
