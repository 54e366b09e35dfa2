"""Asks a server for its binlog, as a replica does, but only up to its present end."""

from __future__ import annotations

import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import pymysql
from pymysql.constants import COMMAND, CR
from pymysql.err import raise_mysql_exception

from airflow_incload.engines.database import Database
from airflow_incload.engines.mysql.connection import MySQLConnection
from airflow_incload.engines.mysql.log.events import UnreadableError
from airflow_incload.engines.mysql.results import FULL_PACKET
from airflow_incload.engines.statements import Sql, bind

FIRST_OFFSET = 4
_SETTINGS = "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4"
_DO_NOT_WAIT = 1
_BY_GTID = 4
_NO_REPLICA = 0
"""A client with this server id disconnects no real replica."""
_NOT_IN_THE_LOG = 1236


class GoneError(UnreadableError):
    """The server's binlogs do not contain the requested position."""


@contextmanager
def dump(db: Database, file: str, offset: int) -> Iterator[Iterator[bytes]]:
    with _connection(db) as sql:
        request = struct.pack("<IHI", offset, _DO_NOT_WAIT, _NO_REPLICA) + file.encode()
        yield _events(sql, COMMAND.COM_BINLOG_DUMP, request)


@contextmanager
def dump_after(db: Database, gtids: str) -> Iterator[Iterator[bytes]]:
    """The events from the first transaction that is not in ``gtids``."""
    with _connection(db) as sql:
        if sql.is_mariadb:
            sql.execute(Sql("SET @slave_gtid_strict_mode = 1, @slave_connect_state = ", bind(gtids)))
            yield _events(sql, COMMAND.COM_BINLOG_DUMP, struct.pack("<IHI", FIRST_OFFSET, _DO_NOT_WAIT, _NO_REPLICA))
        else:
            encoded = _encoded(gtids)
            request = struct.pack("<HIIQI", _DO_NOT_WAIT | _BY_GTID, _NO_REPLICA, 0, FIRST_OFFSET, len(encoded))
            yield _events(sql, COMMAND.COM_BINLOG_DUMP_GTID, request + encoded)


def _encoded(gtids: str) -> bytes:
    servers = [text.strip().split(":") for text in gtids.split(",") if text.strip()]
    parts = [struct.pack("<Q", len(servers))]
    for server, *ranges in servers:
        if not all(range_[0].isdigit() for range_ in ranges):
            raise GoneError("tagged GTIDs are not followed")
        parts.append(uuid.UUID(server).bytes + struct.pack("<Q", len(ranges)))
        for range_ in ranges:
            ends = range_.split("-")  # one number, or the first and the last
            parts.append(struct.pack("<QQ", int(ends[0]), int(ends[-1]) + 1))
    return b"".join(parts)


@contextmanager
def _connection(db: Database) -> Iterator[MySQLConnection]:
    with db.open(db.sql.endpoint, db.run, writable=False) as other:
        other.sql.execute(_SETTINGS)
        with other.sql.errors("the binlog"):
            yield cast("MySQLConnection", other.sql)


def _events(sql: MySQLConnection, command: int, request: bytes) -> Iterator[bytes]:
    sql.driver._execute_command(command, request)
    for packet in _packets(sql):
        if packet[0] == 0:
            yield packet[1:]
        elif packet[0] != 0xFF:
            return
        elif int.from_bytes(packet[1:3], "little") == _NOT_IN_THE_LOG:
            raise GoneError("the server cannot read its binlog from there")
        else:
            raise_mysql_exception(packet)


def _packets(sql: MySQLConnection) -> Iterator[bytes]:
    """Read the socket's packets. PyMySQL's own loop takes longer for a small event than decoding it does."""
    file = sql.driver._rfile
    parts: list[bytes] = []
    try:
        while True:
            head = file.read(4)
            if len(head) < 4:
                break
            size = int.from_bytes(head, "little") & FULL_PACKET
            packet = file.read(size)
            if len(packet) < size:
                break
            if size == FULL_PACKET:
                parts.append(packet)
            elif parts:
                packet = b"".join([*parts, packet])
                parts = []
                yield packet
            else:
                yield packet
    except OSError:
        pass
    raise pymysql.OperationalError(CR.CR_SERVER_LOST, "Lost connection to the server while reading its binlog")
