"""JSON Lines and JSON. Numbers stay as they were written, so that none is rounded."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.sources.cells import Digits, to_json
from airflow_incload.sources.files.content import LONGEST_RECORD, Content
from airflow_incload.sources.files.piece import BrokenLine, Piece, Written, check_width

_SPACE = re.compile(r"\s*")
_CELLS_IN_A_PIECE = 200_000
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder(parse_float=Digits, parse_int=Digits, parse_constant=Digits)


def read_lines(content: Content) -> Iterator[Piece]:
    records = _Records(content.file.name, "line")
    for block in content.lines():
        end = len(block)
        content.decode(block)
        for number, line in enumerate(block.splitlines(keepends=True), content.line):
            if not (text := line.decode().strip()):
                continue
            try:
                records.add(number, _DECODER.decode(text), text)
            except (ValueError, RecursionError) as error:
                if not line.endswith((b"\n", b"\r")) and content.may_grow:
                    end -= len(line)
                else:
                    records.broken.append(BrokenLine(number, f"is not JSON: {getattr(error, 'msg', 'too deep')}", text))
            if records.full:
                yield records.piece()
        content.take(end)
    yield records.piece()


def read_document(content: Content) -> Iterator[Piece]:
    records = _Records(content.file.name, "record")
    for number, (value, text) in enumerate(_Document(content).records(), 1):
        records.add(number, value, text)
        if records.full:
            yield records.piece()
    yield records.piece()


class _Records:
    """Gathers records into pieces."""

    def __init__(self, file: str, unit: str) -> None:
        self.file, self.unit = file, unit
        self._clear()

    def _clear(self) -> None:
        self.broken: list[BrokenLine] = []
        self._good: list[dict[str, Any]] = []
        self._numbers: list[int] = []
        self._names: set[str] = set()
        self._size = 0

    @property
    def full(self) -> bool:
        cells = len(self._good) * len(self._names) + len(self.broken)
        return self._size >= CHUNK_BYTES or cells >= _CELLS_IN_A_PIECE

    def add(self, number: int, value: Any, text: str) -> None:
        self._size += len(text)
        if not isinstance(value, dict):
            self.broken.append(BrokenLine(number, "is not a JSON object", text))
        elif "\\u" in text and _SURROGATE.search(text) and re.search("[\ud800-\udfff]", to_json(value)):
            self.broken.append(BrokenLine(number, "has half of a surrogate pair, which is no character", text))
        else:
            self._good.append(value)
            self._numbers.append(number)
            self._names.update(value)

    def piece(self) -> Piece:
        check_width(self.file, len(self._names))
        records, columns, forms, omitted = self._good, {}, {}, {}
        if len({name.lower() for name in self._names}) < len(self._names):
            records = self._in_one_case(records)
        names = dict.fromkeys(chain.from_iterable(records))
        ragged = any(len(record) < len(names) for record in records)
        for name in names:
            columns[name], forms[name] = _column([record.get(name) for record in records])
            if ragged and any(lacking := [name not in record for record in records]):
                omitted[name] = pa.array(lacking)
        piece = Piece(pa.array(self._numbers, pa.int64()), columns, forms, omitted, self.broken, self.unit)
        self._clear()
        return piece

    def _in_one_case(self, records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        spellings: dict[str, str] = {}
        normalised, numbers, self._numbers = [], self._numbers, []
        for number, record in zip(numbers, records, strict=True):
            fields = {spellings.setdefault(name.lower(), name): value for name, value in record.items()}
            if len(fields) < len(record):
                self.broken.append(
                    BrokenLine(number, "has two fields whose names differ only by case", to_json(record))
                )
            else:
                normalised.append(fields)
                self._numbers.append(number)
        return normalised


def _column(values: list[Any]) -> tuple[pa.Array, Written | ColumnType]:
    classes = set(map(type, values)) - {type(None)}
    if classes & {dict, list}:
        return pa.array([None if v is None else to_json(v) for v in values], pa.string()), ColumnType(Kind.JSON)
    if bool in classes:
        values = [str(value).lower() if isinstance(value, bool) else value for value in values]
    form = Written.NUMBERS if Digits in classes else Written.STRINGS if classes == {str} else Written.UNTOLD
    return pa.array(values, pa.string()), form


class _Document:
    """Walks a document of any size down to its records, and decodes those one at a time."""

    def __init__(self, content: Content) -> None:
        self.content, self._texts = content, content.texts()
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[Any, str]]:
        path = self.content.options.records
        while self._peek():  # some writers put one document after another
            yield from self._descend(path.split(".") if path else [])

    def _descend(self, path: list[str]) -> Iterator[tuple[Any, str]]:
        if not path:
            yield from (self._value() for _ in self._members("[]")) if self._peek() == "[" else [self._value()]
            return
        names = []
        for _ in self._members("{}") if self._peek() == "{" else ():
            names.append(name := self._value()[0])
            self._expect(":")
            if name == path[0]:
                yield from self._descend(path[1:])
            else:
                self._value()
        if path[0] not in names:
            raise ConfigError(
                f"records is {self.content.options.records!r}, but {self.content.file.name} has no {path[0]} there. "
                f"It has: {', '.join(map(str, names[:20])) or 'no named fields'}."
            )

    def _members(self, brackets: str) -> Iterator[None]:
        """Stops at the start of each, for the caller to read it."""
        self._expect(brackets[0])
        while self._peek() != brackets[1]:
            yield
            if self._peek() != brackets[1]:
                self._expect(",")
        self._at += 1

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._malformed(f"Expecting {character!r}", self._at)
        self._at += 1

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._malformed("It is nested too deeply", self._at) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_short and self._more()):
                    raise self._malformed(error.msg, error.pos) from None
                continue
            if end < len(self._text) - 2 or not self._more():  # a number may go on in the next block
                text, self._at = self._text[self._at : end], end
                return value, text

    def _more(self) -> bool:
        if len(self._text) - self._at > LONGEST_RECORD:
            raise self.content.too_long()
        if (text := next(self._texts, None)) is None:
            return False
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + text, 0
        return True

    def _malformed(self, reason: str, at: int) -> Exception:
        line = self._line + self._text.count("\n", 0, at)
        return self.content.file.unreadable("JSON", f"line {line}: {reason}")
