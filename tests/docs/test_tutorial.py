"""Types the tutorial into one shell, block by block. Only the reader's own values and the port are replaced."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from airflow_incload.ui.demo.local import free_port
from tests.support.databases import at
from tests.support.manual import blocks
from tests.support.servers import wait_until

PACKAGE = os.environ.get("INCLOAD_TEST_PACKAGE")
"""The URL of a wheel or a repository. Without it, the installed package stands in for the tutorial's own."""


@contextmanager
def terminal(folder, port):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTHONPATH"))}
    env |= {"AIRFLOW__API__PORT": str(port), "AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}"}
    env |= {"AIRFLOW__CORE__PARALLELISM": "2", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    family = set()

    def type_(block):
        family.update(psutil.Process(shell.pid).children(recursive=True))
        print(block.replace("8080", str(port)), "echo; echo typed", sep="\n", file=shell.stdin, flush=True)
        said = ""
        while (line := shell.stdout.readline()) != "typed\n":
            assert line, f"{block} failed:\n{said}"
            said += line
        return said

    with subprocess.Popen(["timeout", "900", "bash", "-e"], cwd=folder, env=env, text=True, **pipes) as shell:
        try:
            yield type_
        finally:
            with suppress(psutil.NoSuchProcess):
                family.update(psutil.Process(shell.pid).children(recursive=True))
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_from_an_empty_folder_to_a_scheduled_load(new_db, tmp_path):
    shop = new_db("postgres")
    shop.sql(
        "create table orders (id bigint primary key, status text, updated_at timestamp not null)",
        "create index on orders (updated_at)",
        "create table countries (code text primary key)",
    )
    shop.insert("orders", (1, "new", at(0)), (2, "new", at(60)))
    shop.insert("countries", ("NO",))
    values, install, connect, init, load, load_again, schedule, start, stop = blocks("tutorial.md", "sh")
    port = free_port()
    with terminal(tmp_path, port) as type_:
        type_(re.sub("postgresql://[^']*", shop.url, re.sub("file://[^']*", PACKAGE or "", values)))
        if PACKAGE:
            type_(install)
        type_(connect)
        assert blocks("tutorial.md", "text")[0] in type_(init)
        assert type_(load).count("no difference") == 2
        shop.sql("update orders set status = 'paid', updated_at = updated_at + interval '2 hours' where id = 1")
        assert "updated 1" in type_(load_again)
        shop.insert("orders", (3, "new", at(600)))
        type_(schedule)
        password = json.loads(type_(start).strip().splitlines()[-1])["admin"]

        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as browser:
            token = browser.post("auth/token", json={"username": "admin", "password": password}).json()["access_token"]
            browser.headers["Authorization"] = f"Bearer {token}"
            runs = "api/v2/dags/shop/dagRuns?state=success"
            wait_until(lambda: time.sleep(1) or browser.get(runs).json()["dag_runs"], "a run", 180)
            assert re.findall(r'badge (\w+)">', browser.get("incload/dags/shop?wait=1").text) == ["fresh"] * 3
        type_(stop)
        assert (
            type_(
                """python -c "import sqlite3; print(*sqlite3.connect('warehouse.db').execute('select id, status from orders'))" """
            ).strip()
            == "(1, 'paid') (2, 'new') (3, 'new')"
        )
