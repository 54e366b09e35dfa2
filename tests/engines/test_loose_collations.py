"""Keys that only a loose collation takes for one are different rows, in every statement of a load."""

import pytest

from tests.support.databases import PORTABLE_MYSQL, at

SPELLINGS = ["ann", "ANN", "ann ", "änn"]


@pytest.mark.parametrize("engine", ["mysql", PORTABLE_MYSQL])
@pytest.mark.parametrize(("gone", "deletes"), [(0, "hard"), (1, "soft"), (3, "hard")])
def test_a_delete_takes_only_its_own_spelling(jobs, new_db, warehouse, gone, deletes):
    shop = new_db("sqlite")
    shop.sql("create table people (name text primary key, n bigint, stamp timestamp)")
    shop.insert("people", *((name, n, at(n)) for n, name in enumerate(SPELLINGS)))
    warehouse.sql("create table people (name varchar(9) collate utf8mb4_general_ci, n bigint, stamp datetime)")
    source, target = shop.source("people", cursor="stamp"), warehouse.target("people")
    jobs.load(source, target, deletes=deletes)
    shop.sql(f"delete from people where n = {gone}")
    jobs.load(source, target, deletes=deletes)
    live = "people where _incload_deleted_at is null" if deletes == "soft" else "people"
    assert warehouse.rows(live, "name, n") == shop.rows("people", "name, n")
