PYTHON ?= python3
BIN := .venv/bin
INSTALL := pip install --quiet --only-binary :all:
FROM_CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --platform linux-64 --no-deps
# One worker more than two cores, since tests also wait for servers, locks and schedulers.
WORKERS := 3
PYTEST := pytest -n $(WORKERS) --dist loadgroup
QUICK := -k 'sqlite or core or plain_code or bounds.py or postgres-0' \
	tests/core tests/test_plain_code.py tests/test_bounds.py tests/conformance tests/test_model.py tests/write/test_interference.py tests/formats
# What `quick` leaves out: Airflow itself, the FAB auth manager, DuckDB, PyMySQL, psycopg, pandas, lakes and warehouses.
LIBRARIES := tests/operators/test_examples.py::test_one_task tests/ui/test_fab.py tests/engines/test_duckdb.py \
	tests/engines/mysql/test_tls.py tests/engines/test_reads_together.py tests/engines/test_wide_rows.py tests/jobs/test_transform.py \
	tests/targets/lake/test_tables.py tests/targets/iceberg/test_tables.py tests/targets/warehouse/test_requests.py

.PHONY: demo quick oldest fab test compat lint docs site ui bench fuzz soak migration-proof large-proof celery-proof lake-proof dbt-proof warehouse-proof

demo: .venv/installed
	@$(BIN)/incload demo

quick: .venv/installed
	$(BIN)/$(PYTEST) -q $(QUICK)

oldest: .venv-oldest/installed
	.venv-oldest/bin/$(PYTEST) -q $(QUICK)
	.venv-oldest/bin/$(PYTEST) -q $(LIBRARIES)

fab: .venv-fab/installed
	PYTHONPATH=$(CURDIR)/.venv-fab $(BIN)/pytest -q tests/ui/test_fab.py

test: .venv/installed
	$(BIN)/$(PYTEST)

# SERVERS holds URLs or folders of programs, and the word pgbouncer: see docs/engines.md.
compat: .venv/installed
	$(BIN)/python -m tests.support.compat $(SERVERS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py
	$(MAKE) site

site: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

ui: .venv/installed
	@$(BIN)/python -m airflow_incload.ui.demo

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.speed --peers .venv-peers/bin/python --chart docs/performance.svg
	$(BIN)/python -m benchmarks.database --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.clickhouse --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.change_log
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.lake_growth
	$(BIN)/python -m benchmarks.wide
	$(BIN)/python -m benchmarks.nested --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.json_limits
	$(BIN)/python -m benchmarks.files
	for engine in postgres mysql sqlite duckdb; do $(BIN)/python -m benchmarks.ui $$engine || exit; done

fuzz: .venv/installed
	$(BIN)/python -m tests.sources.files.fuzz

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_log
	$(BIN)/python -m benchmarks.soak_lives

large-proof: .venv/installed
	$(BIN)/python -m benchmarks.large_load
migration-proof: .venv/installed
	$(BIN)/python -m benchmarks.airflow_migrations

celery-proof: .venv-celery/installed
	.venv-celery/bin/python -m benchmarks.celery_proof

lake-proof: .venv/installed .venv-lakes/installed
	nice $(BIN)/python -m benchmarks.lake_proof --engines .venv-lakes

# Trino is pure Java. SeaweedFS is built only for x86-64, and runs elsewhere under qemu-user with that sysroot.
.venv-lakes/installed: benchmarks/lake-requirements.txt
	$(FROM_CONDA) --prefix $(CURDIR)/.venv-lakes/trino trino-server=434
	$(FROM_CONDA) --prefix $(CURDIR)/.venv-lakes/seaweedfs seaweedfs=4.18 sysroot_linux-64=2.28
	$(PYTHON) -m venv --clear .venv-lakes/spark
	.venv-lakes/spark/bin/pip install --quiet --no-compile --no-deps --requirement $<
	@touch $@

warehouse-proof: export INCLOAD_TEST_SNOWFLAKE = $(CURDIR)/.venv-warehouses/fakesnow/bin/python
warehouse-proof: export INCLOAD_TEST_BIGQUERY = $(CURDIR)/.venv-warehouses/bqemulator/bin/python
warehouse-proof: .venv-warehouses/installed
	.venv-warehouses/clients/bin/$(PYTEST) --every-variant tests/targets/warehouse/test_*.py tests/targets/warehouse/proof_imitations.py
	.venv-warehouses/clients/bin/$(PYTEST) --every-variant -k 'snowflake or bigquery' tests/log/test_pipeline.py tests/write/migrations/test_tables.py

# Each imitation needs its own versions of DuckDB and sqlglot.
.venv-warehouses/installed: tests/support/imitations/constraints.txt pyproject.toml constraints.txt
	for name in clients fakesnow bqemulator; do $(PYTHON) -m venv --clear .venv-warehouses/$$name; done
	.venv-warehouses/clients/bin/$(INSTALL) --constraint $< --constraint constraints.txt --editable '.[test,snowflake,bigquery]'
	.venv-warehouses/fakesnow/bin/$(INSTALL) --constraint $< 'fakesnow[server]'
	.venv-warehouses/bqemulator/bin/$(INSTALL) --constraint $< bqemulator duckdb==1.5.5 numpy
	@touch $@

dbt-proof: .venv/installed .venv-dbt/installed
	PATH="$$PATH:$(CURDIR)/.venv-dbt/bin" $(BIN)/pytest tests/docs/proof_dbt.py

.venv-dbt/installed:
	$(PYTHON) -m venv --clear .venv-dbt
	.venv-dbt/bin/$(INSTALL) dbt-core==1.12.0 dbt-postgres==1.11.0
	@touch $@

.venv-peers/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/$(INSTALL) --requirement $<
	@touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/$(INSTALL) --constraint constraints-oldest.txt --editable '.[test]' apache-airflow-providers-fab
	@touch $@

# These go in front of .venv's packages, since FAB needs an older python-dateutil.
.venv-fab/installed: tests/ui/fab-requirements.txt .venv/installed
	rm -rf .venv-fab
	$(BIN)/$(INSTALL) --no-deps --target .venv-fab --requirement $<
	@touch $@

.venv-celery/installed: benchmarks/celery-requirements.txt pyproject.toml
	$(PYTHON) -m venv --clear .venv-celery
	.venv-celery/bin/$(INSTALL) --requirement $< --editable '.[postgres]'
	@touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q airflow_incload
	@touch $@
