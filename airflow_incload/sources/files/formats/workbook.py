"""Streams the cells of an .xlsx workbook, in transitional or in Strict Open XML, within limits on its expanded size.

openpyxl reads neither Strict files nor a formula without a result, and is several times slower. calamine holds a whole
sheet in memory, however sparse, and does not tell a cell's number format.
"""

from __future__ import annotations

import posixpath
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser
from xml.parsers import expat
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from airflow_incload.core.errors import DataError
from airflow_incload.sources.files.content import Content

MOST_EXPANSION = 100
"""The limit on a workbook's XML, as a multiple of the file's size. Real workbooks expand about ten times."""
ALWAYS_ALLOWED_XML = 64 * 2**20
MOST_SHARED_STRINGS = 512 * 2**20
"""The limit on shared strings, in bytes of XML. They are kept in memory, where they take less space than that."""
LONGEST_ROW = 8 * 2**20
_DEEPEST = 64
_FEED_BYTES = 2**14
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")
"""Excel's escape for a control character, or for an underscore that would look like the start of an escape."""


class Sheet(NamedTuple):
    title: str
    is_visible: bool
    part: str


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text) if "_x" in text else text


def text_of(string: Element) -> str:
    """The text of a shared or inline string. Its formatted runs are joined, and phonetic guides are left out."""
    pieces = []
    for child in string:
        if child.tag.endswith("}t"):
            pieces.append(child.text or "")
        elif child.tag.endswith("}r"):
            pieces += (part.text or "" for part in child if part.tag.endswith("}t"))
    return unescaped("".join(pieces))


def too_large(content: Content, what: str) -> DataError:
    return DataError(f"{content.file.name} {what}. Split it, or save it as CSV; nothing was loaded.")


