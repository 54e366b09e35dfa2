import json
import os
import pty
import socket
import subprocess
import sys

import duckdb
import pytest

from tests.support import airflow as airflow_support
from tests.support.databases import ENGINES, at


@pytest.mark.parametrize("engine", ENGINES)
def test_run_status_check_reset(incload, pipeline, shop, warehouse):
    file = pipeline()
    assert "not loaded yet" in incload("status", file)
    assert "orders: all rows: read 3, inserted 3, updated 0, unchanged 0 in" in incload("run", file)
    assert incload("status", file, "--json")["tables"][0]["watermark"]["value"] == "2024-03-01T12:00:00"
    assert "orders: fresh, upsert" in incload("status", file)

    warehouse.sql("delete from orders where id = 1")
    assert "1 missing (id=1)" in incload("check", file, status=1)
    assert "repaired 1 missing" in incload("check", file, "--repair")
    assert incload("--json", "check", file)["ok"]

    incload("reset", file, "orders", "--to", "2024-03-01 11:00")
    assert incload("run", file, "--json")["tables"][0]["read"] == 2


def test_a_dry_run_shows_the_range_and_the_schema_changes(incload, pipeline, shop, warehouse):
    file = pipeline()
    assert "new table (id bigint" in incload("run", file, "--dry-run")
    assert warehouse.tables() == set()
    incload("run", file)
    shop.sql("alter table orders add column note text")
    assert incload("run", file, "--dry-run").splitlines()[:6] == [
        "orders: would read all rows",
        "  the source has a new column note",
        "  new column note (TEXT)",
        "  plan: upsert by id, keeping the later read",
        "  plan: load the batch, in one transaction",
        "  load_method: upsert  # from the default",
    ]
    assert len(warehouse.rows("orders")[0]) == 3


def test_backfill_and_replay(incload, pipeline, shop, warehouse):
    warehouse.sql("create table orders (id bigint primary key, status text not null, updated_at timestamp)")
    shop.sql("update orders set status = null where id = 2")
    file = pipeline("- {name: orders, replication_key: updated_at, max_rejects: 1}")
    assert "inserted 1, updated 0, unchanged 0, rejected 1" in incload("run", file, "--backfill", at(0), at(61))
    warehouse.sql("update _incload_rejects set record = json_set(record, '$.status', 'mended')")
    assert "inserted 1" in incload("replay", file)


def test_one_failed_table_does_not_stop_the_others(incload, pipeline, warehouse):
    file = pipeline("- name: nope\n- name: orders")
    report = incload("run", file, "--json", status=1)
    assert [(table["ok"], "error" in table) for table in report["tables"]] == [(False, True), (True, False)]
    assert "has no table ordrs. Its tables: nope, orders" in incload("run", file, "--table", "ordrs", status=2)


def test_every_mode_and_kind_of_source_is_reached(incload, pipeline, warehouse, tmp_path):
    (tmp_path / "a.csv").write_text("id;status\n007;new\n")
    tables = """
        - {name: orders, target_table: a, load_method: APPEND, replication_key: id}
        - {name: orders, target_table: b, load_method: Append-New, primary_key: status, ignore_case: yes}
        - {name: orders, target_table: c, load_method: append_higher, higher_fields: id}
        - {name: orders, target_table: d, load_method: replace, columns: [id]}
        - {name: orders, target_table: e, load_method: history, deletes: soft}
        - {name: orders, target_table: f, partition: {mode: overwrite, name: "day {{ ds }}"}, retention: {keep_partitions: 3}}
        - {name: g, query: "select id from orders", compact: true}
        metadata: {g: {primary_key: id}}
    """
    for _ in range(2):
        incload("run", pipeline(tables))
    assert [len(warehouse.rows(table)) for table in "abcdefg"] == [3, 1, 3, 3, 3, 3, 3]
    assert warehouse.one("select _incload_partition from f").startswith("day 20")
    incload("run", pipeline("- {name: h, primaryKeys: [id]}", source=f"{{path: '{tmp_path}/*.csv'}}"))
    assert warehouse.rows("h") == [("007", "new")]
    assert incload("run", pipeline(target=f"{{delta: '{tmp_path}/lake'}}"), "--json")["tables"][0]["inserted"] == 3


def test_keys_may_include_the_cursor(incload, pipeline):
    file = pipeline("- {name: orders, replication_key: updated_at, primaryKeys: [id, updated_at]}")
    assert "each version of a row is a row of its own" in incload("run", file)


def test_airflow_is_not_imported_without_a_conn_id(pipeline):
    script = f"import sys; from airflow_incload.cli.main import main; main(['run', '{pipeline()}']); print('airflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("False\n")


def test_a_conn_id_is_found_in_airflows_database(airflow, pipeline, shop):
    airflow_support.cli(
        "connections",
        "add",
        shop.name,
        "--conn-type",
        "sqlite",
        "--conn-host",
        str(shop.path),
        "--conn-password",
        "unused",
    )
    command = [sys.executable, "-m", "airflow_incload", "run", pipeline(source=f"{{conn_id: {shop.name}}}"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(done.stdout)["tables"][0].get("inserted") == 3, done.stdout + done.stderr
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "AIRFLOW__CORE__FERNET_KEY": ""})
    assert "cannot be decrypted. Set [core] fernet_key" in done.stdout


