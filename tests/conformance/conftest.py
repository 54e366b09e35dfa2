from pathlib import Path

import pytest

from tests.support.databases import ENGINES, PORTABLE, PORTABLE_MYSQL

# Where whole seconds, loose collations and DDL that commits show most.
TELLING = {"test_retries.py", "test_deletes_and_history.py", "test_reconcile.py"}


@pytest.fixture(params=[*ENGINES, PORTABLE, PORTABLE_MYSQL])
def engine(request):
    return request.param


def pytest_collection_modifyitems(config, items):
    """The rest of the portable path on MariaDB takes too long for every run. --engine=mysql has it all."""

    def is_spared(item):
        is_here = item.path.parent == Path(__file__).parent
        return is_here and PORTABLE_MYSQL in item.name and item.path.name not in TELLING

    if not config.getoption("--engine"):
        config.hook.pytest_deselected(items=list(filter(is_spared, items)))
        items[:] = [item for item in items if not is_spared(item)]