class SharedStrings:
    """A workbook's shared strings, in one buffer. A Python string for each would take several times their size."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array("I", [0])

    def add(self, text: str) -> None:
        self._data += text.encode()
        self._ends.append(len(self._data))

    def __getitem__(self, index: int) -> str:
        ends = self._ends
        if not 0 <= index < len(ends) - 1:
            raise ValueError("a cell refers to a shared string that is missing")
        return self._data[ends[index] : ends[index + 1]].decode()


class Workbook:
    def __init__(self, content: Content, copy: IO[bytes]) -> None:
        self.content = content
        self._zip = ZipFile(copy)
        self._parts = {info.filename.replace("\\", "/").lower().lstrip("/"): info for info in self._zip.infolist()}
        self.size = content.file.size or copy.seek(0, 2)
        # zipfile reads no more of a part than the size that is stated here.
        expanded = sum(info.file_size for info in self._parts.values())
        if expanded > max(ALWAYS_ALLOWED_XML, MOST_EXPANSION * self.size):
            raise too_large(content, f"expands to {expanded >> 20:,} MiB, over {MOST_EXPANSION} times its size")
        self._main = self._part_for("officeDocument", self._relations(""), "xl/workbook.xml")
        if not self._main.endswith(".xml") or self._main not in self._parts:
            raise ValueError("it is a zip file of another kind. Save an .ods or .xlsb file as .xlsx")
        self._related = self._relations(self._main)

    def _relations(self, part: str) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that this part refers to, by the id of the reference."""
        folder, name = posixpath.split(part)
        found = {}
        for relation in self._elements(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship"):
            given = relation.attrib
            target = posixpath.join("/", folder, unquote(given["Target"]).replace("\\", "/"))
            kind = posixpath.basename(given["Type"])
            target_part = posixpath.normpath(target).lstrip("/").lower()
            found[given["Id"]] = kind, target_part
        return found

    @staticmethod
    def _part_for(kind: str, relations: dict[str, tuple[str, str]], default: str) -> str:
        return next((part for its_kind, part in relations.values() if its_kind == kind), default)

    @cached_property
    def sheets(self) -> list[Sheet]:
        by_part: dict[str, Sheet] = {}
        for sheet in self._elements(self._main, "sheets", "sheet"):
            id_ = next((value for name, value in sheet.items() if name.endswith("}id")), "")
            kind, part = self._related.get(id_, ("", ""))
            if kind == "worksheet":
                is_visible = sheet.get("state", "visible") == "visible"
                by_part.setdefault(part, Sheet(sheet.attrib["name"], is_visible, part))
        return list(by_part.values())

    @cached_property
    def counts_from_1904(self) -> bool:
        return any(each.get("date1904") in ("1", "true") for each in self._elements(self._main, "workbookPr"))

    @cached_property
    def number_formats(self) -> list[str | int]:
        """For each style, its format's code, or the id of a built-in format."""
        part = self._part_for("styles", self._related, "xl/styles.xml")
        formats = self._elements(part, "numFmts", "numFmt")
        codes = {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in formats}
        ids = (int(style.get("numFmtId", 0)) for style in self._elements(part, "cellXfs", "xf"))
        return [codes.get(id_, id_) for id_ in ids]

    @cached_property
    def shared_strings(self) -> SharedStrings:
        strings = SharedStrings()
        part = self._part_for("sharedStrings", self._related, "xl/sharedstrings.xml")
        if part in self._parts and self._parts[part].file_size > MOST_SHARED_STRINGS:
            raise too_large(self.content, f"has over {MOST_SHARED_STRINGS >> 20} MiB of shared strings")
        for string in self._elements(part, "si"):
            strings.add(text_of(string))
        return strings

    def rows(self, sheet: Sheet) -> Iterator[Element]:
        if sheet.part not in self._parts:
            raise ValueError(f"the sheet {sheet.title} is missing")
        return self._elements(sheet.part, "sheetData", "row")

    def _elements(self, part: str, *path: str) -> Iterator[Element]:
        """The elements at that path below the root, in any namespace. A missing part has none.

        Each element is removed from the tree when it is complete, so the tree stays small.
        """
        if part not in self._parts:
            return
        if self._parts[part].compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # other methods have no size limit
            raise ValueError("it is compressed in a way that no spreadsheet uses")
        if path[-1] not in ("row", "si") and self._parts[part].file_size > ALWAYS_ALLOWED_XML:
            raise too_large(self.content, f"has over {ALWAYS_ALLOWED_XML >> 20} MiB of styles or other settings")
        builder = TreeBuilder()
        prolog = _Prolog()
        document = builder.start("document", {})
        parser = XMLParser(target=builder)
        unfinished = 0
        with self._zip.open(self._parts[part]) as xml:
            # Small pieces are fastest, but the parser rescans an unfinished tag with each piece, so they grow then.
            while piece := xml.read(max(_FEED_BYTES, unfinished // 8)):
                self.content.run.check()
                prolog.check(piece)
                parser.feed(piece)
                _check_depth(document)
                found: list[Element] = []
                taken = sum(_take_finished(root, path, found, is_finished=False) for root in document)
                unfinished = 0 if taken else unfinished + len(piece)
                if unfinished > LONGEST_ROW:
                    raise too_large(self.content, f"has a row or a text of over {LONGEST_ROW >> 20} MiB")
                yield from found
        parser.close()
        found = []
        _take_finished(document[0], path, found, is_finished=True)
        yield from found


def _take_finished(parent: Element, path: Sequence[str | None], found: list[Element], is_finished: bool) -> int:
    """Remove the complete elements from the tree, and count them. Those at ``path`` are added to ``found``."""
    finished = parent[:] if is_finished else parent[:-1]
    del parent[: len(finished)]
    if len(path) == 1:
        found += (child for child in finished if _name(child) == path[0])
    else:
        for child in finished:
            if _name(child) == path[0]:
                _take_finished(child, path[1:], found, is_finished=True)
    taken = len(finished)
    for child in parent:  # the one that may still be open
        if _name(child) != path[0]:
            taken += _take_finished(child, [None], found, is_finished=False)
        elif len(path) > 1:
            taken += _take_finished(child, path[1:], found, is_finished=False)
    return taken


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _check_depth(element: Element) -> None:
    for _ in range(_DEEPEST):
        if not len(element):
            return
        element = element[-1]
    raise ValueError(f"its XML is nested over {_DEEPEST} levels deep")


class _Prolog:
    """Refuses a document type, whose entities could expand. ElementTree's parser has no switch for that."""

    def __init__(self) -> None:
        self._is_over = False
        self._parser = expat.ParserCreate()
        self._parser.StartDoctypeDeclHandler = self._refuse
        self._parser.StartElementHandler = self._end

    def check(self, piece: bytes) -> None:
        if not self._is_over:
            self._parser.Parse(piece)

    def _refuse(self, *_: object) -> None:
        raise ValueError("its XML declares a document type, which no spreadsheet does")

    def _end(self, *_: object) -> None:
        self._is_over = True
