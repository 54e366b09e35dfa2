"""The pipelines whose data is frozen under format2/pipelines/, and how they are restored.

Nothing here may change what a stream is named or reads, since the frozen ledgers know the streams as they are.
"""

import hmac
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from airflow_incload.bridge.services import AirflowServices
from airflow_incload.cli.main import main
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.urls import parse_url
from tests.formats.installation import MASK_KEY, digest, filled, folder_of, postgres_fingerprint, restore_tables

BY_CURSOR = """
defaults: {cursor: updated_at}
tables:
  - "*"
  - {name: people, mask: {email: hash, pin: redact}, exclude_columns: [password]}
  - {name: orders, where: status = 'paid'}
  - {name: "log_*", load_method: append}
"""
BY_LOG = """
defaults: {replication_method: LOG_BASED}
tables:
  - "*"
  - {name: people, mask: {email: hash, pin: redact}, exclude_columns: [password]}
  - {name: orders, where: status = 'paid'}
"""
TABLES = {"sqlite": BY_CURSOR, "postgres": BY_LOG, "mysql": BY_LOG}
"""By the source's engine."""
NAMES = ["countries", "log_visits", "orders", "people"]
_PUBLICATION_MARK = "Made by airflow-incload, which keeps its tables in step. incload drop removes it."


class Pipeline:
    def __init__(self, shop, warehouse, folder):
        self.shop, self.warehouse, self.file = shop, warehouse, folder / "shop.yaml"
        self.folder = folder_of(2) / "pipelines" / shop.engine
        source = {"conn_id": "shop", "mask_key": MASK_KEY, **shop.for_a_slot}
        head = f"name: shop\nsource: {json.dumps(source)}\ntarget: {{conn_id: warehouse}}"
        self.file.write_text(head + TABLES[shop.engine])

    def incload(self, command):
        """Returns each table's report, by name."""
        urls = {"shop": self.shop.url, "warehouse": self.warehouse.url}
        with (
            mock.patch.object(AirflowServices, "database", lambda _, conn_id: Endpoint(parse_url(urls[conn_id]))),
            redirect_stdout(io.StringIO()) as output,
        ):
            status = main([command, str(self.file), "--json"])
        assert status == 0, output.getvalue()
        return {table["name"]: table for table in json.loads(output.getvalue())["tables"]}

    def placeholders(self):
        """The placeholders that the frozen ledger has for values that differ between servers and moments."""
        if self.shop.engine == "sqlite":
            return {"<shop file>": str(self.shop.path.resolve())}
        return _postgres_facts(self.shop) if self.shop.engine == "postgres" else _mariadb_facts(self.shop)

    def restore(self):
        """A log position is put at the end of the server's log, as it was when it was frozen."""
        tables = json.loads((self.folder / "shop.json").read_text())
        restore_tables(self.shop, tables, NAMES)
        if self.shop.engine == "postgres":
            slot = _slot_of(self.shop)
            self.shop.sql(
                f"create publication {slot} for table {', '.join(NAMES)}",
                f"comment on publication {slot} is '{_PUBLICATION_MARK}'",
                f"select pg_create_logical_replication_slot('{slot}', 'pgoutput')",
            )
        ledger = filled((self.folder / "warehouse.json").read_text(), self.placeholders())
        restore_tables(self.warehouse, json.loads(ledger), NAMES)
        return self


def _slot_of(shop):
    return f"incload_shop_{digest('shop', shop.name)[:8]}"


def _postgres_facts(shop):
    slot = _slot_of(shop)
    confirmed = f"select confirmed_flush_lsn::text from pg_replication_slots where slot_name = '{slot}'"
    [(publication, version)] = shop.sql(f"select oid::int8, xmin::text from pg_publication where pubname = '{slot}'")
    facts = {"<database>": digest(postgres_fingerprint(shop)), "<position>": shop.one(confirmed)}
    published = """select relname::text, c.oid::int8, relfilenode::int8, r.oid::int8
        from pg_publication_rel r join pg_class c on c.oid = prrelid"""
    for name, oid, file, entry in shop.sql(published):
        facts[f"<{name} oid>"] = str(oid)
        facts[f"<{name} parts>"] = digest([[oid, ""]], [])
        facts[f"<{name} files>"] = digest([file])
        facts[f"<{name} published>"] = digest(publication, version, [[oid, entry, None]])
    return facts


def _mariadb_facts(shop):
    [(server_id, uid, gtids, base)] = shop.sql(
        "select @@server_id, @@server_uid, @@gtid_binlog_pos, @@log_bin_basename"
    )
    uid = uid.partition("/")[0]  # it is in base 64, and format 2 keeps what comes before any slash
    [(file, offset, *_)] = shop.sql("show master status")
    with Path(base).with_name(file).open("rb") as binlog:
        created_at = int.from_bytes(binlog.read(8)[4:], "little")
    facts = {
        "<database>": digest(uid or shop.sql("select @@hostname, @@port")),
        "<schema>": shop.name,
        "<position>": f"{file}:{offset}",
        "<server>": f"{server_id}/{uid}",
        "<binlog stamp>": str(created_at),
        "<gtids>": gtids,
    }
    for name in NAMES:
        scope = "status = 'paid'" if name == "orders" else ""
        facts[f"<{name} definition>"] = digest("log", [], f"shop/{name}", scope, f"{shop.name}.{name}")
    fingerprint = hmac.digest(MASK_KEY.encode(), b"\0fingerprint", "sha256").hex()[:16]
    hidden = [["email", "email", "hash"], ["password", None, None], ["pin", "pin", "redact"]]
    facts["<people definition>"] = digest(facts["<people definition>"], [hidden, None, fingerprint, ["email", None]])
    return facts
