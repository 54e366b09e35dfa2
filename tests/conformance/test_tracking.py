from airflow_incload import Edit, save_edits
from tests.support.databases import at
from tests.support.harness import counts


def test_a_reader_downstream_gets_just_the_changed_rows(jobs, shop, warehouse, source):
    jobs.load(source, warehouse.target())
    tracked = warehouse.target(track_changes=True)
    changes, copy = warehouse.source(cursor="_incload_load"), shop.target("copy")
    jobs.load(source, tracked)
    assert counts(jobs.load(changes, copy)) == {"read": 3, "inserted": 3}
    assert counts(jobs.load(changes, copy)) == {}

    shop.insert("orders", (4, "late", at(119, 30)))
    jobs.load(source, tracked)
    save_edits(tracked, [Edit(1, "status", "fixed")])
    assert counts(jobs.load(changes, copy)) == {"read": 2, "inserted": 1, "updated": 1}
