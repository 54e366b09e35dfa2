"""Pages inside Airflow's UI. Every task imports ``plugin``, so the rest is imported by the first request."""
