"""PostgreSQL's tables and foreign keys."""

from __future__ import annotations

from airflow_incload.core.ranges import TableSize
from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.statements import Sql, bind
from airflow_incload.engines.survey import Comments, DatabaseSurvey, Index, comments_from, indexes_from

# Reading a parent includes its children, so a child is listed only if it adds columns. An extension's tables are left
# out.
_TABLES = """SELECT nspname, relname, (relpages + coalesce((SELECT sum(relpages) FROM pg_class
        WHERE oid = c.reltoastrelid OR oid = ANY (array(SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid))), 0)
    )::bigint * 8192 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_|^information_schema$'
        AND (NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
            OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND attinhcount = 0
                AND NOT attisdropped))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))"""
_PARENTS = """WITH RECURSIVE above(child, parent, depth) AS (SELECT inhrelid, inhparent, 1 FROM pg_inherits
        UNION ALL SELECT child, inhparent, depth + 1 FROM above JOIN pg_inherits ON inhrelid = parent)
    SELECT cn.nspname, c.relname, pn.nspname, p.relname FROM above
    JOIN pg_class c ON c.oid = child JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_class p ON p.oid = parent JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE c.relkind NOT IN ('i', 'I') ORDER BY depth DESC"""
_SIZE = "WITH RECURSIVE parts(oid) AS (SELECT "
_OF_PARTS = """ UNION SELECT inhrelid FROM pg_inherits JOIN parts ON inhparent = oid)
    SELECT sum(greatest(reltuples, 0)::float8), sum(pg_table_size(oid)) FROM parts JOIN pg_class USING (oid)
    WHERE relkind IN ('r', 'm')"""
_NAMES = """array(SELECT attname::text FROM unnest({0}key) WITH ORDINALITY k(attnum, place)
    JOIN pg_attribute USING (attnum) WHERE attrelid = {0}relid ORDER BY place)"""
# A foreign key on a partition counts for its root table, which is the one that a load writes to.
_FOREIGN_KEYS = f"""SELECT conname, cn.nspname, c.relname, {_NAMES.format("con")},
        pn.nspname, p.relname, {_NAMES.format("conf")}, condeferrable
    FROM pg_constraint JOIN pg_class c ON c.oid = coalesce(pg_partition_root(conrelid), conrelid)
    JOIN pg_class p ON p.oid = coalesce(pg_partition_root(confrelid), confrelid)
    JOIN pg_namespace cn ON cn.oid = c.relnamespace JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE contype = 'f' AND conparentid = 0 ORDER BY 1"""
_COMMENTS = """SELECT attname::text, description FROM pg_description
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (objoid, objsubid)
    WHERE classoid = 'pg_class'::regclass AND objoid = to_regclass("""
_INDEXES = """SELECT indexrelid::int8, attname::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid
    JOIN pg_am am ON am.oid = i.relam CROSS JOIN unnest(indkey::int2[]) WITH ORDINALITY k(number, place)
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number)
    WHERE amname = 'btree' AND indisvalid AND indpred IS NULL AND place <= indnkeyatts AND indrelid = to_regclass("""


class PostgresSurvey(DatabaseSurvey):
    takes_comments = True

    def tables(self) -> dict[TableName, int]:
        return {TableName(name, schema): max(size, 0) for schema, name, size in self.sql.rows(_TABLES)}

    def size_of(self, name: TableName) -> TableSize:
        [(rows, size)] = self.sql.rows(Sql(_SIZE, self._oid_of(name), _OF_PARTS))
        return TableSize(int(rows or 0), int(size or 0))

    def is_view(self, name: TableName) -> bool:
        return bool(
            self.sql.rows(Sql("SELECT FROM pg_class WHERE relkind IN ('v', 'f') AND oid = ", self._oid_of(name)))
        )

    def _oid_of(self, name: TableName) -> Sql:
        return Sql("to_regclass(", bind(self.quoted(name)), ")::oid")

    def foreign_keys(self) -> list[ForeignKey]:
        return [
            ForeignKey(name, TableName(table, schema), tuple(ours), TableName(parent, above), tuple(theirs), deferrable)
            for name, schema, table, ours, above, parent, theirs, deferrable in self.sql.rows(_FOREIGN_KEYS)
        ]

    def parents(self) -> dict[TableName, list[TableName]]:
        parents: dict[TableName, list[TableName]] = {}
        for schema, name, parent_schema, parent in self.sql.rows(_PARENTS):
            parents.setdefault(TableName(name, schema), []).append(TableName(parent, parent_schema))
        return parents

    def has_schema(self, name: str) -> bool:
        return bool(self.sql.rows(Sql("SELECT 1 FROM pg_namespace WHERE nspname = ", bind(name))))

    def queue_comments(self, name: TableName) -> Answer[Comments]:
        return self.sql.queue_read(Sql(_COMMENTS, bind(self.quoted(name)), ")")).then(comments_from)

    def queue_indexes(self, name: TableName) -> Answer[list[Index]]:
        return self.sql.queue_read(Sql(_INDEXES, bind(self.quoted(name)), ") ORDER BY 1, place")).then(indexes_from)

    def text(self, value: str) -> str:
        """This form does not depend on standard_conforming_strings."""
        return "E" + super().text(value.replace("\\", "\\\\"))

    def defer_constraints(self) -> None:
        self.sql.execute("SET CONSTRAINTS ALL DEFERRED")
