"""What commit d92d4a8 stored, in format 1, can be read in full by this release, and its streams resume.

Every stream goes on, on every engine. Variations run on SQLite alone, unless INCLOAD_TEST_VARIATIONS is set.
INCLOAD_TEST_DEATHS is the number of points at which a first write dies; 1000 tries them all.
"""

import json
import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from airflow_incload import list_edits
from tests.formats.checks import (
    EDITS,
    add_news,
    check_pages,
    check_partitions,
    contents,
    edits,
    everything,
    go_on,
    loads_news_once,
    rejected,
    sizes,
)
from tests.formats.installation import DROP, FEEDS, WITH_RULES, CancelledError, RefusedError, Site, feeds_of
from tests.support.databases import ENGINES, at
from tests.support.harness import Dying

DEATHS = int(os.environ.get("INCLOAD_TEST_DEATHS", 3))
TARGETS = [*ENGINES, "delta"]
VARIED = TARGETS if os.environ.get("INCLOAD_TEST_VARIATIONS") else ["sqlite"]
BY_CURSOR = [name for name, feed in FEEDS.items() if feed.cursor and name not in ("targetless", *WITH_RULES)]
PLAIN = [name for name in BY_CURSOR if name not in ("held", "staged_append", "staged_deletes")]
"""Their sources have nothing new at first."""
BACKDATED = (99, "backdated", at(45))
"""It lies below every watermark, so only a stream that starts again would load it."""

SQL = pytest.mark.parametrize("engine", ENGINES)


def each(*names, varied=()):
    wanted = [(engine, name) for engine in TARGETS for name in (*names, *(varied if engine in VARIED else ()))]
    pairs = [(engine, name) for engine, name in wanted if name in feeds_of(1, engine)]
    return pytest.mark.parametrize(("engine", "name"), pairs)


@pytest.fixture(params=TARGETS)
def engine(request):
    return request.param


@pytest.fixture
def restore(engine, new_db, tmp_path_factory):
    return lambda *names: Site(1, engine, new_db, tmp_path_factory.mktemp("site"), names).restore()


def test_it_opens_whole_and_reading_writes_nothing(restore, engine):
    site = restore(*feeds_of(1, engine))
    before, loaded = everything(site), [name for name in site.names if name != "targetless"]
    for name in loaded:
        state, intact = site.state(name)
        checkpoint = json.loads(site.variables[site.stream(name).variable])
        assert (intact, state.stream, state.load_id) == (True, site.stream(name), checkpoint["load_id"]), name
        assert name not in BY_CURSOR or state.position.watermark == at(120), name
        assert bool(state.position.held) == (name == "held")
    assert edits(site) == EDITS
    announced = {
        found.task_id: (key == found.variable_in_format_1, found.stream) for key, found in site.announcements().items()
    }
    assert announced == {name: (True, site.stream(name)) for name in site.names}
    if engine != "delta":
        check_partitions(site)
        check_pages(site, loaded)
    assert everything(site) == before


@pytest.mark.parametrize("engine", VARIED)
def test_streams_with_nothing_new_go_on_and_change_no_row(restore, engine):
    """The streams share one ledger, so each one meets the others' states in both formats."""
    site = restore(*(name for name in PLAIN if name in feeds_of(1, engine)))
    before = {name: contents(site, name) for name in site.names}
    for name in site.names:
        site.add(name, BACKDATED)
        assert go_on(site, name).counts.changed == 0, name
    assert {name: contents(site, name) for name in site.names} == before
    for name in site.names:
        expected = contents(site, name) + add_news(site, name, 120, 200)
        go_on(site, name)
        assert contents(site, name) == expected, name


@each("keyed_append", "keyless_append", "managed", "registered")
def test_new_rows_and_new_ties_arrive_once(restore, name):
    site = restore(name)
    site.add(name, BACKDATED)
    loads_news_once(site, name, 120, 200, 300)
    if name == "managed":  # monday's rows stay dropped
        assert sizes(site, name) == {"tuesday": 7, "wednesday": len(site.rows(name)) - 7}


def test_an_append_that_reads_everything_again_doubles_no_row(restore):
    site = restore("keyless_append")
    before = contents(site, "keyless_append")
    site.reset("keyless_append")
    assert (site.load("keyless_append").range, contents(site, "keyless_append")) == ("all rows", before)


