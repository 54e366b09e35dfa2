"""``python -m airflow_incload.ui.demo``: a throwaway Airflow with some streams to look at."""
