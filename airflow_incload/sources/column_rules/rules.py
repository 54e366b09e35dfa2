"""A source's column rules, and how the names in them are matched to columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.naming import Naming, fits, is_pattern, snake_case
from airflow_incload.core.run import Run
from airflow_incload.core.schema import BIGINT, DOUBLE, TIMESTAMP, TIMESTAMPTZ, ColumnType, Kind, Schema
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.treatments import Mask, Treatment, Treatments, WhenNew
from airflow_incload.sources.column_rules import paths
from airflow_incload.sources.names import is_made_from

_OWN_PREFIX = "_incload_"
_TYPES = {
    **{kind.value: ColumnType(kind) for kind in (Kind.TEXT, Kind.BOOLEAN, Kind.DECIMAL, Kind.DATE, Kind.UUID)},
    "json": ColumnType(Kind.JSON),
    "integer": BIGINT,
    "float": DOUBLE,
    "time": ColumnType(Kind.TIME, scale=6),
    "timestamp": TIMESTAMP,
    "timestamptz": TIMESTAMPTZ,
}


def parse_type(text: str) -> ColumnType:
    if digits := re.fullmatch(r"decimal\((\d+), *(\d+)\)", text.lower()):
        size, scale = map(int, digits.groups())
        if 0 < size <= 38 and scale <= size:
            return ColumnType(Kind.DECIMAL, size, scale)
    if text.lower() not in _TYPES:
        raise ConfigError(
            f"types names {text!r}. Choose among: {', '.join(_TYPES)}, or a decimal with a size, such as decimal(12,2)."
        )
    return _TYPES[text.lower()]


@dataclass(frozen=True, kw_only=True)
class ColumnRules:
    """``RuledSource`` explains the rules."""

    exclude_columns: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    default_type: ColumnType | None = None
    mask: Mapping[str, Mask] = field(default_factory=dict)
    naming: Naming | None = None
    optional: Collection[str] = ()
    allow_columns: Sequence[str] = ()
    new_columns: WhenNew | None = None
    hidden_elsewhere: Sequence[str] = ()
    """The names that the pipeline hides in its other tables. A new column of such a name is held."""
    earlier: Treatments = field(default_factory=Treatments)
    """What the ledger knows of the columns at the last load."""
    earlier_table: SourceTable | None = None
    """A SQL source's table at the last load."""
    new_names: Mapping[str, str] = field(default_factory=dict)
    """Maps the former name of each renamed source column to its current name. Rules for the former name still apply."""
    once_hidden: Sequence[str] = ()
    """The columns that were hidden under a former name, and that no rule names yet. They are always held."""
    explained: Sequence[str] = ()
    """The column names that are gone from the source because of a rename, according to its catalog."""
    key: Callable[[Run], bytes] = field(default=lambda _: b"", compare=False, repr=False)
    """Fetches the mask key, which is empty if no column is hashed."""
    key_conn_id: str | None = None
    of_records: bool = False
    """Whether the source has records. If so, a rule that hides a field covers every spelling of its name."""
    cursor: str | None = None
    child_tables: Sequence[str] = ()
    separator: str | None = None
    """The separator of ``flatten``. A rule that hides a field also hides the columns flattened from it."""

    def __bool__(self) -> bool:
        changes = self.rename or self.types or self.default_type or self.naming
        may_hold = self.new_columns == "hold" or self.hidden_elsewhere or self.earlier.hidden or self.earlier.held
        return bool(self.hidden or changes or may_hold)

    @property
    def hidden(self) -> list[str]:
        return [*self.exclude_columns, *self.mask]

    @property
    def allowed(self) -> list[str]:
        """The names of new columns that are copied instead of held. The cursor is always copied."""
        allowed = list(self.allow_columns)
        if self.cursor:
            allowed.append(self.cursor)
        return allowed

    def find(self, name: str, columns: Collection[str]) -> list[str]:
        """The columns that have this name in the source or, failing that, after ``naming`` or ``rename``."""
        if matching := self._matching(name, columns):
            return matching
        return [column for old in self._renamed_to(name) for column in self._matching(old, columns)]

    def _renamed_to(self, name: str) -> list[str]:
        """The names that ``rename`` turns into this one."""
        return [old for old, new in self.rename.items() if new.lower() == name.lower()]

    def _matching(self, name: str, columns: Collection[str]) -> list[str]:
        if name in columns:
            return [name]
        if self.new_names.get(name) in columns:
            return [self.new_names[name]]
        if made_from_name := [column for column in columns if is_made_from(column, name)]:
            return made_from_name
        if not self.naming:
            return []
        return [column for column in columns if snake_case(column) == name.lower()]

    def source_name(self, name: str, columns: Collection[str]) -> str:
        found = self.find(name, columns)
        return found[0] if len(found) == 1 else name

    def find_hidden(self, name: str, columns: Collection[str]) -> list[str]:
        """The columns that a mask or an exclusion of this name covers. It may be a pattern or, in records, a path."""
        by_path = [column for column in self._nested(columns) if paths.covers(name, column, self.separator)]
        return list(dict.fromkeys([*self._hidden_by_name(name, columns), *by_path]))

    def _nested(self, columns: Iterable[str]) -> list[str]:
        """The columns that stand for a field inside a record.

        The cursor is left out, as it gets a column of its own.
        """
        if not self.of_records:
            return []
        return [column for column in columns if paths.is_nested(column, self.separator) and column != self.cursor]

    def rule_of_namesake(self, place: str) -> str | None:
        """The rule that hides a top-level field with the same name as this nested one. None if the author allows it."""
        if any(paths.names(name, place, self.separator) for name in self.allowed):
            return None
        for rule in self.hidden:
            spellings = [rule, *self._renamed_to(rule)]
            if any(paths.is_namesake(name, place, self.separator) for name in spellings):
                return rule
        return None

    def _hidden_by_name(self, name: str, columns: Collection[str]) -> list[str]:
        """A name in snake case matches even without ``naming``, so that removing that option exposes nothing."""
        named = self.find(name, columns) or [column for column in columns if snake_case(column) == name.lower()]
        if is_pattern(name) and not named:
            return [column for column in columns if any(fits(name, alias) for alias in self._names_of(column))]
        if not self.of_records:
            return named
        fields = {name, *named}
        return [column for column in columns if any(self._comes_from(column, field) for field in fields)]

    def _comes_from(self, column: str, field: str) -> bool:
        """Whether the column is a spelling of a record's field, or was flattened from that field."""
        if is_made_from(column, field):
            return True
        if not self.separator:
            return False
        prefix = f"{field}{self.separator}".lower()
        return column.lower().startswith(prefix) or bool(self.naming and snake_case(column).startswith(prefix))

    def _names_of(self, column: str) -> list[str]:
        renamed = (new for old, new in self.rename.items() if self._matching(old, [column]))
        return [column, snake_case(column), *renamed]

    def covered(self, names: Iterable[str], columns: Collection[str]) -> set[str]:
        """The columns that any of these names or patterns covers."""
        return {column for name in names for column in self.find_hidden(name, columns)}

    def left_out(self, columns: Collection[str]) -> set[str]:
        """The columns that are excluded or held."""
        return self.covered(self.exclude_columns, columns).union(self.held(columns))

    def check_key(self, label: str, schema: Schema) -> None:
        """Refuse a primary key that has gained a held column. Without it, different rows could overwrite each other."""
        if held := [name for name in self.held(schema.names) if name in schema.key]:
            raise RefusedError(
                f"{label}: its primary key has the new column {held[0]}, which is held. List it in allow_columns, or "
                "mask it with hash; nothing was loaded."
            )

    def held(self, columns: Collection[str]) -> list[str]:
        """The columns that are not copied until the author names them, since they may hold hidden values."""
        namesakes = [column for column in self._nested(columns) if self.rule_of_namesake(column)]
        ruled = self.covered(self.hidden, namesakes)
        held = [name for name in self.once_hidden if name in columns]
        held += self._held_as_new(columns)
        held += [name for name in namesakes if name not in ruled]
        return list(dict.fromkeys(held))

    def _held_as_new(self, columns: Collection[str]) -> list[str]:
        if self.new_columns == "add":
            return []
        new = self.unsettled(columns)
        hid_before = self.earlier.hidden.intersection(self.earlier.seen)
        if not new or self.new_columns == "hold" or hid_before or self.covered(self.hidden, columns):
            return new
        if self.earlier.held:  # a held column may be a hidden one that was renamed, and a new one its copy
            return new
        suspect = self.covered(self.hidden_elsewhere, new)
        return [column for column in new if column in suspect]

    def unsettled(self, columns: Collection[str]) -> list[str]:
        """The columns that earlier loads did not have, and that the author has not named. A first load has none."""
        seen = {name.lower() for name in self.earlier.seen}
        new = [column for column in columns if column.lower() not in seen and not column.startswith(_OWN_PREFIX)]
        if not (seen and new):
            return []
        named = self.covered([*self.hidden, *self.rename, *self.types, *self.allowed], columns)
        return [column for column in new if column not in named and not self._is_in_new_table(column, seen)]

    def _is_in_new_table(self, column: str, seen: Collection[str]) -> bool:
        """Whether the column belongs to a child table without earlier columns.

        As in a first load, it is then not held.
        """
        table = column.rpartition(".")[0]
        return table in self.child_tables and not any(name.rpartition(".")[0] == table.lower() for name in seen)

    def hides(self, column: str) -> bool:
        return bool(self.covered(self.hidden, [column]))

    def may_hide(self, field: str) -> bool:
        """Whether a rule may hide a field of this name, at any depth of a record."""
        if self.hides(field):
            return True
        ending = f"{self.separator}{field}".lower()
        if self.separator and any(name.lower().endswith(ending) for name in self.hidden):
            return True
        return any(paths.names(name.rpartition(".")[2], field, None) for name in self.hidden)

    def treatments(self, columns: Collection[str]) -> dict[str, Treatment]:
        """What the rules do to each of these source columns."""
        names: dict[str, str | None] = {column: snake_case(column) if self.naming else column for column in columns}
        names |= {column: new for old, new in self.rename.items() for column in self._matching(old, columns)}
        types = {column: type_ for name, type_ in self.types.items() for column in self.find(name, columns)}
        patterns_first = sorted(self.mask, key=is_pattern, reverse=True)  # so that a column's own name wins
        masks = {column: self.mask[name] for name in patterns_first for column in self.find_hidden(name, columns)}
        left_out = self.left_out(columns)

        def treatment_of(column: str) -> Treatment:
            if column in left_out:
                return Treatment(None)
            return Treatment(names[column], masks.get(column), types.get(column, self.default_type))

        return {column: treatment_of(column) for column in columns}

    def treatments_within(
        self, path: str, fields: Collection[str], others: Collection[str] = ()
    ) -> dict[str, Treatment]:
        """What the rules do to the columns of the child table at this path. ``others`` are the read's other columns."""
        places = {name: f"{path}.{name}" for name in fields}
        every = self.treatments(dict.fromkeys([*others, *places.values()]))
        renamed = {place for old in self.rename for place in self._matching(old, places.values())}
        treatments = {}
        for name, place in places.items():
            treatments[name] = every[place]
            if every[place].name and place not in renamed:
                treatments[name] = replace(every[place], name=snake_case(name) if self.naming else name)
        return treatments

    def unmatched(self, columns: Collection[str], earlier: Collection[str]) -> list[tuple[str, str]]:
        """The rules that match no column, as pairs of the option and the name in it.

        :param earlier: Columns that the source once had. They satisfy ``rename`` and ``types``, but not ``mask`` or
            ``exclude_columns``, because the values may now be arriving under another name.
        """
        if self.of_records:  # these records may just lack an object or a list that earlier ones had
            columns = [*columns, *(name for name in (*self.earlier.seen, *self.earlier.held) if "." in name)]
        ever = {*columns, *earlier}
        missing = [("exclude_columns", name) for name in self.exclude_columns if not self.find_hidden(name, columns)]
        missing += [("mask", name) for name in self.mask if not self.find_hidden(name, columns)]
        missing += [("rename", name) for name in self.rename if not self._matching(name, ever)]
        missing += [("types", name) for name in self.types if not self.find(name, ever)]
        return [(rule, name) for rule, name in missing if name not in self.optional and not self._was_renamed(name)]

    def _was_renamed(self, name: str) -> bool:
        return bool(self.find_hidden(name, self.explained))
