"""The arguments for column rules, which every source takes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from types import MappingProxyType
from typing import Any, ParamSpec, Self, TypedDict

from airflow_incload.core.arguments import check_choice, mapping, names
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.naming import Naming
from airflow_incload.core.ports import Reader, Source
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.treatments import Mask, Treatments, WhenNew
from airflow_incload.sources.column_rules.rules import ColumnRules, parse_type

SHORTEST_KEY = 16
RULE_MAPPINGS = ("rename", "types", "mask")
_NONE: Mapping[str, Any] = MappingProxyType({})
_NEW_KEY = f"Use at least {SHORTEST_KEY} random characters, such as those of `openssl rand -hex 32`."
P = ParamSpec("P")


class RuleArguments(TypedDict, total=False):
    """The column rules as a source's constructor takes them. ``RuledSource`` explains each."""

    exclude_columns: Sequence[str] | None
    rename: Mapping[str, str] | None
    types: Mapping[str, str] | str | None
    mask: Mapping[str, Mask] | None
    naming: Naming | None
    mask_key: str | None
    mask_conn_id: str | None
    optional_columns: Sequence[str] | None
    new_columns: WhenNew | None
    allow_columns: Sequence[str] | None


def takes_column_rules(init: Callable[P, None]) -> Callable[P, None]:
    """Make a constructor that ends in ``**rules`` act as if it named each of the ``RuleArguments``.

    Its signature then lists them, which the reference, pipeline files and stored declarations rely on, and it refuses
    any other argument.
    """
    written = inspect.signature(init)
    *own, _rules = written.parameters.values()
    rules = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint.__forward_arg__)
        for name, hint in RuleArguments.__annotations__.items()
    ]
    signature = written.replace(parameters=[*own, *rules])

    @wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in kwargs:
            if name not in signature.parameters:
                raise TypeError(f"{init.__qualname__}() got an unexpected keyword argument {name!r}")
        init(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


class RuledSource(Source):
    """A source that takes column rules. A rule names a column as the source does, or as ``rename`` or ``naming`` does.

    :param exclude_columns: Columns to leave out. Here and in ``mask``, a name may be a pattern such as ``*email*`` or,
        in records, a path such as ``billing.email``.
    :param rename: New names, such as ``{"e_mail": "email"}``.
    :param types: Types for columns, such as ``{"zip": "text"}``, or one type for all: ``text``, ``integer``,
        ``decimal``, ``decimal(12,2)``, ``float``, ``boolean``, ``date``, ``time``, ``timestamp``, ``timestamptz``,
        ``uuid`` or ``json``.
    :param mask: For each column to mask, ``"hash"`` or ``"redact"``. The first stores a keyed hash, on which tables can
        still be joined, and the second stores ``***``.
    :param naming: ``"snake_case"`` turns ``InvoiceLineID`` and ``Invoice line-ID`` into ``invoice_line_id``. ``rename``
        takes precedence.
    :param mask_key: The secret key of ``hash`` masks. It is not templated.
    :param mask_conn_id: An Airflow connection whose password is that key, in place of ``mask_key``.
    :param optional_columns: Columns that a rule names but that the source may lack.
    :param new_columns: ``"hold"`` leaves out a column that the source gains, until a rule or ``allow_columns`` names
        it. ``"add"`` copies it. By default it is held if the source hides any column.
    :param allow_columns: New columns to copy as they are.
    """

    cursor: str | None

    # These defaults apply to a custom source whose constructor takes no rules.
    exclude_columns: Sequence[str] = ()
    rename: Mapping[str, str] = _NONE
    types: Mapping[str, str] | str = _NONE
    mask: Mapping[str, Mask] = _NONE
    naming: Naming | None = None
    mask_key: str | None = None
    mask_conn_id: str | None = None
    optional_columns: Sequence[str] = ()
    new_columns: WhenNew | None = None
    allow_columns: Sequence[str] = ()

    hidden_elsewhere: Sequence[str] = ()
    """Set by a pipeline: the names that it hides in any of its tables."""
    _earlier = Treatments()
    _earlier_table: SourceTable | None = None

    def _set_rules(self, rules: RuleArguments) -> None:
        types = rules.get("types")
        self.exclude_columns = list(map(str, names(rules.get("exclude_columns"))))
        self.rename = mapping(rules.get("rename"), "rename")
        self.types = types if isinstance(types, str) else mapping(types, "types")
        self.mask = mapping(rules.get("mask"), "mask")
        self.naming = rules.get("naming")
        self.mask_key = rules.get("mask_key")
        self.mask_conn_id = rules.get("mask_conn_id")
        self.optional_columns = names(rules.get("optional_columns"))
        self.new_columns = rules.get("new_columns")
        self.allow_columns = list(map(str, names(rules.get("allow_columns"))))
        self._check_rules()

    def after(self, earlier: Treatments, table: SourceTable | None = None) -> Self:
        """A copy of the source that knows the columns of earlier loads, and so can tell which are new or renamed."""
        source = copy.copy(self)
        source._earlier = earlier
        source._earlier_table = table
        return source

    def _check_rules(self) -> None:
        if self.new_columns is not None:
            check_choice("new_columns", self.new_columns, WhenNew)
        if self.naming is not None:
            check_choice("naming", self.naming, Naming)
        for name, mask in self.mask.items():
            check_choice(f"The mask of {name}", mask, Mask)
        for old, new in self.rename.items():
            is_name = isinstance(new, str) and new.strip()
            if not is_name or new.lower().startswith("_incload_"):
                raise ConfigError(f"rename gives {old} the name {new!r}. Give one that does not start with _incload_.")
        if self.mask_key is not None and self.mask_conn_id is not None:
            raise ConfigError("Give mask_key or mask_conn_id, and not both.")
        if "hash" in self.column_rules().mask.values() and not self.mask_conn_id:
            if not self.mask_key:
                raise ConfigError(f"The mask hash needs a secret, in mask_key or mask_conn_id. {_NEW_KEY}")
            if _checked_key(self.mask_key, "mask_key").startswith((b"{{", b"${")):
                raise ConfigError("mask_key is not templated. Put the secret in a connection, and set mask_conn_id.")

    def column_rules(self) -> ColumnRules:
        by_name = {} if isinstance(self.types, str) else self.types
        return ColumnRules(
            exclude_columns=self.exclude_columns,
            rename=self.rename,
            types={name: parse_type(str(text)) for name, text in by_name.items()},
            default_type=parse_type(self.types) if isinstance(self.types, str) else None,
            mask=self.mask,
            naming=self.naming,
            optional=self.optional_columns,
            allow_columns=self.allow_columns,
            new_columns=self.new_columns,
            hidden_elsewhere=self.hidden_elsewhere,
            earlier=self._earlier,
            earlier_table=self._earlier_table,
            cursor=self.cursor,
            child_tables=self.child_tables,
            key=self._key,
            key_conn_id=self.mask_conn_id,
        )

    def _with_rules(
        self, reader: Reader, run: Run, columns: Collection[str] | None = None, rules: ColumnRules | None = None
    ) -> Reader:
        """Wrap the reader so that it applies the rules. ``columns`` are all of the source's, if known before a read."""
        if rules is None:
            rules = self.column_rules()
        if not rules:
            return reader
        from airflow_incload.sources.column_rules.reader import RuledReader

        return RuledReader(reader, rules, self._key(run), self.identity().label, self.cursor, columns)

    def _key(self, run: Run) -> bytes:
        if "hash" not in self.mask.values():
            return b""
        if self.mask_conn_id:
            password = run.services.connection(self.mask_conn_id).password
            return _checked_key(password, f"The password of the connection {self.mask_conn_id}, which is the mask key,")
        return _checked_key(self.mask_key, "mask_key")

    def secrets(self) -> list[str]:
        return [self.mask_key] if self.mask_key else []

    def shown(self) -> dict[str, Any]:
        shown = super().shown()
        if self.mask_key:
            return shown | {"mask_key": MASK}
        return shown


def _checked_key(key: object, what: str) -> bytes:
    if not isinstance(key, str) or len(key) < SHORTEST_KEY:
        raise ConfigError(f"{what} is too short, and whoever guesses it can undo the hashes. {_NEW_KEY}")
    return key.encode()
