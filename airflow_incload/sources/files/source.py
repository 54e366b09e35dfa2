"""A source of files, as a DAG author declares it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, Unpack
from zoneinfo import available_timezones

from airflow_incload.core.arguments import check_choice, names
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.ports import Reader
from airflow_incload.core.reading import OnRewrite
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.services import Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.column_rules.source import RuleArguments, RuledSource, takes_column_rules
from airflow_incload.sources.files.options import (
    FileOrder,
    Options,
    Selection,
    parse_delimiter,
    parse_encoding,
    parse_escape,
    parse_format,
)
from airflow_incload.sources.flatten import Flatten, FlattenOption
from airflow_incload.sources.nesting import parse_child_tables

_CREDENTIAL = re.compile(r"://[^/:@{]*:([^/]+)@|://[^?]*\?([\w-]+=.*)", re.DOTALL)


class FileSource(RuledSource):
    """The files that match a glob. Each is loaded once, and again when it changes.

    :param path: A file, a folder or a glob, on a disk or in an object store: ``s3://drop/orders/**/*.csv.gz``. It may
        hold no password or signed query.
    :param conn_id: The Airflow connection of the object store.
    :param format: ``csv``, ``tsv``, ``jsonl``, ``json``, ``parquet`` or ``excel``. By default each file's suffix
        decides.
    :param cursor: The column that orders the versions of a key. It does not decide which rows are new. By default they
        are ordered by file name, then by line.
    :param file_order: Which file's row wins without a ``cursor``. With ``name`` it is the later name's, even if a file
        arrives late. With ``arrival``, a run's files win over those of earlier runs, as suits random names.
    :param on_rewrite: What an append does with a rewritten file. ``replace`` replaces the file's rows, ``append`` adds
        them all, and ``add_new`` adds those that the table lacks. By default it stops if only some old rows remain.
    :param initial_value: Rows whose cursor is below this are left out.
    :param file_column: Add a column of this name, with the name of each row's file.
    :param encoding: The encoding of text files, such as ``cp1252``. The default also reads UTF-16 and UTF-32.
    :param delimiter: The character between the fields of a CSV file. By default it is whichever fits of comma,
        semicolon, vertical bar, tab, tilde, caret and Ctrl-A.
    :param escape: The character that protects a quote, a delimiter or a line break in a CSV value. Spark and MySQL
        write a backslash.
    :param header: The header's line, counted from 1, or a list of names for files without one. By default it is found
        below any title.
    :param footer: How many rows at the end of each file to leave out, not counting blank ones. By default totals and
        remarks are recognised.
    :param decimal: ``"."`` or ``","``, for files whose numbers do not show which it is.
    :param day_first: Whether 01/02/2024 is in February, for files whose dates do not show it.
    :param year_first: Whether 24/03/15 is in 2024.
    :param earliest_year: The first year that two digits may mean. With 1930, 55 is 1955 and 29 is 2029. By default they
        may mean 1969 to next year.
    :param timezone: The zone of times that have no offset, which then load as ``timestamptz``.
    :param null_values: Text that stands for NULL in every column.
    :param sheet: The name of an Excel sheet. By default it is the first visible one that holds a table.
    :param records: The path to a JSON document's list of records, such as ``data.orders``. ``"."`` loads an
        object that holds such a list as one record.
    :param flatten: How many levels of nested JSON objects become columns, or True for all.
    :param child_tables: Fields whose lists become tables of their own, such as ``["line_items"]``. A path such as
        ``line_items.discounts`` leads to a list inside another, or inside an object.
    """

    template_fields = (
        *("path", "conn_id", "format", "cursor", "initial_value"),
        *("encoding", "delimiter", "timezone", "sheet", "records"),
    )

    @takes_column_rules
    def __init__(
        self,
        *,
        path: str | os.PathLike[str],
        conn_id: str | None = None,
        format: str | None = None,
        cursor: str | None = None,
        file_order: FileOrder = "name",
        on_rewrite: OnRewrite | None = None,
        initial_value: Any = None,
        file_column: str | None = None,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        escape: str | None = None,
        header: int | Sequence[str] | None = None,
        footer: int | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        year_first: bool | None = None,
        earliest_year: int | None = None,
        timezone: str | None = None,
        null_values: Sequence[str] | None = None,
        sheet: str | None = None,
        records: str | None = None,
        flatten: FlattenOption = None,
        child_tables: Sequence[str] | None = None,
        **rules: Unpack[RuleArguments],
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path).strip():
            raise ConfigError("FileSource needs a path, such as /data/orders/*.csv or s3://drop/orders/*.csv.")
        if initial_value is not None and cursor is None:
            raise ConfigError("initial_value is a value of the cursor, but no cursor is set.")
        check_choice("file_order", file_order, FileOrder)
        if on_rewrite is not None:
            check_choice("on_rewrite", on_rewrite, OnRewrite)
        self.path = str(path)
        self.conn_id = conn_id
        self.format = format
        self.cursor = cursor
        self.file_order = file_order
        self.on_rewrite = on_rewrite
        self.initial_value = initial_value
        self.file_column = file_column
        self.encoding = encoding
        self.delimiter = delimiter
        self.escape = escape
        self.header = header
        self.footer = footer
        self.decimal = decimal
        self.day_first = day_first
        self.year_first = year_first
        self.earliest_year = earliest_year
        self.timezone = timezone
        self.null_values = names(null_values)
        self.sheet = sheet
        self.records = records
        self.flatten = flatten
        self.child_tables = parse_child_tables(child_tables)
        self._set_rules(rules)

    @property
    def location(self) -> str:
        """The path in a normal form, for the ledger and for messages."""
        if self._secrets_in_path():
            raise ConfigError("path holds a password or a signed query. Keep those in a connection, and set conn_id.")
        local = self.path.removeprefix("file://") if self.path.startswith("file:///") else self.path
        # Links are not followed: pointing one at another folder starts no new stream.
        return local if "://" in local else os.path.abspath(os.path.expanduser(local))  # noqa: PTH100, PTH111

    def identity(self) -> Identity:
        label = "/".join(self.location.rstrip("/").split("/")[-2:])
        part = self.sheet or self.records
        fragment = f"#{part}" if part else ""
        return Identity(label, f"{self.conn_id or ''}/{self.location}{fragment}")

    def dataset(self, services: Services) -> Dataset:
        scheme, _, rest = self.location.rpartition("://")
        if not scheme:
            return Dataset("file", rest)
        authority, _, key = rest.partition("/")
        host = authority.rpartition("@")[2]
        return Dataset(f"{scheme}://{host}", key)

    def column_rules(self) -> ColumnRules:
        flatten = Flatten.of(self.flatten)
        return replace(super().column_rules(), of_records=True, separator=flatten.separator if flatten else None)

    def secrets(self) -> list[str]:
        return [*self._secrets_in_path(), *super().secrets()]

    def _secrets_in_path(self) -> list[str]:
        return [secret for groups in _CREDENTIAL.findall(self.path) for secret in groups if secret]

    @contextmanager
    def open(self, run: Run) -> Iterator[Reader]:
        from airflow_incload.sources.files.reader import FileReader

        selection = Selection(
            self.location, self.conn_id, self.cursor, self.initial_value, self.on_rewrite, self.file_order
        )
        options = replace(self._options(), child_tables=self.child_tables, mask_key=self._key(run))
        yield self._with_rules(FileReader(selection, options, run), run)

    def _options(self) -> Options:
        """The checked options. The constructor cannot check them, because their templates are not rendered yet."""
        check_choice("decimal", self.decimal, Literal[".", ",", None])
        check_choice("day_first", self.day_first, Literal[True, False, None])
        check_choice("year_first", self.year_first, Literal[True, False, None])
        if self.timezone and self.timezone not in available_timezones():
            raise ConfigError(
                f"timezone is {self.timezone!r}, which is not a time zone such as 'UTC' or 'Europe/Paris'."
            )
        if self.earliest_year not in (None, *range(1000, 9900)):
            raise ConfigError(f"earliest_year is {self.earliest_year!r}. Give a year of four digits, such as 1930.")
        header = self.header
        if isinstance(header, str | bool) or (isinstance(header, int) and header < 1):
            raise ConfigError(f"header is {header!r}. Give its line, counted from 1, or a list of the columns' names.")
        if self.footer is not None and (type(self.footer) is not int or self.footer < 0):
            raise ConfigError(f"footer is {self.footer!r}. Give the number of rows to leave out at each file's end.")
        return Options(
            format=parse_format(self.format),
            encoding=parse_encoding(self.encoding),
            delimiter=parse_delimiter(self.delimiter),
            escape=parse_escape(self.escape, self.delimiter),
            footer=self.footer,
            header_line=header if isinstance(header, int) else None,
            column_names=() if isinstance(header, int) else tuple(map(str, header or ())),
            columns=self.column_rules(),
            decimal=self.decimal,
            day_first=self.day_first,
            year_first=self.year_first,
            earliest_year=self.earliest_year,
            timezone=self.timezone,
            null_values=tuple(map(str, self.null_values)),
            file_column=self.file_column,
            sheet=None if self.sheet is None else str(self.sheet),
            records=self.records,
            flatten=Flatten.of(self.flatten),
        )

    def shown(self) -> dict[str, Any]:
        path = self.path
        for secret in self._secrets_in_path():
            path = path.replace(secret, MASK)
        return {**super().shown(), "path": path}