def test_two_sources_each_keep_their_equal_rows(restore):
    site = restore("first_of_two", "second_of_two")
    assert contents(site, "first_of_two")[3, "new", at(120)] == 4
    for watermark, minute in ((120, 200), (200, 300)):
        for name in site.names:
            loads_news_once(site, name, watermark, minute)


def test_an_upsert_keeps_its_edits_and_lists_its_rejects_once(restore):
    site = restore("upsert")
    site.add("upsert", BACKDATED)
    loads_news_once(site, "upsert", 120, 200, 300)
    site.change("upsert", f"update orders set updated_at = '{at(310)}' where id in (1, 2, 3)")
    go_on(site, "upsert")
    assert sorted(site.rows("upsert", "id < 4")) == [
        (1, "geändert", at(310)),
        (2, "new", at(310)),
        (3, "mine", at(310)),
    ]
    assert (edits(site), rejected(site)) == (EDITS, ["7", "8"])


def test_rejects_are_replayed(restore):
    site = restore("upsert")
    site.warehouse.sql(
        """update _incload_rejects set record = replace(record, 'null', '"mended"') where record like '%"7"%'"""
    )
    [result] = site.replay("upsert")
    assert (result.counts.inserted, site.rows("upsert", "id > 6")) == (1, [(7, "mended", at(30))])
    assert (rejected(site), result.state.position.watermark) == (["8"], at(120))
    site.change("upsert", f"update orders set status = 'mended', updated_at = '{at(200)}' where id = 8")
    go_on(site, "upsert")
    assert (rejected(site), site.rows("upsert", "id = 8"), edits(site)) == ([], [(8, "mended", at(200))], EDITS)


@SQL
def test_history_adds_to_the_stored_versions(restore):
    site = restore("history")
    site.change("history", f"update prices set status = 'cut', updated_at = '{at(130)}' where id = 2")
    go_on(site, "history")
    first, second, third = site.warehouse.sql(
        "select status, valid_from, valid_to from prices where id = 2 order by valid_from"
    )
    assert (first[0], second[0], third[0]) == ("new", "raised", "cut")
    assert (first[2], second[2], third[2]) == (second[1], third[1], None)
    loads_news_once(site, "history", 130, 200, 300)


@SQL
def test_what_retention_deleted_stays_deleted(restore):
    site = restore("retained")
    loads_news_once(site, "retained", 120, 200)
    before = contents(site, "retained")
    site.reset("retained")
    site.load("retained")
    assert (contents(site, "retained"), site.rows("retained", "id = 1")) == (before, [])


@SQL
def test_a_held_watermark_lets_the_late_row_in_and_moves_on(restore):
    site = restore("held")
    site.add("held", BACKDATED)
    expected = contents(site, "held") + Counter([(7, "late", at(150))])
    position = go_on(site, "held").state.position
    assert (contents(site, "held"), position.watermark, position.held) == (expected, at(200), None)
    loads_news_once(site, "held", 200, 300)


@SQL
def test_files_are_loaded_once_even_when_rewritten(restore):
    site, header = restore("files"), "id,status,updated_at\n"
    expected = contents(site, "files")

    def write(file, ids, gained, range_):
        (DROP / file).write_text(header + "".join(f"{id_},new,{at(id_)}\n" for id_ in ids))
        expected.update((id_, "new", at(id_)) for id_ in gained)
        assert (site.load("files").range, contents(site, "files")) == (range_, expected)

    write("monday.csv", [4, 2, 1, 2], [4], "1 rewritten file")
    write("tuesday.csv", [2, 3, 3, 3], [3], "1 grown file")
    write("wednesday.csv", [1, 5], [1, 5], "1 new file")
    write("wednesday.csv", [5, 1], [], "1 rewritten file")
    write("wednesday.csv", [5, 1], [], "no new files")


@SQL
def test_a_cleared_task_appends_nothing_and_a_new_run_everything(restore):
    site = restore("cursorless")
    before = contents(site, "cursorless")
    for run_id in ("monday", "tuesday"):
        site.load("cursorless", run_id=run_id)
    assert contents(site, "cursorless") == before
    for _ in range(2):
        site.load("cursorless", run_id="wednesday")
    assert contents(site, "cursorless").total() == before.total() + 9


