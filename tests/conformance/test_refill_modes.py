import pytest

from airflow_incload import Append, AppendHigher, AppendNew, History, Replace, Upsert
from airflow_incload.core.errors import DataError, RefusedError
from tests.support.databases import at
from tests.support.harness import counts


@pytest.fixture
def events(shop):
    shop.sql("create table events (what text, updated_at <timestamp>)")
    shop.insert("events", ("click", at(0)), ("click", at(0)))
    return shop.source("events", cursor="updated_at")


def test_append_keeps_equal_rows_and_doubles_none(jobs, shop, warehouse, events, target):
    assert counts(jobs.load(events, target, mode=Append())) == {"read": 2, "inserted": 2}
    assert jobs.load(events, target, mode=Append()).load_id is None
    shop.insert("events", ("click", at(0)), ("CLICK", at(0)), ("click ", at(0)), (None, at(0)))
    assert counts(jobs.load(events, target, mode=Append())) == {"read": 6, "inserted": 4, "unchanged": 2}
    assert warehouse.rows("orders", "what") == shop.rows("events", "what")


def test_append_doubles_nothing_after_a_new_column(jobs, shop, warehouse, events, target):
    jobs.load(events, target, mode=Append())
    shop.sql("alter table events add column n bigint default 7")
    for _ in range(2):
        assert jobs.load(events, target, mode=Append()).counts.inserted == 0


def test_append_without_a_cursor_adds_each_run_once(jobs, shop, warehouse, target):
    for run_id in ("monday", "monday", "tuesday", "monday"):
        jobs.load(shop.source(), target, mode=Append(), run_id=run_id)
    assert len(warehouse.rows("orders")) == 6


def test_two_sources_may_append_equal_rows(jobs, shop, warehouse, events, target):
    shop.sql("create table more as select * from events")
    for _ in range(2):
        for source in (events, shop.source("more", cursor="updated_at")):
            jobs.load(source, target, mode=Append())
    assert len(warehouse.rows("orders")) == 4


def test_append_new_leaves_existing_rows_alone(jobs, shop, warehouse, source, target):
    jobs.load(source, target, mode=AppendNew())
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(130)}'")
    shop.insert("orders", (4, "new", at(130)))
    assert counts(jobs.load(source, target, mode=AppendNew())) == {"read": 4, "inserted": 1, "unchanged": 3}
    assert warehouse.rows("orders", "status") == [("new",)] * 4


def test_append_new_ignoring_case(jobs, shop, warehouse):
    shop.sql("create table people (email <key>, n bigint)")
    shop.insert("people", ("Ünal@x.org", 1), ("ünal@X.org", 2))
    warehouse.with_exact_keys("orders", "email <key> primary key, n bigint")
    source, target, mode = shop.source("people"), warehouse.target(keys=["email"]), AppendNew(ignore_case=True)
    assert counts(jobs.load(source, target, mode=mode)) == {"read": 2, "inserted": 1, "duplicates": 1}
    shop.insert("people", ("ÜNAL@X.ORG", 3), ("unal@x.org", 4))
    jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders", "n") == [(2,), (4,)]


def test_append_new_may_keep_duplicates(jobs, shop, warehouse, events, source):
    target, mode = warehouse.target(keys=["what"]), AppendNew(keep_duplicates=True)
    jobs.load(events, target, mode=mode)
    shop.insert("events", ("click", at(1)), ("tap", at(1)), ("tap", at(1)))
    jobs.load(events, target, mode=mode)
    assert warehouse.rows("orders", "what") == [("click",), ("click",), ("tap",), ("tap",)]


def test_duplicates_cannot_be_kept_under_a_primary_key(jobs, source, target):
    jobs.load(source, target)
    with pytest.raises(RefusedError, match="cannot keep duplicates"):
        jobs.load(source, target, mode=AppendNew(keep_duplicates=True))


