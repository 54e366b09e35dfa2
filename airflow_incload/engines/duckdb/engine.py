"""The DuckDB engine."""

from __future__ import annotations

from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.database import Database
from airflow_incload.engines.duckdb.bulk import DuckDBBulk
from airflow_incload.engines.duckdb.catalog import DuckDBCatalog
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.duckdb.dialect import DuckDBDialect
from airflow_incload.engines.duckdb.survey import DuckDBSurvey


class DuckDB(Database):
    can = Capabilities(eager_keys=True)
    parts = (DuckDBConnection, DuckDBDialect, DuckDBCatalog, DuckDBBulk)
    surveyor = DuckDBSurvey
