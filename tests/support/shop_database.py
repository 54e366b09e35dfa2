"""A database as applications have them: many tables, mixed keys, foreign keys, partitions and a view."""

_KEYS = [
    ("id bigint primary key", "{n}"),
    ("code varchar(20) primary key", "'c{n}'"),
    ("a int, b varchar(5), primary key (a, b)", "{n}, 'x'"),
    ("id uuid primary key", "'00000000-0000-0000-0000-00000000000{n}'"),
    ("line text", "'twice'"),
]
_STAMP = "updated_at <timestamp> not null"


def fill(db):
    """Returns the names of its tables and its view. Each has three rows."""
    statements, names = [], []

    def table(name, columns, row, after=""):
        rows = ", ".join(f"({row.format(n=n)})" for n in (1, 2, 3))
        statements.extend(
            [f"create table {name} ({columns})", *filter(None, [after]), f"insert into {name} values {rows}"]
        )
        names.append(name)

    at = "'2024-03-0{n} 10:00:00'"
    for number in range(48):
        (key, value), has_cursor = _KEYS[number % 5], number % 3
        columns = f"amount decimal(12,2), {f'{_STAMP}, ' if has_cursor else ''}{key}"
        table(f"t{number:02}", columns, f"1.25, {f'{at}, ' if has_cursor else ''}{value}")
    table("customers", f"id bigint primary key, {_STAMP}", f"{{n}}, {at}")
    refers = "customer bigint, foreign key (customer) references customers (id)"
    table("invoices", f"id bigint primary key, {_STAMP}, {refers}", f"{{n}}, {at}, {{n}}")
    parts = "alter table visits partition by hash (id) partitions 2"
    if db.engine == "postgres":
        parts = "; ".join(
            f"create table visits_{n} partition of visits for values with (modulus 2, remainder {n})" for n in (0, 1)
        )
    by_hash = ") partition by hash (id" if db.engine == "postgres" else ""
    table("visits", f"id bigint primary key, {_STAMP}{by_hash}", f"{{n}}, {at}", parts)
    db.sql(*statements, "create view billed as select id, customer from invoices")
    return [*names, "billed"]
