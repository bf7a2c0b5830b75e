"""A small MaxCompute on loopback: tables' metadata, two statements, and version 1 of the storage API.

It is written from PyODPS's side of the protocol, so it shows how the client is driven, and not how the service answers.
"""

import html
import json
import re
import threading
import time
import uuid
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa

ACCESS_ID, SECRET = "id-of-the-tests", "secret-of-the-tests"
_PROJECT = r"/projects/shop"
_TABLE = rf"{_PROJECT}(?:/schemas/\w+)?/tables/(\w+)"
_STORAGE = rf"/api/storage/v1{_TABLE}"


@dataclass
class Table:
    columns: dict  # each one's type, as SQL spells it
    levels: list  # the partition columns
    partitions: dict = field(default_factory=dict)  # their rows, by a name such as dt=1/region=east, or ""
    modified: int = 1_700_000_000


class Failure(Exception):
    def __init__(self, status, code, message="as the test asked"):
        self.reply = status, {"Code": code, "Message": message, "RequestId": "1"}


def _values(partition):
    return dict(level.split("=") for level in partition.split("/") if level)


class MaxCompute:
    """`faults` has a queue for each route. An entry is a status, "drop", "cut", "lose" or None."""

    def __init__(self):
        self.tables, self.sessions, self.statements = {}, {}, []
        self.faults, self.calls = defaultdict(deque), defaultdict(list)
        self.lifetime = 3600
        self.commits_fail = False
        self.routes = [
            ("GET", rf"{_PROJECT}/tunnel", self.tunnel),
            ("GET", _TABLE, self.metadata),
            ("POST", rf"{_PROJECT}/instances", self.statement),
            ("GET", rf"{_PROJECT}/instances/\w+", self.instance),
            ("POST", rf"{_STORAGE}/sessions", self.open),
            ("GET", rf"{_STORAGE}/sessions/(\w+)", self.session),
            ("GET", rf"{_STORAGE}/data", self.read),
            ("POST", rf"{_STORAGE}/sessions/(\w+)/data", self.write),
            ("POST", rf"{_STORAGE}/commit", self.commit),
        ]

    def rows(self, table, partition=""):
        return self.tables[table].partitions[partition]

    def tunnel(self, query, body):
        return 200, self.address

    def metadata(self, query, body, name):
        if name not in self.tables:
            raise Failure(404, "NoSuchObject", f"Table not found: {name}")
        table = self.tables[name]
        if "partitions" in query:
            wanted = dict(re.findall(r"(\w+)='([^']*)'", query.get("partition", "")))
            found = [values for values in map(_values, table.partitions) if wanted.items() <= values.items()]
            levels = ("".join(f'<Column Name="{k}" Value="{v}"/>' for k, v in it.items()) for it in found)
            return 200, f"<Partitions><Marker/>{''.join(f'<Partition>{it}</Partition>' for it in levels)}</Partitions>"
        schema = {
            "columns": [{"name": column, "type": kind} for column, kind in table.columns.items()],
            "partitionKeys": [{"name": column, "type": "string"} for column in table.levels],
            "lastModifiedTime": table.modified,
        }
        return (
            200,
            f'<Table><Name>{name}</Name><Schema format="Json">{html.escape(json.dumps(schema))}</Schema></Table>',
        )

    def statement(self, query, body):
        sql = re.search(r"<Query><!\[CDATA\[(.*?)\]\]>", body.decode(), re.DOTALL)[1]
        self.statements.append(sql)
        table = re.search(r"TABLE (?:IF NOT EXISTS )?shop\.(?:\w+\.)?`?(\w+)", sql)[1]
        if sql.startswith("CREATE"):
            own, _, levels = sql.partition("PARTITIONED BY")
            columns = {name: kind.lower() for name, kind in re.findall(r"^ +`(\w+)` (.+?),?$", own, re.MULTILINE)}
            self.tables.setdefault(table, Table(columns, re.findall(r"`(\w+)`", levels)))
        else:
            partition = "/".join(map("=".join, re.findall(r"(\w+)`? ?= ?'([^']*)'", sql)))
            self.tables[table].partitions.setdefault(partition, None)
        return 201, ""

    def instance(self, query, body):
        tasks = '<Tasks><Task Type="SQL"><Name>task</Name><Status>Success</Status></Task></Tasks>'
        return 200, f"<Instance><Status>Terminated</Status>{tasks}</Instance>"

    def _snapshot(self, table, asked):
        wanted = [_values(partition).items() for partition in asked["RequiredPartitions"]] or [{}.items()]
        pieces = []
        for partition, rows in table.partitions.items():
            if rows is not None and any(it <= _values(partition).items() for it in wanted):
                rows = rows.select(asked["RequiredDataColumns"])
                for level in asked["RequiredPartitionColumns"]:
                    rows = rows.append_column(level, pa.repeat(_values(partition)[level], len(rows)))
                pieces.append(rows)
        # Each session has an order of its own.
        return pa.concat_tables(pieces[:: -1 if len(self.sessions) % 2 else 1]) if pieces else pa.table({})

    def open(self, query, body, name):
        asked, table = json.loads(body), self.tables[name]
        session = {"asked": asked, "status": "NORMAL", "expires": time.time() + self.lifetime, "blocks": {}}
        if query["session_type"] == "batch_read":
            assert asked["SplitOptions"]["SplitMode"] == "RowOffset"
            session["rows"] = self._snapshot(table, asked)
        elif table.levels and asked["PartitionSpec"] not in table.partitions:
            raise Failure(404, "NoSuchPartition")
        self.sessions[key := uuid.uuid4().hex] = session
        return 202, {"SessionId": key, "SessionStatus": "INIT"}

    def _live(self, key):
        session = self.sessions[key]
        if time.time() > session["expires"]:
            session["status"] = "EXPIRED"
        return session

    def session(self, query, body, name, key):
        session = self._live(key)
        if query.get("session_refresh") and session["status"] == "NORMAL":
            session["expires"] = time.time() + self.lifetime
        facts = {"ExpirationTime": int(session["expires"] * 1000), "RecordCount": len(session.get("rows", ()))}
        return 200, {"SessionId": key, "SessionStatus": session["status"], **facts}

    def read(self, query, body, name):
        session = self._live(query["session_id"])
        if session["status"] != "NORMAL":
            raise Failure(400, "SessionExpired")
        rows = session["rows"].slice(int(query["row_index"]), int(query["row_count"]))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(rows, min(int(query["max_batch_rows"]), 500))
        return 200, sink.getvalue().to_pybytes()

    def write(self, query, body, name, key):
        receipt = f"{query['block_number']}.{query['attempt_number']}"
        self.sessions[key]["blocks"][receipt] = pa.ipc.open_stream(body).read_all()
        return 200, {"CommitMessage": receipt}

    def commit(self, query, body, name):
        session, table = self._live(query["session_id"]), self.tables[name]
        if session["status"] != "NORMAL":
            raise Failure(400, "InvalidSessionStatus")
        session["status"] = "CRITICAL" if self.commits_fail else "COMMITTED"
        if not self.commits_fail:
            partition = session["asked"]["PartitionSpec"]
            old = None if session["asked"]["Overwrite"] else table.partitions.get(partition)
            blocks = [session["blocks"][receipt] for receipt in json.loads(body)["CommitMessages"]]
            pieces = [rows for rows in (old, *blocks) if rows is not None]
            table.partitions[partition] = pa.concat_tables(pieces) if pieces else None
            table.modified += 1
        return 202, {"SessionId": query["session_id"], "SessionStatus": "COMMITTING"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _route(self, service, path):
        for method, pattern, route in service.routes:
            if method == self.command and (found := re.fullmatch(pattern, path)):
                return route, found.groups()
        raise Failure(404, "NoSuchObject", f"There is no route for {path}")

    def do_GET(self):
        service, address, body, fault = self.server.service, urlsplit(self.path), self._body(), None
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        try:
            if ACCESS_ID not in (signature := self.headers["Authorization"]):
                raise Failure(401, "Unauthorized", f"The signature {signature} is not known")
            route, arguments = self._route(service, address.path)
            service.calls[route.__name__].append(query)
            faults = service.faults[route.__name__]
            fault = faults.popleft() if faults else None
            if fault == "drop":
                return
            if isinstance(fault, int):
                raise Failure(fault, "FlowExceeded" if fault == 429 else "Refused")
            status, content = route(query, body, *arguments)
        except Failure as failure:
            status, content = failure.reply
        if fault != "lose":
            content = json.dumps(content) if isinstance(content, dict) else content
            self._reply(status, content.encode() if isinstance(content, str) else content, fault == "cut")

    do_POST = do_GET

    def _reply(self, status, content, is_cut):
        self.send_response(status)
        headers = {"Content-Length": len(content), "Location": "/instances/1", "x-odps-start-time": formatdate()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if is_cut else content)


@contextmanager
def maxcompute():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.service = MaxCompute()
        server.service.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.service
        finally:
            server.shutdown()