@pytest.mark.parametrize("engine", ["sqlite"])
@pytest.mark.parametrize("idle_first", [True, False])
def test_an_extract_without_a_target_hands_no_row_over_twice(restore, idle_first):
    site = restore("targetless")
    site.add("targetless", BACKDATED)
    if idle_first:
        assert site.hand_over()[1] == []
    for watermark, minute in ((120, 200), (200, 300)):
        news = add_news(site, "targetless", watermark, minute)
        range_, rows = site.hand_over()
        assert (range_.startswith("updated_at"), Counter(rows)) == (True, news)
    assert site.hand_over()[1] == []


@each("staged_append", "staged_deletes")
def test_a_staged_batch_commits_once(restore, name):
    commits_once(restore(name), name, overtaken=False)


@each(varied=["staged_append", "staged_deletes"])
def test_a_staged_batch_that_a_later_load_overtook_changes_nothing(restore, name):
    commits_once(restore(name), name, overtaken=True)


def commits_once(site, name, overtaken):
    site.add(name, BACKDATED)
    expected = contents(site, name) + Counter([(7, "staged", at(120)), (8, "staged", at(130))])
    if name == "staged_deletes":
        del expected[1, "new", at(0)]
    if overtaken:
        go_on(site, name)
    for _ in range(2):
        result = site.commit(name, site.staged(name))
        assert (contents(site, name), result.state.position.watermark) == (expected, at(130))
    loads_news_once(site, name, 130, 200)


def load_until(site, name, checks):
    """Returns how many points the load passed at which it could have died."""
    run = Dying(site.jobs.services, checks)
    run.caller = site.jobs.run(task=name).caller
    site.jobs.run = lambda *_, **__: run
    with suppress(CancelledError):
        site.load(name)
    del site.jobs.run
    return checks - run.checks


@each("second_of_two", varied=["upsert", "keyless_append", "managed", "registered"])
def test_a_first_write_that_dies_leaves_the_next_load_right(restore, engine, name):
    def prepared():
        site = restore(name)
        site.add(name, BACKDATED)
        before = contents(site, name)
        return site, before, before + add_news(site, name, 120, 200)

    points, draw = load_until(prepared()[0], name, 10**6), random.Random(f"{engine} {name}")
    stretches = min(DEATHS, points)
    for stretch in range(stretches):
        point = draw.randrange(points * stretch // stretches, points * (stretch + 1) // stretches)
        site, before, after = prepared()
        load_until(site, name, point)
        assert contents(site, name) in (before, after), f"died at {point} of {points}"
        go_on(site, name)
        assert contents(site, name) == after, f"died at {point} of {points}"
        assert name != "upsert" or (edits(site), rejected(site)) == (EDITS, ["7", "8"])


def test_a_ledger_row_of_a_later_format_is_refused(restore, engine):
    site = restore("upsert", *([] if engine == "delta" else ["managed", "retained"]))
    readers = {
        "edits": lambda: list_edits(site.by_url("upsert")),
        "rejects": lambda: site.replay("upsert"),
        "streams": lambda: site.load("upsert"),
    }
    if engine != "delta":
        readers |= {"partitions": lambda: sizes(site, "managed"), "tables": lambda: site.load("retained")}
    before = {name: contents(site, name) for name in site.names}
    for name in site.names:
        add_news(site, name, 120, 200)
    for table, read in readers.items():
        site.warehouse.sql(f"update _incload_{table} set format = 99")
        with pytest.raises(RefusedError, match="format 99"):
            read()
        site.warehouse.sql(f"update _incload_{table} set format = 1")
    site.warehouse.sql("""update _incload_streams set state = replace(state, '"format": 1', '"format": 99')""")
    with pytest.raises(RefusedError, match="format 99"):
        site.load("upsert")
    assert {name: contents(site, name) for name in site.names} == before


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_variable_or_a_manifest_of_a_later_format_is_refused(restore):
    site = restore("upsert", "targetless", "staged_append")
    site.variables.update({key: json.dumps(json.loads(text) | {"format": 99}) for key, text in site.variables.items()})
    for manifest in site.staging.rglob("batch.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    before = dict(site.variables)
    for read in (lambda: site.load("upsert"), site.hand_over, lambda: site.staged("staged_append")):
        with pytest.raises(RefusedError, match="format 99"):
            read()
    assert site.variables == before
