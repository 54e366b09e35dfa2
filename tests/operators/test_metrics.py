import os
import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize("engine", ["sqlite"])
def test_rows_duration_and_lag_reach_statsd(airflow, shop, warehouse):
    airflow.connect("shop", shop)
    airflow.connect("warehouse", warehouse)
    airflow.example("orders_one_task")
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(1)
        settings = {"ON": "True", "HOST": "127.0.0.1", "PORT": str(statsd.getsockname()[1])}
        env = os.environ | {f"AIRFLOW__METRICS__STATSD_{name}": value for name, value in settings.items()}
        env["AIRFLOW__METRICS__METRICS_ALLOW_LIST"] = "incload"
        subprocess.run(
            [sys.executable, "-m", "airflow", "dags", "test", "orders_one_task"],
            env=env,
            check=True,
            capture_output=True,
        )
        sent = {}
        while "watermark_lag" not in sent:
            name, _, value = statsd.recv(1000).decode().partition(":")
            sent[name.rpartition(".")[2]] = value
    assert (sent["rows_inserted"], sent["duration"][-3:], sent["watermark_lag"][-2:]) == ("3|c", "|ms", "|g")
