"""Fresh must be earned: what the list and the tabs say when runs, tasks and tables go wrong."""

import json
import re
import sqlite3
from contextlib import closing, contextmanager

import pytest

from airflow_incload.bridge.announcements import PREFIX, Roster, prefix_of
from airflow_incload.core import stored
from tests.ui.test_pages import ACTIONS, TABS, audit, changed, followed, listed, query, variables, words

pytestmark = pytest.mark.xdist_group("ui")


def last_run(site, dag_id):
    return site.rest("GET", f"dags/{dag_id}/dagRuns?order_by=-id")["dag_runs"][0]["dag_run_id"]


def everywhere(user, dag_id, label):
    """The status and the words of the list, once every tab is seen to agree."""
    status, text = listed(user.text(f"dags/{dag_id}", wait=1))[label]
    pages = [user.text(user.stream(dag_id, label) + tab) for tab in TABS]
    assert {re.search(r'</h1>\s*<span class="badge (\w+)', page)[1] for page in pages} == {status}
    return status, text


@contextmanager
def restored(site, database):
    with closing(sqlite3.connect(site.home / f"{database}.db")) as file, closing(sqlite3.connect(":memory:")) as copy:
        file.backup(copy)
        try:
            yield
        finally:
            copy.backup(file)


def test_a_paused_dag_is_stale_from_its_last_real_run(admin, site):
    assert everywhere(admin, "hourly", "warehouse.by_name")[0] == "fresh"
    query(
        site,
        "update dag_run set run_after = datetime('now', '-75 hours') || '.000000' where dag_id = 'hourly'",
        "airflow",
    )
    [(is_ahead,)] = query(
        site,
        "select next_dagrun_create_after > datetime('now', '-2 hours') from dag where dag_id = 'hourly'",
        "airflow",
    )
    status, text = everywhere(admin, "hourly", "warehouse.by_name")
    assert is_ahead == 1
    assert status == "stale"
    assert "The DAG is paused. A run was due 3 d ago" in text

    # A backfill from the trigger form, which has just succeeded, loads nothing new.
    later = {"run_id": "'later'", "end_date": "datetime('now') || '.000000'"}
    of_the_run = {
        "id": "null",
        "logical_date": "null",
        "run_after": later["end_date"],
        "conf": """'{"backfill_end": "B"}'""",
    }
    for table, changes in {"dag_run": of_the_run, "task_instance": {"id": "lower(hex(randomblob(16)))"}}.items():
        names = [name for (name,) in query(site, f"select name from pragma_table_info('{table}')", "airflow")]
        values = ", ".join((later | changes).get(name, f'"{name}"') for name in names)
        query(site, f"insert into {table} select {values} from {table} where dag_id = 'hourly' limit 1", "airflow")
    assert everywhere(admin, "hourly", "warehouse.by_name")[0] == "stale"


@pytest.mark.parametrize(
    ("statement", "reason"),
    [("delete from products", "has lost rows"), ("drop table products", "is gone"), ("drop table _incload_streams", "no record of it")],
)  # fmt: skip
def test_a_target_that_has_lost_what_was_loaded(admin, site, statement, reason):
    with restored(site, "remote"):
        query(site, statement, "remote")
        status, text = everywhere(admin, "assorted", "remote.products")
    assert status == "missing"
    assert reason in text
    assert everywhere(admin, "assorted", "remote.products")[0] == "fresh"


def test_each_failure_names_its_cause_and_links_to_the_task_that_failed(admin, site):
    page = admin.text("dags/troubles", wait=1)
    found = listed(page)
    assert {status for status, _ in found.values()} == {"failing"}
    assert "The source has no table absent" in found["warehouse.absent"][1]
    assert "The task send failed, so commit did not run. Log of send" in found["shop.prices"][1]
    assert "The task send failed, so never did not run" in found["warehouse.never"][1]
    assert "The task expire failed" in found["warehouse.kept"][1]
    assert "/tasks/send" in page
    assert "/tasks/commit" not in page
    assert "Failed send" in words(admin.text(admin.stream("troubles", "shop.prices")))


def test_a_failure_that_is_marked_as_a_success_still_shows(admin, site):
    path = f"dags/troubles/dagRuns/{last_run(site, 'troubles')}/taskInstances/absent"
    site.rest("PATCH", path, json={"new_state": "success"})
    status, text = everywhere(admin, "troubles", "warehouse.absent")
    assert status == "failing"
    assert "was then marked as a success. The source has no table absent" in text


