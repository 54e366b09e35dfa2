"""Everything that jobs need of Airflow. Airflow is imported only when something is asked of it."""