def test_append_higher_compares_each_field_on_its_own(jobs, shop, warehouse, target):
    shop.sql("create table t (id bigint, seq bigint)", "insert into t values (10, 1), (2, 5)")
    mode = AppendHigher(["id", "seq"])
    assert jobs.load(shop.source("t"), target, mode=mode).counts.inserted == 2
    shop.sql("delete from t", "insert into t values (11, 6), (11, 5), (9, 7), (12, null)")
    assert counts(jobs.load(shop.source("t"), target, mode=mode)) == {"read": 4, "inserted": 1, "skipped": 3}
    assert warehouse.rows("orders") == [(2, 5), (10, 1), (11, 6)]


def test_append_higher_by_time_and_text(jobs, shop, warehouse, target):
    mode = AppendHigher(["updated_at", "status"])
    jobs.load(shop.source(), target, mode=mode)
    shop.insert("orders", (4, "old", at(121)), (5, "Old", at(121)), (6, "old", at(120)))
    jobs.load(shop.source(), target, mode=mode)
    assert warehouse.rows("orders", "id")[3:] == [(4,)]


@pytest.mark.parametrize("first", [Replace(), Upsert()], ids=["plain table", "keyed table"])
def test_replace_takes_the_sources_full_contents(jobs, shop, warehouse, source, target, first):
    jobs.load(source, target, mode=first)
    shop.sql("delete from orders where id = 1", "update orders set status = 'paid' where id = 2")
    shop.insert("orders", (4, "backdated", at(1)))
    jobs.load(source, target, mode=Replace())
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_replace_refuses_a_slice(jobs, source, target):
    jobs.load(source, target, mode=Replace())
    with pytest.raises(RefusedError, match="only a part of the source"):
        jobs.commit(jobs.extract(source, target), target, mode=Replace())


def test_replace_refuses_an_empty_source_unless_allowed(jobs, shop, warehouse, source, target):
    jobs.load(source, target, mode=Replace())
    shop.sql("delete from orders")
    with pytest.raises(RefusedError, match="allow_empty"):
        jobs.load(source, target, mode=Replace())
    assert len(warehouse.rows("orders")) == 3
    jobs.load(source, target, mode=Replace(allow_empty=True))
    assert warehouse.rows("orders") == []


def test_an_earlier_snapshot_does_not_replace_a_later_one(jobs, shop, warehouse, target):
    earlier = jobs.extract(shop.source(), target)
    shop.sql("delete from orders where id = 1")
    jobs.load(shop.source(), target, mode=Replace())
    jobs.commit(earlier, target, mode=Replace())
    assert warehouse.rows("orders", "id") == [(2,), (3,)]


def test_a_replace_that_fails_on_its_last_row_leaves_table_and_view(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint, status text, updated_at <timestamp> unique)")
    warehouse.sql("create view recent as select id from orders")
    jobs.load(source, target, mode=Replace())
    shop.insert("orders", (4, "new", at(120)))
    with pytest.raises(DataError):
        jobs.load(source, target, mode=Replace())
    assert warehouse.rows("recent") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("cursor", ["updated_at", None])
@pytest.mark.parametrize(
    "mode", [Upsert(), Append(), AppendNew(), AppendHigher("id"), History()], ids=lambda mode: mode.name
)
def test_a_replaced_table_goes_on_in_any_mode(jobs, shop, warehouse, target, mode, cursor):
    source = shop.source(cursor=cursor)
    jobs.load(source, target, mode=Replace())
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,)]


def test_append_to_a_table_that_someone_else_filled(jobs, warehouse, source, target):
    warehouse.sql("create table orders (id bigint, status text, updated_at <timestamp>)")
    warehouse.insert("orders", (1, "new", at(0)))
    assert counts(jobs.load(source, target, mode=Append())) == {"read": 3, "inserted": 2, "unchanged": 1}


@pytest.mark.parametrize("mode", [Append(), AppendNew(), AppendHigher("id"), History()], ids=lambda mode: mode.name)
def test_a_run_with_nothing_new_commits_nothing(jobs, source, target, mode):
    jobs.load(source, target, mode=mode)
    assert jobs.load(source, target, mode=mode).load_id is None


def test_append_higher_needs_a_field_with_values(jobs, shop, warehouse, source, target):
    shop.sql("update orders set status = null")
    with pytest.raises(DataError, match="status is NULL in every row"):
        jobs.load(source, target, mode=AppendHigher("status"))
    assert "orders" not in warehouse.tables()
