"""JSON Lines and JSON. Numbers stay as they were written, so that none is rounded."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.sources.cells import Digits, json_constant
from airflow_incload.sources.files.content import LONGEST_RECORD, Content
from airflow_incload.sources.flatten import Flattener
from airflow_incload.sources.records import Broken, Records

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder(parse_float=Digits, parse_int=Digits, parse_constant=json_constant)


def read(content: Content, records: Records, flatten: Flattener | None) -> None:
    by_line = content.format == "jsonl"
    place = f"{content.file.name} {'line' if by_line else 'record'}"
    for number, (value, text) in _lines(content) if by_line else enumerate(_Document(content).records(), 1):
        if isinstance(value, dict):
            record, may_be_malformed = flatten(value) if flatten else value, "\\u" in text and _SURROGATE.search(text)
            records.add_parsed(record, f"{place} {number}", len(text), may_be_malformed=bool(may_be_malformed))
        else:
            broken = value if isinstance(value, Broken) else Broken("is not a JSON object", text)
            records.add(broken, f"{place} {number}")


def _lines(content: Content) -> Iterator[tuple[int, tuple[Any, str]]]:
    for block in content.lines():
        end = len(block)
        for number, line in enumerate(block.splitlines(keepends=True), content.line):
            if not (text := line.decode().strip()):
                continue
            try:
                value = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                if not line.endswith((b"\n", b"\r")) and content.may_grow:
                    end -= len(line)
                    break
                value = Broken(f"is not JSON: {getattr(error, 'msg', 'too deep')}", text)
            yield number, (value, text)
        content.take(end)


class _Document:
    """Streams a JSON document of any size, and decodes its records one at a time."""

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
