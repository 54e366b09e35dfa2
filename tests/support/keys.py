"""The primary keys that the model tests draw. A row's number, which is also in its column id, decides its key."""

import uuid
from dataclasses import dataclass
from decimal import Decimal


class Text:
    """Under a collation that ignores case."""

    def declared(self, db):
        types = {"postgres": "citext", "mysql": "varchar(20) collate utf8mb4_general_ci"}
        return types.get(db.engine, "text collate nocase")

    def value(self, number):
        return f"{'aBé'[number % 3]}'x {number}"

    def literal(self, db, number, respelt):
        text = self.value(number).replace("'", "''")
        return f"'{text.replace('x', 'X') if respelt else text}'"

    def read(self, stored):
        return stored


class Binary:
    """Not valid as text, and with the zero bytes and spaces that padding adds or strips."""

    def declared(self, db):
        return "varbinary(20)" if db.engine == "mysql" else "<bytes>"

    def value(self, number):
        return b"\xff" + (number // 3).to_bytes(4) + [b"", b"\0", b" "][number % 3]

    def literal(self, db, number, respelt):
        forms = {"postgres": r"'\x{}'", "duckdb": "unhex('{}')"}
        return forms.get(db.engine, "x'{}'").format(self.value(number).hex())

    def read(self, stored):
        return bytes(stored)


class Uuid:
    """Of both the versions that MariaDB orders differently."""

    def declared(self, db):
        if db.engine == "mysql" and not db.is_mariadb:
            return "char(36)"
        return "uuid_text" if db.engine == "sqlite" else "uuid"

    def value(self, number):
        scattered = number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128
        return str(uuid.UUID(int=scattered, version=[1, 4][number % 2]))

    def literal(self, db, number, respelt):
        return f"'{self.value(number)}'"

    def read(self, stored):
        return str(stored)


class Number:
    """On PostgreSQL it keeps the scale that it is written with."""

    def declared(self, db):
        return "numeric" if db.engine == "postgres" else "decimal(12,4)"

    def value(self, number):
        return Decimal(number - 6) / 4

    def literal(self, db, number, respelt):
        return f"{self.value(number):.{3 if respelt else 2}f}"

    def read(self, stored):
        return Decimal(str(stored))


KINDS = (Text(), Binary(), Uuid(), Number())


@dataclass(frozen=True)
class Key:
    """Without any kinds, the key is the column id."""

    kinds: tuple = ()

    @classmethod
    def draw(cls, dice, width):
        return cls(tuple(dice.sample(KINDS, width)))

    def __repr__(self):
        return f"Key({', '.join(type(kind).__name__ for kind in self.kinds)})"

    @property
    def names(self):
        return [f"k{place}" for place in range(len(self.kinds))]

    def create(self, db, table, columns, is_primary=True):
        """Make a table with the key's columns after the given ones."""
        if db.engine == "postgres":
            db.sql("create extension if not exists citext")
        parts = [columns, *(f"{name} {kind.declared(db)}" for name, kind in zip(self.names, self.kinds, strict=True))]
        if is_primary:
            parts.append(f"primary key ({', '.join(self.names or ['id'])})")
        db.sql(f"create table {table} ({', '.join(parts)})")

    def _parts(self, number):
        """In a composite, rows share the value of each column, and only the whole is unique."""
        numbers = divmod(number, 3) if len(self.kinds) == 2 else [number] * len(self.kinds)
        return zip(self.kinds, numbers, strict=True)

    def values(self, number):
        return tuple(kind.value(part) for kind, part in self._parts(number))

    def literals(self, db, number, respelt=False):
        """``respelt`` gives another spelling of the same key, for the kinds that have one."""
        return [kind.literal(db, part, respelt) for kind, part in self._parts(number)]

    def condition(self, db, number):
        pairs = zip(self.names, self.literals(db, number), strict=True)
        return " and ".join(f"{name} = {literal}" for name, literal in pairs) or f"id = {number}"

    def read(self, stored):
        """A stored key, as ``values`` gives it whatever the driver."""
        return tuple(kind.read(value) for kind, value in zip(self.kinds, stored, strict=True))