def test_a_terminal_gets_a_progress_bar(pipeline):
    rows = "with recursive n(id) as (select 1 union all select id + 1 from n where id < 200000) select * from n"
    file = pipeline(f"- {{name: t, query: '{rows}', primaryKeys: id}}")
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "airflow_incload", "run", file], stderr=terminal, stdout=subprocess.DEVNULL
    ):
        shown = os.read(screen, 4096).decode()
    assert "] 1/1 " in shown
    os.close(screen)
    os.close(terminal)


def test_the_demo():
    done = subprocess.run([sys.executable, "-m", "airflow_incload", "demo"], capture_output=True, text=True)
    rows = [line[15:].split()[:4] for line in done.stdout.splitlines()[3:6]]
    assert rows == [["1,000", "1,000", "0", "0"], ["50", "20", "30", "0"], ["0", "0", "0", "0"]]
    assert done.stderr == ""


def outputs_elsewhere(commands):
    """What each command prints, when one other process runs them all."""
    calls = [f"main({list(map(str, command))}); print(end='\\0')" for command in commands]
    code = "\n".join(["from airflow_incload.cli.main import main", *calls])
    done = subprocess.run(
        [sys.executable, "-u", "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    )
    return done.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "target",
    [
        "{url: 'sqlite:///FOLDER/new'}",
        "{url: 'duckdb:///FOLDER/new'}",
        "{url: 'chdb:///FOLDER/new', schema: raw}",
        "{delta: 'FOLDER/new'}",
        "{iceberg: {uri: 'sqlite:///FOLDER/new', warehouse: 'file://FOLDER'}, schema: raw}",
    ],
)
def test_only_a_load_creates_the_target(incload, pipeline, tmp_path, target):
    (folder := tmp_path / "empty").mkdir()
    file = pipeline(target=target.replace("FOLDER", str(folder)))
    [table] = incload("status", file, "--json")["tables"]
    assert (table["status"], list(folder.iterdir())) == ("waiting", [])

    answers = [
        (["run", file, "--dry-run"], "orders: would read all rows"),
        (["check", file], "The target has no table"),
        (["check", file, "--repair"], "The target has no table"),
        (["reset", file, "orders"], "there is nothing to reset"),
        (["replay", file], "orders: no rejected rows"),
        (["drop", file], "The source has nothing"),
    ]

    outputs = outputs_elsewhere([command for command, _ in answers])  # this process may have chdb's one folder open

    for (_, answer), output in zip(answers, outputs, strict=True):
        assert answer in output
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("command", [["status"], ["run", "--dry-run"]], ids=" ".join)
def test_a_mistyped_folder_is_named(incload, pipeline, tmp_path, command):
    file = pipeline(target=f"{{url: 'sqlite:///{tmp_path}/typo/new'}}")
    assert f"There is no folder for the file {tmp_path}/typo/new" in incload(*command, file, status=1)


@pytest.mark.parametrize("engine", ["duckdb"])
def test_status_does_not_wait_for_a_reader(incload, pipeline, warehouse):
    incload("run", file := pipeline())
    with duckdb.connect(warehouse.path, read_only=True):
        command = [sys.executable, "-m", "airflow_incload", "status", file]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("orders: fresh")


def test_status_tells_of_a_lost_table(incload, pipeline, warehouse):
    incload("run", file := pipeline())
    warehouse.sql("drop table orders")
    [table] = incload("status", file, "--json")["tables"]
    assert (table["status"], table["reason"]) == ("missing", "The table is gone. The next run reads its rows again.")


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_run_with_nothing_new_imports_neither_pyarrow_nor_the_write_path(incload, pipeline):
    incload("run", file := pipeline())
    command = [sys.executable, "-X", "importtime", "-m", "airflow_incload", "run", file]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.rpartition(" ")[2].partition(".")[0] for line in imported.splitlines()}
    assert packages & {"psycopg", "pyarrow", "numpy", "pandas"} == {"psycopg"}
    assert "airflow_incload.write.context" in imported
    assert "airflow_incload.write.plan" not in imported


def test_a_run_prints_a_line_for_each_child_table(incload, pipeline, tmp_path):
    (records := tmp_path / "orders.json").write_text('[{"id": 1, "items": [{"sku": "a"}, {"sku": "b"}]}]')
    file = pipeline("- {name: orders, keys: id, child_tables: [items]}", source=json.dumps({"path": str(records)}))
    parent, child = (line for line in incload("run", file).splitlines() if line.startswith("orders"))
    assert "inserted 1," in parent
    assert child.startswith("orders__items") and "inserted 2," in child


@pytest.mark.parametrize("tables", ["- name: orders", '- "*"'])
def test_a_source_that_cannot_be_opened_is_no_bad_input(incload, pipeline, tmp_path, tables):
    incload("run", pipeline(tables, source=f"{{url: 'sqlite:///{tmp_path}/missing.db'}}"), status=1)


def test_a_target_that_is_down_is_no_bad_input(incload, pipeline):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        target = f"{{url: 'postgresql://me@127.0.0.1:{unheard.getsockname()[1]}/dw'}}"
        incload("run", pipeline('- "*"', target=target), status=1)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["run", "dry run"])
def test_a_backfill_leaves_out_a_table_without_a_cursor(incload, pipeline, warehouse, flags):
    said = incload("run", pipeline("- orders"), "--backfill", "2024-01-01", "2024-02-01", *flags)
    assert "orders: left out of the backfill, as it has no cursor" in said
    assert "orders" not in warehouse.tables()
