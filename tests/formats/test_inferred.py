"""A table that commit d92d4a8 made from a file, an API or a function gets what that commit would have put in it."""

import json

import pytest

from tests.formats import inferred
from tests.formats.installation import restore_tables


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_tables_keep_their_columns(warehouse, tmp_path, engine):
    frozen, after = (json.loads((inferred.FROZEN / f"{engine}{end}.json").read_text()) for end in ("", "_after"))
    for table in frozen.values():  # the driver had parsed the JSON columns
        table["rows"] = [[json.dumps(c) if isinstance(c, list) else c for c in row] for row in table["rows"]]
    restore_tables(warehouse, frozen, set(frozen))
    jobs = inferred.harness(warehouse, tmp_path)
    for name in inferred.STREAMS:
        result = inferred.load(jobs, name, 2, engine)
        assert (name, result.counts.inserted, result.counts.updated) == (name, 1, 0)
        assert inferred.contents(warehouse, name) == after[name]
