"""``python -m airflow_incload`` is the ``incload`` command."""

import sys

from airflow_incload.cli.main import main

sys.exit(main())
