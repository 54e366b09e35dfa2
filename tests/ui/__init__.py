"""A package, so that its Airflow stops with its last test."""
