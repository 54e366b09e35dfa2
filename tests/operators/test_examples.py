from datetime import timedelta

import pytest

from tests.support.databases import ENGINES, utc_now

pytestmark = pytest.mark.usefixtures("connected")


@pytest.mark.parametrize("engine", ENGINES)
def test_step_by_step(airflow, shop, warehouse):
    dag = airflow.example("orders_step_by_step")
    shop.insert("orders", (9, "ancient", utc_now() - timedelta(days=400)))
    first = airflow.run(dag)
    assert (first.xcom("extract")["rows"], first.xcom("load")["inserted"]) == (4, 4)
    assert first.xcom("expire")["deleted"] == 1
    assert first.xcom("compact")["bytes_after"] > 0

    shop.sql(f"update orders set status = 'paid', updated_at = '{utc_now()}' where id = 1")
    second = airflow.run(dag)
    assert [second.xcom("dedupe")[name] for name in ("read", "unchanged", "rows")] == [2, 1, 1]
    assert [second.xcom("load")[name] for name in ("read", "updated", "unchanged")] == [1, 1, 0]
    assert warehouse.rows("orders", "id, status") == [(1, "paid"), (2, "new"), (3, "new")]
    _, checkpoint = airflow.checkpoint()
    assert checkpoint["watermark"] == second.xcom("extract")["watermark"]
    assert checkpoint["load_id"] == second.xcom("load")["load_id"]

    third = airflow.run(dag)
    assert third.xcom("load")["load_id"] is None
    assert "min_interval" in third.xcom("compact")["skipped"]
    assert airflow.checkpoint()[1] == checkpoint


def test_one_task(airflow, warehouse):
    assert airflow.run(airflow.example("orders_one_task")).xcom("orders")["inserted"] == 3
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]


def test_weekly_maintenance(airflow, warehouse):
    for table in ("orders", "refunds"):
        warehouse.sql(f"create table {table} (id bigint, updated_at timestamp)")
        warehouse.insert(table, (1, utc_now() - timedelta(days=366)), (2, utc_now()))
    airflow.run(airflow.example("weekly_maintenance"))
    assert warehouse.rows("orders", "id") == warehouse.rows("refunds", "id") == [(2,)]


def test_own_tasks_get_each_row_once(airflow, shop):
    dag = airflow.example("orders_to_own_tasks")
    assert airflow.run(dag).xcom("announce") == [1, 2, 3]
    assert airflow.run(dag).xcom("announce") == []
    shop.sql("insert into orders select 4, 'tie', max(updated_at) from orders")
    assert airflow.run(dag).xcom("announce") == [4]
    assert airflow.run(dag).xcom("announce") == []
