"""Streams from files, an API and a function, whose tables commit d92d4a8 made with its own type inference.

Copy this folder into a checkout of that commit, and there run ``python -m tests.formats.inferred``. It freezes the
database after the first day, and the tables as that commit has them after the second.
"""

import io
import json
import os
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from datetime import datetime, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from airflow_incload import Append, FileSource, HttpSource, PythonSource, SqlTarget
from tests.formats.installation import NamedServices
from tests.support import servers
from tests.support.databases import Db
from tests.support.harness import Harness

FROZEN = Path(__file__).parent / "inferred1"
DROP = UPath("memory://inferred1-drop")
STREAMS = ["csv", "jsonl", "xlsx", "parquet", "api", "api_append", "api_whole", "python"]
ODD_NAMES = {"sqlite": {"xmin": 5, "n" * 70: 6}, "postgres": {"code": "a", "Code": "b"}}
"""That commit could load these names, which a new table would now write differently."""


def records(day, engine):
    usual = {"zip": "10115", "price": 1.5, "ratio": 0.1 + 0.2, "tags": [day], "mixed": "7" if day == 1 else 8}
    times = {"seen": f"2024-03-0{day}T10:00:00+02:00", "born": "2001-02-03", "spelt": "25.03.2024"}
    return [{"id": day, **usual, **times, **ODD_NAMES[engine]}]


def file(form, day, engine):
    saved, odd = io.BytesIO(), ODD_NAMES[engine] if engine == "sqlite" else {}
    if form == "csv":
        header = ",".join(["id,,price,born,paid", *odd])
        row = ",".join([f'{day},x,"12,5",3/25/85,TRUE', *"5" * len(odd)])
        saved.write(f"{header}\n{row}\n".encode())
    elif form == "jsonl":
        [record] = records(day, engine)
        saved.write(json.dumps({name: value for name, value in record.items() if name != "Code"}).encode() + b"\n")
    elif form == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["id", "zip", "clause", "opens", "at", "ratio"])
        book.active.append([day, "10115", "1.10", time(9, 30), datetime(2024, 3, day, 10), 1 / 3])
        book.save(saved)
    else:
        table = pa.table({"id": pa.array([day], pa.int8()), "at": [datetime(2024, 3, day)], "x": [0.1], "l": [[1]]})
        pq.write_table(table, saved, use_deprecated_int96_timestamps=True, store_schema=False)
    return saved.getvalue()


@contextmanager
def api(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        connection = json.dumps({"conn_type": "http", "host": f"http://127.0.0.1:{server.server_port}"})
        with mock.patch.dict(os.environ, AIRFLOW_CONN_API=connection):
            yield
        server.shutdown()


def harness(db, folder):
    jobs = Harness(folder)
    jobs.services = NamedServices(jobs.variables, folder, {"warehouse": db})
    if DROP.exists():
        DROP.fs.rm(DROP.path, recursive=True)
    return jobs


def load(jobs, name, day, engine):
    """The API and the function give the earlier day's record again."""
    given = [record for each in range(1, day + 1) for record in records(each, engine)]
    if name == "python":
        source = PythonSource(function=lambda since: given, name="python")
    elif name.startswith("api"):
        source = HttpSource(conn_id="api", endpoint=name, cursor=None if name == "api_whole" else "seen")
    else:
        (DROP / f"{day}.{name}").write_bytes(file(name, day, engine))
        source = FileSource(path=f"memory://inferred1-drop/*.{name}")
    appends = name.endswith("append")
    target = SqlTarget(conn_id="warehouse", table=f"from_{name}", keys=[] if appends else ["id"])
    with api(given):
        return jobs.load(source, target, task=name, **{"mode": Append()} if appends else {})


def contents(db, name):
    """The table's columns with their types, and its rows as text."""
    columns = {
        "sqlite": f"select name, type from pragma_table_info('from_{name}')",
        "postgres": "select attname, format_type(atttypid, atttypmod) from pg_attribute "
        f"where attrelid = 'from_{name}'::regclass and attnum > 0 order by attnum",
    }
    rows = db.sql(f"select * from from_{name} order by id")
    return json.loads(json.dumps({"columns": db.sql(columns[db.engine]), "rows": rows}, default=str))


def main():
    from tests.formats.write_format1 import dump

    FROZEN.mkdir(exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(servers.running(servers.Postgres))
        for engine, server in {"sqlite": None, "postgres": postgres}.items():
            jobs = harness(db := Db(engine, folder, server), folder)
            for name in STREAMS:
                load(jobs, name, 1, engine)
            (FROZEN / f"{engine}.json").write_text(dump(db))
            for name in STREAMS:
                load(jobs, name, 2, engine)
            lines = ",\n".join(f'"{name}": {json.dumps(contents(db, name))}' for name in STREAMS)
            (FROZEN / f"{engine}_after.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
