"""Wrote format1/. It must be run on commit d92d4a8, the release that stores format 1, and no test runs it.

Copy this folder into a checkout of that commit, and there run ``python -m tests.formats.write_format1``.
"""

import shutil

from airflow_incload.bridge.registry import announce

from airflow_incload.core import stored
from tests.formats import freezing
from tests.formats.installation import TARGETS, folder_of


def main():
    assert stored.FORMAT == 1, "run this on commit d92d4a8"
    shutil.rmtree(folder_of(1), ignore_errors=True)
    with freezing.running_servers() as running:
        for engine in TARGETS[1]:
            freezing.write(1, engine, running, announce)


if __name__ == "__main__":
    main()