def test_a_failing_stream_also_says_that_its_target_is_unreachable(admin, site):
    status, text = listed(admin.text("dags/assorted", wait=1))["private.products"]
    assert status == "failing"
    assert "give the target its conn_id" in text
    gone = {"connection_id": "remote", "conn_type": "postgres", "host": "127.0.0.1", "port": 1}
    with changed(site, "connections/remote", gone):
        assert everywhere(admin, "assorted", "remote.products")[0] == "unreachable"
        page = admin.text(admin.stream("assorted", "remote.products"))
    assert "The log is in the target, which cannot be read" in page
    assert "The log is empty" not in page


def test_a_difference_links_to_its_check_and_outlasts_the_log(admin, site):
    path, run_id = admin.stream("shop_catalog", "warehouse.customers"), last_run(site, "shop_catalog")
    assert "Log of reconcile" in listed(admin.text("dags/shop_catalog", wait=1))["warehouse.customers"][1]
    links = site.rest("GET", f"dags/shop_catalog/dagRuns/{run_id}/taskInstances/reconcile/links")
    assert re.search(r"Load log .* Differs reconcile .* 3 extra", words(followed(admin, links).text))
    assert admin.post(f"{path}/delete-log", **ACTIONS["delete-log"]).status_code == 200
    assert everywhere(admin, "shop_catalog", "warehouse.customers")[0] == "differs"


def test_a_pipeline_is_one_line_and_its_tables_in_trouble(admin):
    text = words(page := admin.text(wait=1))
    assert "Fresh 8 tables (replicate) 8 fresh" in text
    assert "Failing 3 tables (all) 1 failing, 2 fresh" in text
    assert [name in listed(page) for name in ("copies.people", "copies.prices", "warehouse.deals")] == [
        True,
        False,
        False,
    ]
    assert "warehouse.deals" in listed(admin.text("dags/crm_database", wait=1))


def test_search_filter_and_sort_combine(admin):
    page = admin.text(q="SHOP_", status="fresh", sort="name", desc=1, wait=1)
    assert list(listed(page)) == ["warehouse.products", "warehouse.prices", "warehouse.orders"]
    assert 'name="status" value="fresh"' in page
    assert "?q=SHOP_&amp;status=failing&amp;sort=name&amp;desc=True" in page
    hidden_id = admin.stream("shop_orders", "warehouse.orders").rpartition("-")[2]
    assert "No stream matches" in admin.text(q=hidden_id)
    for order in ("dag", "mode", "watermark", "lag", "loaded", "checked"):
        assert listed(admin.text(sort=order, wait=1)).keys() == listed(admin.text(wait=1)).keys()


def test_a_text_cursor_is_never_moved_forward(admin):
    path = admin.stream("hourly", "warehouse.by_name")
    for typed, told in [
        ("Article 999", "would skip rows"),
        ("article 1", "would skip rows"),
        ("B", "would skip rows"),
        (" ", "choose the beginning"),
    ]:
        assert told in admin.post(f"{path}/rewind", confirmed=True, to=typed).json()["error"]
    told = admin.post(f"{path}/rewind", confirmed=True, to="Article 5").json()["message"]
    assert told == "The next run reads the rows whose name is Article 5 or later."
    assert admin.post(f"{path}/rewind/undo", confirmed=True).status_code == 200
    assert "Rewind undone by admin From Article 5 to Article 99" in words(admin.text(path))


def test_a_rejected_row_is_dismissed_under_the_users_name(admin, site, orders):
    page = admin.text(f"{orders}/rejects")
    assert re.search(r'<th scope="row" class="prose">id = \d+</th>', page)
    reject_id = re.search(r'"id": "([\w-]+)"', page)[1]
    assert admin.post(f"{orders}/rejects/dismiss", id=reject_id).status_code == 200
    assert reject_id not in admin.text(f"{orders}/rejects")
    assert [each["owner"] for each in audit(site, "dismiss")] == ["admin"]


def test_a_task_has_one_variable_and_loses_those_of_format_1(admin, site):
    [(key, text)] = [
        each for each in variables(site).items() if "lake.duckdb/a" in each[1] and each[0].startswith(PREFIX)
    ]
    old, other = stored.parse(Roster, text).announcements
    assert {old.map_index, other.map_index} == {0, 1}
    site.rest("POST", "variables", json={"key": old.variable_in_format_1, "value": stored.dump(old)})
    admin.text("dags/assorted")
    assert len([key for key in variables(site) if key.startswith(prefix_of("assorted"))]) == 7

    # The instance goes on to another table, whose author may no longer want the old one's rows seen.
    roster = json.loads(text)
    [own] = [each for each in roster["announcements"] if each["map_index"] == 0]
    roster["announcements"].append({**own, "at": "2999-01-01T00:00:00Z", "stream": {**own["stream"], "name": "later"}})
    path = admin.stream("assorted", "lake.a")
    with changed(site, f"variables/{key}", {"key": key, "value": json.dumps(roster)}):
        page = admin.text(f"{path}/table")
    assert "badge retired" in page
    assert "Row values are off" in page
