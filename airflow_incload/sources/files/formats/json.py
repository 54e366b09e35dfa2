"""JSON Lines and JSON. Numbers stay as they were written, so that none is rounded."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.sources.cells import DECODER
from airflow_incload.sources.files.content import LONGEST_RECORD, Content
from airflow_incload.sources.files.formats.wrapper import wrapped_lists
from airflow_incload.sources.flatten import Flattener
from airflow_incload.sources.json_limits import MOST_VALUES, TOO_DEEP, excess
from airflow_incload.sources.nesting import lifted
from airflow_incload.sources.records import Broken, Records

_TOP = "."
"""The value of ``records`` that stands for the whole document."""
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read(content: Content, records: Records, flatten: Flattener | None) -> None:
    by_line = content.format == "jsonl"
    place = f"{content.file.name} {'line' if by_line else 'record'}"
    numbered = _lines(content) if by_line else enumerate(_Document(content, records).records(), 1)
    for number, (value, text) in numbered:
        if isinstance(value, dict):
            record = lifted(value, records.lists)
            record = flatten(record) if flatten else record
            may_be_malformed = "\\u" in text and _SURROGATE.search(text)
            records.add_parsed(record, f"{place} {number}", len(text), may_be_malformed=bool(may_be_malformed))
        else:
            broken = value if isinstance(value, Broken) else Broken("is not a JSON object", text)
            records.add(broken, f"{place} {number}")


def _lines(content: Content) -> Iterator[tuple[int, tuple[Any, str]]]:
    blank = 0
    for block in content.lines():
        end = len(block)
        if block.isspace():
            blank = _checked_blank(content, blank + end)
            content.take(end)
            continue
        blank = 0
        for number, line in enumerate(block.splitlines(keepends=True), content.line):
            if not (text := line.decode().strip()):
                continue
            try:
                value = _decoded(text, content, number)
            except json.JSONDecodeError as error:
                if not line.endswith((b"\n", b"\r")) and content.may_grow:
                    end -= len(line)
                    break
                value = Broken(f"is not JSON: {error.msg}", text)
            yield number, (value, text)
        content.take(end)


def _decoded(text: str, content: Content, line: int) -> Any:
    problem = excess(text)
    if problem is None:
        return DECODER.decode(text)
    if problem == TOO_DEEP:
        return Broken(problem, text)
    raise _over_a_limit(content, line, problem)


def _over_a_limit(content: Content, line: int, problem: str) -> DataError:
    return DataError(
        f"{content.file.name} line {line}: a record {problem}. If it holds the list of all records, set records to "
        "that list's path and format to json. Otherwise split it; nothing was loaded."
    )


def _checked_blank(content: Content, size: int) -> int:
    if size > LONGEST_RECORD:
        raise DataError(
            f"{content.file.name} has over {LONGEST_RECORD // 2**20} MiB of blank space in a row. Fix the file, or "
            "narrow path to leave it out; nothing was loaded."
        )
    return size


class _Document:
    """Streams a JSON document of any size, and decodes its records one at a time."""

    def __init__(self, content: Content, earlier: Records) -> None:
        self.content = content
        self._earlier = earlier
        self._texts = content.texts()
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[tuple[Any, str]]:
        path = self.content.options.records
        if not path and self._peek() == "{":
            first = self._value()
            if not self._peek():
                self._check_is_record(first[0])
            yield first
        steps = path.split(".") if path and path != _TOP else []
        while self._peek():  # some writers put one document after another
            yield from self._descend(steps)

    def _check_is_record(self, document: dict[str, Any]) -> None:
        options = self.content.options
        named = [*options.child_tables, *(options.columns.types or ()), *self._earlier.names_so_far]
        known = {*options.known_names, *(name.lower() for name in named)}
        separator = options.flatten.separator if options.flatten else "."
        known |= {name.partition(mark)[0] for name in known for mark in (".", separator)}
        keys = {name.lower() for name in self.content.needed_columns}
        if paths := wrapped_lists(document, known, keys):
            example = "" if options.columns.hidden else f", such as {paths[0]!r}"
            raise DataError(
                f"{self.content.file.name} may be one record, or an object around a list of records. Set records to "
                f"the list's path{example}, or to {_TOP!r} to load the object as one row; nothing was loaded."
            )

    def _descend(self, path: list[str]) -> Iterator[tuple[Any, str]]:
        if not path:
            if self._peek() == "[":
                yield from (self._value() for _ in self._members("[]"))
            else:
                yield self._value()
            return
        names = []
        members = self._members("{}") if self._peek() == "{" else ()
        for _ in members:
            name, _text = self._value()
            names.append(name)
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
        """Yield at the start of each member of an array or object. The caller must read the member."""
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
        blank = 0
        while True:
            if space := _SPACE.match(self._text, self._at):
                blank = _checked_blank(self.content, blank + space.end() - self._at)
                self._at = space.end()
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise _over_a_limit(self.content, self._line_of(self._at), TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_short and self._more_of_value()):
                    raise self._malformed(error.msg, error.pos) from None
                continue
            if end < len(self._text) - 2 or not self._more():  # a number may go on in the next block
                text = self._text[self._at : end]
                self._check_limits(text)
                self._at = end
                return value, text

    def _check_limits(self, text: str) -> None:
        if problem := excess(text):
            raise _over_a_limit(self.content, self._line_of(self._at), problem)

    def _more_of_value(self) -> bool:
        """Read more text for an unfinished value.

        Each try parses it from its start, so the text grows by half each time.
        """
        unfinished = self._text[self._at :]
        self._check_limits(unfinished)
        wanted = len(unfinished) + min(len(unfinished) // 2, 2 * MOST_VALUES)
        if not self._more():
            return False
        while len(self._text) < min(wanted, LONGEST_RECORD) and self._more():
            pass
        return True

    def _more(self) -> bool:
        if len(self._text) - self._at > LONGEST_RECORD:
            raise self.content.too_long()
        if (text := next(self._texts, None)) is None:
            return False
        self._line += self._text.count("\n", 0, self._at)
        self._text = self._text[self._at :] + text
        self._at = 0
        return True

    def _malformed(self, reason: str, at: int) -> Exception:
        return self.content.file.unreadable("JSON", f"line {self._line_of(at)}: {reason}")

    def _line_of(self, at: int) -> int:
        return self._line + self._text.count("\n", 0, at)
