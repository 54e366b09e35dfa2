"""The types of MySQL and MariaDB, and what they would round or cut without an error."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from airflow_incload.core.fit import Misfits
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import each
from airflow_incload.engines.mysql import documents

ENGINE = "mysql"
_INDEX_CHARACTERS = 760  # InnoDB indexes 3,072 bytes, at four to a character
_ROW_BYTES = 56_000  # leaves room for columns of other types, and for later ones
_BASIC_PLANE = r"\x{0}-\x{FFFF}"
_REPERTOIRES = {
    "ascii": r"\x00-\x7F",
    "latin1": r"\x00-\x7F\xA0-\xFF\x81\x8D\x8F\x90\x9D" + bytes(range(128, 160)).decode("cp1252", "ignore"),
    **dict.fromkeys(["utf8", "utf8mb3", "ucs2"], _BASIC_PLANE),
}
_INTEGERS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_LOB_BYTES = {"tiny": 255, "": 65_535, "medium": 16_777_215, "long": None}
_SIZED = {
    **{name: (Kind.INTEGER, bits) for name, bits in _INTEGERS.items()},
    **{f"{prefix}text": (Kind.TEXT, size) for prefix, size in _LOB_BYTES.items()},
    **{f"{prefix}blob": (Kind.BINARY, size) for prefix, size in _LOB_BYTES.items()},
    "year": (Kind.INTEGER, 16),
    "float": (Kind.FLOAT, 32),
    "double": (Kind.FLOAT, 64),
    "date": (Kind.DATE, None),
    "json": (Kind.JSON, None),
    "uuid": (Kind.UUID, None),
}
_STRINGS = {"char": Kind.TEXT, "varchar": Kind.TEXT, "binary": Kind.BINARY, "varbinary": Kind.BINARY}
_CLOCKS = {"time": Kind.TIME, "datetime": Kind.TIMESTAMP, "timestamp": Kind.TIMESTAMPTZ}
_SHAPES = {"geometry": None, "point": 1, "linestring": 2, "polygon": 3, "multipoint": 4, "multilinestring": 5}
_SHAPES |= {"multipolygon": 6, "geometrycollection": 7, "geomcollection": 7}
_SINCE = {
    "vector": {"MySQL": (9, 0), "MariaDB": (11, 7)},
    "inet6": {"MariaDB": (10, 5)},
    "inet4": {"MariaDB": (10, 10)},
}


def parse(native: str, collation: str = "") -> ColumnType:
    """Parse a type as SHOW COLUMNS gives it."""
    base = re.split(r"\W", native)[0]
    numbers = [int(number) for number in re.findall(r"(?<=[(,])\d+", native)]
    kind = Kind.OTHER
    size = None
    scale = None
    labels = []
    if base in _SIZED:
        kind, size = _SIZED[base]
    elif base in _STRINGS or base == "bit":
        kind = _STRINGS.get(base, Kind.INTEGER)
        size = numbers[0]
    elif base in _CLOCKS:
        kind = _CLOCKS[base]
        scale = numbers[0] if numbers else 0
    elif base == "decimal":
        kind = Kind.DECIMAL
        size, scale = numbers
    elif base == "enum":
        kind = Kind.TEXT
        labels = labels_of(native)
    elif base in _SHAPES or base == "vector":
        kind = Kind.BINARY
    charset = collation.partition("_")[0].replace("utf8mb4", "")
    unsigned = kind is Kind.INTEGER and ("unsigned" in native or base == "bit")
    return ColumnType(kind, size, scale, unsigned, tuple(labels), ENGINE, native, collation, charset)


def labels_of(native: str) -> list[str]:
    return [label.replace("''", "'").replace("\\\\", "\\") for label in re.findall(r"'((?:[^']|'')*)'", native)]


def _has_type(server: str, native: str) -> bool:
    """Whether a server with this version string supports the type."""
    product = "MariaDB" if "MariaDB" in server else "MySQL"
    version = tuple(map(int, re.findall(r"\d+", server.removeprefix("5.5.5-"))[:2]))
    since = _SINCE.get(re.split(r"\W", native)[0])
    return since is None or (product in since and version >= since[product])


def store(type_: ColumnType, index_width: int, server: str = "") -> str:
    if index_width and type_.kind in (Kind.TEXT, Kind.BINARY, Kind.JSON, Kind.OTHER) and not type_.labels:
        room = _INDEX_CHARACTERS // index_width
        length = min(type_.size or room, room)
        return f"varbinary({length})" if type_.kind is Kind.BINARY else f"varchar({length})"
    if type_.engine == ENGINE and type_.kind not in (Kind.UUID, Kind.JSON) and _has_type(server, type_.native):
        return re.sub("^geomcollection", "geometrycollection", type_.native)  # the name that both products know
    size = type_.size or 0
    scale = type_.scale or 0
    match type_.kind:
        case Kind.BOOLEAN:
            return "tinyint(1)"
        case Kind.INTEGER:
            name = next(name for name, bits in _INTEGERS.items() if bits >= (size or 64))
            return f"{name} unsigned" if type_.unsigned else name
        case Kind.FLOAT:
            return "double"  # a float is printed with six digits, whatever it holds
        case Kind.DECIMAL if 0 < size <= 65 and 0 <= scale <= min(size, 30):
            return f"decimal({size},{scale})"
        case Kind.TEXT if 0 < size <= 255:
            return f"varchar({size})"
        case Kind.BINARY:
            return "longblob"
        case Kind.DATE:
            return "date"
        case Kind.TIME if scale <= 6:
            return "time(6)"
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if scale <= 6:
            return "datetime(6)"  # a timestamp ends in 2038
        case Kind.UUID:
            return "char(36)"
    # JSON is stored as text too, since MySQL's json type rounds long numbers.
    return f"varchar({_INDEX_CHARACTERS // index_width})" if index_width else "longtext"


_BY_CODE = {1: "tinyint", 2: "smallint", 3: "int", 8: "bigint", 9: "mediumint", 4: "float", 5: "double"}
_BY_CODE |= {10: "date", 13: "year", 245: "json", 255: "geometry"}
_CLOCKS_BY_CODE = {7: "timestamp", 11: "time", 12: "datetime"}
_BINARY_CHARSET = 63
_UNSIGNED_FLAG = 32


def of_field(field: Any) -> ColumnType:
    """The type of a query's column, from the protocol's description of it."""
    code = field.type_code
    unsigned = bool(field.flags & _UNSIGNED_FLAG)
    if code in _BY_CODE:
        name = _BY_CODE[code]
        return parse(f"{name} unsigned" if unsigned and name in _INTEGERS else name)
    if code in _CLOCKS_BY_CODE:
        return parse(f"{_CLOCKS_BY_CODE[code]}({min(field.scale, 6)})")
    if code in (0, 246):
        digits = field.length  # it counts the sign and the point too
        if not unsigned:
            digits -= 1
        if field.scale:
            digits -= 1
        return parse(f"decimal({min(digits, 65)},{field.scale})")
    if code == 242:
        return parse(f"vector({field.length // 4})")
    if code == 16:
        return parse("bigint unsigned")
    if field.charsetnr == _BINARY_CHARSET and code != 6:
        return parse("longblob")
    characters = field.length // 4
    return parse(f"varchar({characters})" if 0 < characters <= 255 else "longtext")


def within_row_limit(columns: Sequence[Column], indexed: Collection[str | None]) -> list[Column]:
    """Change the longest varchars to longtext until the row fits.

    A row's varchars may take 65,535 bytes together, at four per character. A text column is stored outside the row.
    """
    sizes = {}
    for column in columns:
        if column.type.native.startswith(("varchar", "char")):
            sizes[column.name] = 4 * (column.type.size or 0)
    row_bytes = sum(sizes.values())
    as_longtext = set()
    for name in sorted(sizes.keys() - indexed, key=lambda name: (-sizes[name], name)):
        if row_bytes > _ROW_BYTES:
            as_longtext.add(name)
            row_bytes -= sizes[name]
    fitting = []
    for column in columns:
        if column.name in as_longtext:
            column = replace(column, type=parse("longtext", column.type.collation))
        fitting.append(column)
    return fitting


def misfits(array: pa.Array, type_: ColumnType) -> Misfits:
    base = re.split(r"\W", type_.native)[0]
    if type_.kind is Kind.TEXT and type_.charset in _REPERTOIRES:
        outside = pc.match_substring_regex(array, f"[^{_REPERTOIRES[type_.charset]}]")
        yield outside, f"has a character that {type_.charset} lacks"
    if type_.kind is Kind.TIMESTAMPTZ:
        seconds = pc.divide(array.view(pa.int64()), 10**6)
        yield pc.or_(pc.less(seconds, 1), pc.greater_equal(seconds, 2**31)), "is outside the years 1970 to 2038"
    elif type_.kind is Kind.FLOAT:
        yield pc.invert(pc.is_finite(array)), "is not a number that MySQL can hold"
        if digits := re.search(r",(\d+)\)", type_.native):
            yield pc.not_equal(pc.round(array, int(digits[1])), array), f"would be rounded by {type_}"
    elif base == "char":
        yield pc.ends_with(array, " "), f"would lose its trailing space in {type_}"
    elif base == "binary":
        yield pc.less(pc.binary_length(array), type_.size), f"would be padded by {type_}"
    elif base.endswith("text") and type_.size:
        yield pc.greater(pc.binary_length(array), type_.size), f"is too long for {type_}"
    elif base == "year":
        yield pc.or_(pc.less(array, 1901), pc.greater(array, 2155)), "is out of range for year"
    elif base == "set":
        yield each(array, lambda value: not _is_set(value, type_), pa.bool_()), f"is not a value of {type_}"
    elif base == "vector":
        dimensions = int(re.findall(r"\d+", type_.native)[0])
        lengths = pa.array(range(4, 4 * dimensions + 1, 4), pa.int32())
        is_vector = pc.is_in(pc.binary_length(array), lengths)
        yield pc.and_not(array.is_valid(), is_vector), f"is not the 4-byte floats of a {type_}"
    elif base in _SHAPES:
        wrong = each(array, lambda value: not _is_shape(value, _SHAPES[base]), pa.bool_())
        yield wrong, f"is not a {type_} in MySQL's form, which is a 4-byte SRID and then WKB"


def _is_set(value: str, type_: ColumnType) -> bool:
    """Whether a set value would be stored unchanged. The server sorts members as declared, and drops repeats."""
    members = value.split(",")
    return value == ",".join(label for label in labels_of(type_.native) if label in members)


def _is_shape(value: bytes, wanted: int | None) -> bool:
    code = int.from_bytes(value[5:9], "little")
    return len(value) >= 13 and value[4] == 1 and 1 <= code <= 7 and wanted in (None, code)


def unwritable(array: pa.Array, type_: ColumnType) -> Misfits:
    """Values that can be read from a column of this type, but that an INSERT would alter or refuse."""
    if type_.labels and "" not in type_.labels:  # a lax sql_mode stores '' for an unknown label
        yield pc.equal(array, ""), f"is not a label of {type_}"
    elif type_.kind is Kind.JSON:
        altered = each(array, lambda text: not documents.is_kept(text), pa.bool_())
        yield altered, "has a number, a repeated name or a depth that MySQL's json would not keep; longtext does"
