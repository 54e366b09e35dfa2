"""A row that changes so as to leave ``where`` counts as deleted. One that is outside it but unchanged stays."""

from tests.support.databases import at


def test_a_row_that_leaves_the_filter_is_deleted_until_it_returns(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    jobs.load(source, target, deletes="hard")
    shop.sql(f"update orders set status = 'refunded', updated_at = '{at(200)}' where id = 1")
    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders", "id") == [(2,), (3,)]

    shop.sql(f"update orders set status = 'new', updated_at = '{at(210)}' where id = 1")
    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]


def test_a_check_finds_the_row_that_left_and_not_the_one_that_aged(jobs, shop, warehouse, target):
    shop.sql("create table oldest (id bigint)", "insert into oldest values (1)")
    source = shop.source(cursor="updated_at", where="status = 'new' and id >= (select id from oldest)")
    jobs.load(source, target)
    shop.sql("update oldest set id = 2", "update orders set status = null where id = 2")
    assert jobs.reconcile(source, target, repair=True).extra.keys == ({"id": "2"},)
    assert warehouse.rows("orders", "id") == [(1,), (3,)]
    assert jobs.reconcile(source, target).agrees
