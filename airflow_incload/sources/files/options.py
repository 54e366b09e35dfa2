"""A file source's options, checked once their templates are rendered."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.reading import OnRewrite
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.flatten import Flatten
from airflow_incload.sources.inference.rules import Conventions

Format = Literal["csv", "tsv", "jsonl", "json", "parquet", "excel"]
FileOrder = Literal["name", "arrival"]

_SYNONYMS = {"txt": "csv", "psv": "csv", "tab": "tsv", "ndjson": "jsonl", "xlsx": "excel", "xlsm": "excel"}
_FORMATS = {**{name: name for name in ("csv", "tsv", "jsonl", "json", "parquet")}, **_SYNONYMS}


@dataclass(frozen=True)
class Selection:
    """Which files to read, and which of their rows."""

    location: str
    conn_id: str | None
    cursor: str | None
    initial_value: Any
    on_rewrite: OnRewrite | None
    file_order: FileOrder


@dataclass(frozen=True, kw_only=True)
class Options(Conventions):
    """How to read a file."""

    format: str | None
    encoding: str
    delimiter: str | None
    escape: str | None
    header_line: int | None
    footer: int | None
    column_names: tuple[str, ...]
    file_column: str | None
    sheet: str | None
    records: str | None
    flatten: Flatten | None
    columns: ColumnRules
    child_tables: Sequence[str] = ()
    mask_key: bytes = field(default=b"", repr=False)
    known_names: frozenset[str] = frozenset()
    """The columns of earlier loads, in lower case. A row that has these names is the header."""

    def format_of(self, name: str) -> str:
        """The ``format`` option, or else the file's last known suffix, as in ``orders.jsonl.1.gz``."""
        if self.format:
            return self.format
        base_name = name.lower().rpartition("/")[2]
        _stem, *suffixes = base_name.split(".")
        for suffix in reversed(suffixes):
            if suffix in _FORMATS:
                return _FORMATS[suffix]
        if name.lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
            raise ConfigError(f"{name}: this kind of workbook cannot be read. Save it as .xlsx, or narrow path.")
        raise ConfigError(
            f"{name}: its suffix is none of .csv, .tsv, .jsonl, .json, .parquet and .xlsx. "
            "Set format, or narrow path to leave this file out."
        )


def parse_format(text: str | None) -> str | None:
    format_ = text and _SYNONYMS.get(text.lower(), text.lower())
    if format_:
        check_choice("format", format_, Format)
    return format_


def parse_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ConfigError(
            f"encoding is {name!r}, which is unknown. Give one such as 'utf-8', 'cp1252' or 'utf-16'."
        ) from None
    return codecs.lookup(name).name.removesuffix("-sig")


def parse_escape(escape: str | None, delimiter: str | None) -> str | None:
    if escape is None or escape == '"':  # a doubled quote is always read as one
        return None
    if len(escape) != 1 or not escape.isascii() or escape in f"\r\n\0,;|\t{delimiter or ''}":
        raise ConfigError(
            f"escape is {escape!r}. Give one ASCII character other than a delimiter, such as a backslash."
        )
    return escape


def parse_delimiter(text: str | None) -> str | None:
    delimiter = "\t" if text == r"\t" else text
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise ConfigError(f"delimiter is {text!r}. Give one ASCII character, such as ';'.")
    return delimiter
