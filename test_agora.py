"""Every test of Agora. They go through the real gate and real SQLite, on an injected clock.

`-m slow` runs those that are left out by default. AGORA_LONG=1 gives the seeded ones more seeds.
"""

import ast
import base64
import builtins
import gc
import hashlib
import http.client
import io
import json
import os
import random
import re
import select
import shlex
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import urlencode

import pytest

import agora

ROOT = Path(__file__).parent
PROGRAM = agora._quick_command("main")  # `python agora.py`, without compiling it each time
SOURCE = (ROOT / "agora.py").read_text("utf-8")
DISCOVERY = json.loads((ROOT / "agora.json").read_bytes())
SEAT, STEWARD = "/api/fellow/agora/", "/api/steward/agora/"
LONG = bool(os.environ.get("AGORA_LONG"))
NO_RATES = {name: 10**9 for name in agora._Limits._fields if "_per_minute_" in name}
slow = pytest.mark.slow  # it waits on real processes for seconds
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes")


# ==== The harness =================================================================================


class Clock:
    def __init__(self):
        self.wall, self.ticks = 1_800_000_000.0, 1000.0

    def time(self):
        return self.wall

    def monotonic(self):
        return self.ticks

    def advance(self, seconds):
        self.wall += seconds
        self.ticks += seconds


class Caller:
    """`seat.file_put(path=...)` calls an operation, in the room lab unless another is named."""

    def __init__(self, world, name, base, lease=None):
        self.world, self.name, self.base, self.credentials = world, name, base, lease
        self.token, self.cursor = world.key if base == STEWARD else "", ""

    def connect(self):
        self.token = self.world.call(SEAT + "connect", "", self.credentials | {"consent": True})[
            "token"
        ]
        return self.token

    def call(self, operation, /, **fields):
        op = agora._OPERATIONS[self.base + operation]
        if op.room and "room_id" in op.fields:
            fields.setdefault("room_id", "lab")
        if operation == "send":
            fields.setdefault("idempotency_key", f"key-{next(self.world.keys)}")
        try:
            return self.world.call(op.path, self.token, fields)
        except agora.Refusal as refusal:
            if refusal.code != "unauthorized" or not self.credentials:
                raise
        return self.world.call(op.path, self.connect(), fields)

    def __getattr__(self, name):
        return lambda **fields: self.call(name.replace("_", "-"), **fields)

    def say(self, text="", reply_to=None, mentions=None, room_id="lab", **data):
        fields = {"reply_to": reply_to, "mentions": mentions, "room_id": room_id}
        return self.send(text=text, data=data, **fields)

    def ask(self, to, text="Well?", **more):
        return self.say(text, asks=[{"to": to}], **more)["ask_ids"][0]

    def put(self, text, path="doc.md", **more):
        live = {file["path"]: file["version"] for file in self.files()["files"]}
        return self.file_put(path=path, text=text, expect_version=live.get(path, 0), **more)

    def reasons(self):
        reply = self.wake(cursor=self.cursor)
        self.cursor = reply["next_cursor"]
        return reply["reasons"]

    def rung(self):
        return [reason["kind"] for reason in self.reasons()]

    def read(self, kind=None):
        events, page = [], {"has_more": True, "next_cursor": ""}
        while page["has_more"]:
            page = self.events(cursor=page["next_cursor"])
            events += page["events"]
        return [event for event in events if kind in (None, event["kind"])]

    def row(self, key):
        return next(row["value"] for row in self.rows(prefix=key)["rows"] if row["key"] == key)


class World:
    """A hub with the room lab. It is called at its gate or, if `served`, over real sockets."""

    def __init__(self, data, seats="ann bob cat", served=False, rates=False, **limits):
        self.data, self.served, self.clock, self.keys = data, served, Clock(), count()
        self.limits, self.port, self.seats = ({} if rates else NO_RATES) | limits, 0, {}
        self.start()
        self.steward = Caller(self, "steward", STEWARD)
        self.steward.room_create(room_id="lab")
        for name in seats.split():
            self.admit(name)

    def start(self):
        if self.served:
            config = write_config(self.data, **self.limits)
            self.server = agora.serve(self.data, port=self.port, config=config, clock=self.clock)
            self.hub, self.port = self.server._hub, self.server.port
        else:
            self.hub = agora._Hub(self.data, agora._Limits(**self.limits), self.clock)
        self.key = (self.data / "steward.key").read_text().strip()
        with self.hub.lock:  # no test cuts the power, and syncs would be a third of their time
            self.hub.db.execute("PRAGMA synchronous = OFF")

    def close(self):
        (self.server if self.served else self.hub).close()

    def restart(self, down_for=0, **limits):
        self.close()
        self.clock.advance(down_for)
        self.limits |= limits
        self.start()

    def admit(self, name, rooms=("lab",), join=True, **terms):
        self.steward.enroll(fellow_id=name, operator=name == "boss")
        lease = self.steward.lease(fellow_id=name, rooms=list(rooms), **terms)
        lease = {key: lease[key] for key in ("lease_id", "renewal_secret")}
        seat = self.seats[name] = Caller(self, name, SEAT, lease)
        for room_id in rooms if join else ():
            seat.join(room_id=room_id)
        seat.reasons()
        setattr(self, name, seat)
        return seat

    def seat_file(self, name, url=None):
        path = self.data.parent / f"{name}.json"
        about = {"url": url or self.server.url, "fellow_id": name, "consent": True}
        path.write_text(json.dumps(about | self.seats[name].credentials))
        return path

    def call(self, path, bearer, fields):
        op = agora._OPERATIONS[path]
        if not self.served:
            return json.loads(self.hub.call(op, bearer, lambda: json.loads(json.dumps(fields))))
        query = "?" + urlencode(fields) if op.method == "GET" else ""
        body = None if query else json.dumps(fields)
        status, _, reply = fetch(self.port, op.method, path + query, body, bearer)
        if status != 200:
            refusal = agora.Refusal(**json.loads(reply)["error"])
            assert refusal.status == status
            raise refusal
        return json.loads(reply)

    def wait(self, seconds, step=30):
        """Lets time pass as a running hub sees it: with the sweeper's rounds."""
        self.hub.tend()
        while seconds > 0:
            self.clock.advance(min(step, seconds))
            self.hub.tend()
            seconds -= step

    def dump(self):
        with self.hub.lock:
            return list(self.hub.db.iterdump())


@pytest.fixture
def make(tmp_path):
    worlds = []

    def make_world(*seats, **options):
        worlds.append(World(tmp_path / f"world-{len(worlds)}" / "data", *seats, **options))
        return worlds[-1]

    yield make_world
    for world in worlds:
        world.close()


@pytest.fixture
def w(make):
    return make("ann bob cat boss")


@pytest.fixture
def web(make):
    return make("ann bob cat boss", served=True)


def write_config(data, **limits):
    data.parent.mkdir(parents=True, exist_ok=True)
    (config := data.parent / "limits.json").write_text(json.dumps({"limits": limits}))
    return config


def fetch(port, method, path, body=None, bearer=""):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {bearer}"})
        response = connection.getresponse()
        return response.status, response.headers, response.read()


@contextmanager
def refused(code, *words):
    with pytest.raises(agora.Refusal) as caught:
        yield caught
    assert caught.value.code == code, caught.value.message
    for word in words:
        assert word in caught.value.message


def advice(reply):
    return [advisory["code"] for advisory in reply["advisories"]]


def until(condition, seconds=20):
    """For what another thread or process does in real time."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def cli(*words, cwd=None, stdin="", ok=True, program=PROGRAM):
    command = [*program, *map(str, words)]
    done = subprocess.run(
        command, cwd=cwd, input=stdin, capture_output=True, encoding="utf-8", timeout=60
    )
    assert (done.returncode == 0) == ok, done.stderr
    if not ok:
        assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stdout if ok else done.stderr


@contextmanager
def hub_process(*words, cwd=None, program=PROGRAM, **options):
    command = [*program, *map(str, words)]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True, **options) as hub:
        try:
            hub.url = re.search(r"https?://\S+", hub.stdout.readline())[0]
            hub.port = int(hub.url.rpartition(":")[2])
            yield hub
        finally:
            hub.kill()


@pytest.fixture
def run(capsys):
    """The command line, in this process."""

    def run_command(*words, ok=True):
        status = agora.main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert (status == 0) == ok, err
        assert ok or len(err.splitlines()) == 1
        return out if ok else err

    return run_command


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in "AGORA_SEAT", "AGORA_DATA":
        monkeypatch.delenv(name, raising=False)


# ==== Shared by the hub's tests ===================================================================


WORK = {"name": "work", "next_step": "write part 1"}


def stored(key, value, version=0):
    return {"key": key, "value": value, "expect_version": version}


# Columns: rightful caller, no token, expired token, revoked lease, another room's seat, not
# joined, the other side's bearer (a seat on a steward's route, or the reverse), paused, full.

LAB, BOB, VOTE = {"room_id": "lab"}, {"fellow_id": "bob"}, {"vote_id": "lab#2"}
NEW_FILE = {"path": "new.md", "text": "x", "expect_version": 0}
EDIT = {"path": "doc.md", "edits": [{"old": "one", "new": "two"}]}
POLL = {"topic": "Which?", "options": ["a", "b"]}
SEND = LAB | {"text": "hi", "idempotency_key": "k"}


def furnished(make, **options):
    """A hub on which every row of AUTHORITY succeeds for boss."""
    world = make("boss bob", **options)
    world.bob.say("hello")
    world.boss.vote_open(**POLL)
    world.boss.put("one")
    world.bob.report(message_id="lab#1", reason="x")
    world.boss.room_open(room_id="own")
    world.boss.say("A job.")
    world.boss.claim(name="over", next_step="x")
    world.boss.claim(name="over", status="done")
    return world


def status_of(world, path, bearer, fields):
    try:
        world.call(path, bearer, fields)
    except agora.Refusal as refusal:
        return refusal.status
    return 200


OPTIONS = ["Keep the frame story", "Cut the frame story", "Rewrite as letters"]
CREW = "ann bob cat dan eve fay gus hal"


def results(seat):
    return [message for message in seat.read("message") if "result" in message["data"]]


def follow(seat, row, **changes):
    return seat.call(row["settle"]["operation"], **row["settle"]["fields"] | changes)


def waiting_polls(w):
    return w.hub.waiting.total()


ROOMY = NO_RATES | dict.fromkeys(["events", "idempotency_records", "database_bytes"], 10**9)


def task(name, *after, **more):
    return {"name": name, "next_step": f"do {name}", "after": list(after), **more}


def statuses(seat):
    return {row["key"][6:]: row["value"]["status"] for row in seat.rows(prefix="claim:")["rows"]}


def needs(w):
    return {need["kind"]: need for need in w.steward.overview()["attention"]}


@pytest.fixture
def crew(make):
    return make(f"{CREW} boss")


# ==== The file itself =============================================================================


def test_agora_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} <= sys.stdlib_module_names


BANNERS = {
    line.strip("#= "): number
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if line.startswith("# ==== ")
}
CORE_ENDS = BANNERS["The trusted core ends here"]
HUB_SOURCE = SOURCE[: SOURCE.index("# ==== The hub ends here")]


def top_level_names():
    names = {}
    for node in ast.parse(SOURCE).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            assert node.name not in names
            names[node.name] = node.lineno
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for n in ast.walk(node):
                if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id[0] == "_":
                    assert n.id == "_" or n.id not in names
                    names[n.id] = node.lineno
    names.pop("_", None)
    return names


def test_each_section_rests_only_on_those_above():
    defined = top_level_names()
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Name) and node.id in defined:
            assert not any(node.lineno < line < defined[node.id] for line in BANNERS.values()), (
                node.id
            )


# All that the hub may use. The first modules only compute, so any of their names will do.
PURE_MODULES = """bisect collections collections.abc contextlib copy dataclasses difflib errno
  functools graphlib hashlib heapq hmac itertools json math operator queue re secrets statistics
  string time traceback types typing unicodedata urllib.parse zlib""".split()
ALLOWED_NAMES = {
    "builtins": """BrokenPipeError ConnectionError Exception FileExistsError FileNotFoundError
      OSError OverflowError PermissionError RecursionError TimeoutError TypeError UnicodeError
      ValueError abs all any ascii bool bytearray bytes callable chr dict enumerate filter float
      frozenset getattr int isinstance iter len list map max min next object property range repr
      reversed round set setattr sorted str sum super tuple type vars zip""",
    "http.server": "BaseHTTPRequestHandler ThreadingHTTPServer",
    "inspect": "signature",
    "io": "BufferedReader RawIOBase StringIO",
    "os": "O_RDONLY W_OK access close fsencode fsync name open path rename stat sysconf",
    "pathlib": "Path",
    "selectors": "DefaultSelector EVENT_READ",
    "shutil": "disk_usage",
    "socket": """AF_INET AF_INET6 IPPROTO_IPV6 IPPROTO_TCP IPV6_V6ONLY SHUT_RDWR SHUT_WR TCP_NODELAY
      socket socketpair""",
    "socketserver": "TCPServer",
    "sqlite3": """Connection Cursor Error OperationalError Row SQLITE_DELETE SQLITE_DENY
      SQLITE_FUNCTION SQLITE_INSERT SQLITE_OK SQLITE_READ SQLITE_SELECT SQLITE_UPDATE
      complete_statement connect sqlite_version sqlite_version_info""",
    "ssl": "PROTOCOL_TLS_SERVER SSLContext SSLError SSLSocket",
    "sys": "executable exit maxunicode version_info",
    "threading": "Condition Event Lock Thread",
}


def names_from_outside(source):
    """Each as (module, name). A module that is used in any other way gives the name `*`."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {
        a.asname or a.name: a.name for n in nodes if isinstance(n, ast.Import) for a in n.names
    }
    attributes = {n.value: n.attr for n in nodes if isinstance(n, ast.Attribute)}
    arguments = {n.arg for n in nodes if isinstance(n, ast.arg)} | {"help"}
    yield from ((module, "") for module in modules.values())
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "socket.socket":
            yield "socket", "a new socket"
        elif isinstance(node, ast.Name) and node.id in modules:
            yield modules[node.id], attributes.get(node, "*")
        elif isinstance(node, ast.Name) and hasattr(builtins, node.id) and node.id not in arguments:
            yield "builtins", node.id


def beyond_what_is_allowed(source):
    allowed = {(m, name) for m, names in ALLOWED_NAMES.items() for name in ["", *names.split()]}
    return {used for used in names_from_outside(source) if used[0] not in PURE_MODULES} - allowed


def test_the_hub_uses_nothing_that_starts_a_process_or_opens_a_connection():
    assert beyond_what_is_allowed(HUB_SOURCE) == set()


@pytest.mark.parametrize(
    "line",
    [
        "os.posix_spawn",
        "os.execve",
        "from os import fork",
        "import subprocess",
        "getattr(os, 'system')",
        "socket.socket().connect",
        "socket.create_connection",
        "__import__('pty')",
        "eval('1')",
    ],
)
def test_that_guard_notices(line):
    assert beyond_what_is_allowed(f"import os, socket\n{line}")


def test_the_file_cut_off_at_the_hubs_end_is_a_whole_hub(web):
    ask_id = web.ann.say("Well?", asks=[{"to": "bob", "due_seconds": 1, "default": "Yes."}])
    web.close()
    assert not re.search("<script|<html", HUB_SOURCE)
    (web.data.parent / "hub.py").write_text(HUB_SOURCE, "utf-8")
    code = "import hub; s = hub.serve('data', port=0, config='limits.json'); "
    code += "print(s.url, flush=True); input()"
    with hub_process(
        cwd=web.data.parent, program=[sys.executable, "-c", code], stdin=subprocess.PIPE
    ) as hub:
        web.port = hub.port
        web.steward.extend(fellow_id="ann")
        (answer,) = until(lambda: web.ann.owed()["to_consume"])  # which takes a sweep
        assert ask_id["ask_ids"][0] in answer["why"]
        routes = json.loads(fetch(hub.port, "GET", "/openapi.json")[2])["paths"]
        assert set(routes) == set(agora._OPERATIONS)
        assert b"GUIDE" in fetch(hub.port, "GET", "/agora-client-guide.txt")[2]
        for path in "/agora", "/agora-client.zip":
            assert b"the hub alone" in fetch(hub.port, "GET", path)[2]


def test_the_docstring_names_real_sections_and_functions():
    contents = " ".join(agora.__doc__.split())
    for title, line in BANNERS.items():
        assert title in contents or line == CORE_ENDS or line >= BANNERS["The hub ends here"]
    keepers = re.findall(r"(?<!\w)(_\w+)(?:\.(\w+))?", agora.__doc__)
    assert len(keepers) > 14
    for name, member in keepers:
        assert hasattr(getattr(agora, name), member or "__class__")


def test_only_the_promised_names_are_public():
    assert {name for name in top_level_names() if name[0] != "_"} == set(agora.__all__)


def test_it_loads_by_path_with_no_side_effect(tmp_path):
    code = f"""if 1:
        import importlib.util as u, threading
        spec = u.spec_from_file_location("vendored", {str(ROOT / "agora.py")!r})
        spec.loader.exec_module(module := u.module_from_spec(spec))
        print(threading.active_count(), module.serve.__name__)"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [
        b"1",
        b"serve",
    ]
    assert not list(tmp_path.iterdir())


def test_an_older_python_is_told_so_in_one_line():
    code = (
        f"import runpy, sys; sys.version_info = (3, 9); runpy.run_path({str(ROOT / 'agora.py')!r})"
    )
    assert "Python 3.10 or newer" in cli("-c", code, program=[sys.executable], ok=False)


# ==== Limits, caps and refusals ===================================================================


ALL_LIMITS = DISCOVERY["limits"] | DISCOVERY["collaboration"]["limits"]


def test_every_limit_in_agora_json_is_read_by_the_code():
    assert len(DISCOVERY["limits"]) == 29
    assert ALL_LIMITS == agora._Limits()._asdict()
    nodes = list(ast.walk(ast.parse(SOURCE)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    read = {node.attr for node in attributes if ast.unparse(node.value).endswith("limits")}
    read |= {rate for op in agora._OPERATIONS.values() for rate in op.rates + agora._REQUESTS}
    read |= set(agora._CAPS)
    read |= set(re.findall(r'_Bound\("(\w+)"', SOURCE) + re.findall(r'_toggle.*"(\w+)"', SOURCE))
    assert set(ALL_LIMITS) - read == set()


def test_agora_json_lists_every_route_and_field():
    added = DISCOVERY["collaboration"]
    listed = {(e["method"], e["path"]) for e in DISCOVERY["endpoints"] + added["endpoints"]}
    seat_ops = [op for op in agora._OPERATIONS.values() if op.caller != "steward"]
    assert listed == {(op.method, op.path) for op in seat_ops}
    schemas = dict(added["schemas"])
    for names, fields in DISCOVERY["schemas"].items():
        schemas |= dict.fromkeys(names.removesuffix("_query").split("_or_"), fields)
    for op in seat_ops:
        known = {*schemas.get(op.name, ()), *added["added_fields"].get(op.name, ())}
        assert known - {"idempotency_key"} == set(op.fields) - {"idempotency_key"}, op.name
    assert DISCOVERY["client_release"] == agora.__version__


@pytest.mark.parametrize("prefix, newline", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_discovery_is_enforced_and_served_byte_for_byte(tmp_path, prefix, newline):
    content = (ROOT / "agora.json").read_bytes().replace(b'"rooms": 8', b'"rooms": 3')
    content = prefix + content.replace(b"\n", newline)
    (tmp_path / "agora.json").write_bytes(content)
    with agora.serve(tmp_path, port=0) as server:
        assert server._hub.limits.rooms == 3
        for path in "/agora.json", SEAT:
            assert fetch(server.port, "GET", path)[2] == content


def test_the_published_document_alone_is_a_valid_config(tmp_path):
    published = {key: value for key, value in DISCOVERY.items() if key != "collaboration"}
    (config := tmp_path / "published.json").write_text(json.dumps(published))
    with agora.serve(tmp_path / "data", port=0, config=config) as server:
        assert server._hub.limits == agora._Limits()


@pytest.mark.parametrize(
    "content, names",
    [
        ('{"limits": {"evnts": 5}}', "did you mean events"),
        ('{"limits": {"events": 0}}', "limits.events"),
        ('{"limits": {"events": true}}', "limits.events"),
        ('{"limits": {"events": "10"}}', "limits.events"),
        ('{"limits": {"events": 1.5}}', "limits.events"),
        ('{"limits": {"lease_seconds": 99999999999999}}', "limits.lease_seconds"),
        ('{"limits": {"events": 1, "events": 2}}', "'events' is given twice"),
        ('{"limits": {"events": 1,\n}}', "line"),
        ('{"limits": []}', "limits must be"),
        ('{"Limits": {"events": 5}}', "'Limits'"),
        ('{"events": 5}', "'events'"),
        ('{"collaboration": {"vote_seconds": 5}}', "'vote_seconds'"),
        ('{"base_path": "/x/"}', "base_path"),
        ('{"collaboration": {"limits": {"vote_second": 5}}}', "collaboration.limits"),
        ('{"response_limits": {"scan_events_per_request": 7}}', "event_scan_rows"),
        ("[]", "one JSON object"),
        ("", "line 1"),
    ],
)
def test_a_bad_config_stops_the_start_with_one_line(tmp_path, run, content, names):
    (config := tmp_path / "bad.json").write_text(content)
    assert names in run("--config", config, "--data", tmp_path / "data", "--port", 0, ok=False)
    assert not (tmp_path / "data").exists()


def test_other_reasons_not_to_start_are_one_line_each(web, run, tmp_path):
    other = ["--data", tmp_path / "other"]
    assert "already running" in run("--data", web.data, "--port", 0, ok=False)
    assert "another --host or --port" in run(*other, "--port", web.port, ok=False)
    assert "another --host or --port" in run(*other, "--port", 70000, ok=False)
    assert "--allow-plain-http" in run(*other, "--host", "0.0.0.0", ok=False)
    assert "PEM" in run(*other, "--tls-cert", tmp_path / "none.pem", ok=False)
    assert "--config" in run(*other, "--config", tmp_path / "none.json", ok=False)


EDGES = {}


def edge(*limits):
    return lambda test: EDGES.update(dict.fromkeys(limits, test))


@pytest.mark.parametrize("limit", DISCOVERY["limits"])
def test_published_limit_at_its_edge(make, limit):
    EDGES[limit](make, limit)


@edge(*(name for name in DISCOVERY["limits"] if "_per_minute_" in name))
def rate_edge(make, limit):
    most = ALL_LIMITS[limit]
    world = make("", **{limit: most})
    world.steward.room_create(room_id="den")
    ann, bob = world.admit("ann", ["lab", "den"]), world.admit("bob", ["lab", "den"])
    world.clock.advance(60)

    def spend(seat, room_id="lab"):
        if limit.startswith("sends"):
            return seat.say("hi", room_id=room_id)
        if limit.startswith("send_resolutions"):
            return seat.resolve_send(room_id=room_id, text="hi", idempotency_key=room_id)
        return seat.events() if limit.startswith("polls") else seat.rooms()

    spend(ann)
    world.clock.advance(20)
    for _ in range(most - 1):
        spend(ann)
    with refused("rate_limited", limit) as caught:
        spend(ann)
    assert caught.value.details["retry_after"] == 40
    for room_id, shares in ("lab", ("room", "global")), ("den", ("global",)):
        with refused("rate_limited") if limit.endswith(shares) else ExitStack():
            spend(bob, room_id)
    world.clock.advance(39)
    with refused("rate_limited", limit):
        spend(ann)
    world.clock.advance(1)  # the window slides: only the first call has left it
    spend(ann)
    with refused("rate_limited", limit):
        spend(ann)


@edge("active_leases", "total_leases", "rooms", "reports", "proposals", "thread_mutes_per_fellow")
def cap_edge(make, limit):
    most = ALL_LIMITS[limit]
    world = make("ann")
    threads = [world.ann.say("x")["thread_id"] for _ in range(most + 1 if "mutes" in limit else 1)]
    world.steward.enroll(fellow_id="bob")
    used, add = {
        "active_leases": (1, lambda n: world.admit(f"s{n}")),
        "total_leases": (1, lambda n: world.steward.lease(fellow_id="bob", rooms=["lab"])),
        "rooms": (1, lambda n: world.steward.room_create(room_id=f"r{n}")),
        "reports": (0, lambda n: world.ann.report(message_id="lab#1", reason="why")),
        "proposals": (0, lambda n: world.ann.propose(message_ids=["lab#1"], note="why")),
        "thread_mutes_per_fellow": (0, lambda n: world.ann.mute(thread_id=threads[n], muted=True)),
    }[limit]
    for number in range(used, most):
        add(number)
    with refused("full", limit, "agora.json"):
        add(most)
    world.ann.say("only that kind of write has stopped")
    if limit in ("active_leases", "rooms"):
        world.steward.revoke(fellow_id="s1") if "lease" in limit else world.steward.room_close()
        add(most)


@edge("events", "idempotency_records")
def hub_cap_edge(make, limit):
    world = make("ann", **{limit: 5})
    receipts = [world.ann.send(text="x", idempotency_key=str(n)) for n in range(5)]
    for write in lambda: world.ann.say("x"), lambda: world.ann.profile(interests=[]):
        with refused("full", limit):
            write()
    assert world.ann.send(text="x", idempotency_key="4") == receipts[4]
    world.restart(**{limit: 6})
    assert world.ann.say("x")["message_id"] == "lab#6"


@edge("database_bytes")
def database_edge(make, limit):
    world, noise = make("ann", database_bytes=500_000), random.Random(1)
    with refused("full", limit):
        world.ann.put(noise.randbytes(131_072).hex())
        world.ann.put(noise.randbytes(131_072).hex())
    with refused("full", limit):
        for _ in range(200):
            world.ann.say("x" * 4000)
    sizes = {file.name: file.stat().st_size for file in world.data.iterdir()}
    assert 460_000 < world.steward.overview()["capacity"][limit]["used"] <= 500_000
    assert sizes["agora.db"] <= 500_000 and sizes["agora.db-wal"] < 200_000
    assert world.steward.revoke(fellow_id="ann")["revoked"]


@edge("disk_reserve_bytes", "emergency_disk_reserve_bytes")
def disk_edge(make, limit):
    world, disk = make("ann bob"), SimpleNamespace(free=ALL_LIMITS[limit])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: disk)
        write = world.steward.revoke if "emergency" in limit else world.steward.enroll
        write(fellow_id="ann")
        disk.free -= 1
        with refused("full", limit):
            write(fellow_id="bob")
        assert world.bob.history()["events"] == []
    write(fellow_id="bob")


@edge("audit_rows", "terminal_audit_reserve")
def audit_edge(make, limit):
    world = make("ann bob cat", audit_rows=8, terminal_audit_reserve=2)  # 7 rows so far
    world.steward.enroll(fellow_id="dan")
    with refused("full", "audit_rows"):
        world.steward.enroll(fellow_id="eve")
    world.ann.connect()
    world.ann.say("talk and renewals need no audit row")
    for name in "ann", "ann", "bob":  # a repeat changes nothing, and uses none of the reserve
        world.steward.revoke(fellow_id=name)
    with refused("full", "terminal_audit_reserve"):
        world.steward.revoke(fellow_id="cat")
    assert len(world.steward.audit()["audit"]) == 10


@edge("lease_seconds")
def lease_edge(make, limit):
    world = make("ann")
    with refused("invalid", limit):
        world.steward.lease(fellow_id="ann", rooms=["lab"], seconds=604_801)
    world.clock.advance(604_799)
    assert (
        world.call(SEAT + "connect", "", world.ann.credentials | {"consent": True})["expires_in"]
        == 1
    )
    world.ann.rooms()
    world.clock.advance(1)
    with refused("lease_invalid"):
        world.ann.rooms()


@edge("token_seconds", "tokens_per_fellow")
def token_edge(make, limit):
    world = make("ann")
    tokens = [world.ann.connect() for _ in range(4)]
    world.clock.advance(599)
    for token in tokens:
        world.call(SEAT + "rooms", token, {})
    world.clock.advance(1) if limit == "token_seconds" else world.ann.connect()
    with refused("unauthorized"):
        world.call(SEAT + "rooms", tokens[0], {})
    if limit == "tokens_per_fellow":
        world.call(SEAT + "rooms", tokens[1], {})


@edge("message_utf8_bytes")
def message_edge(make, limit):
    ann = make("ann").ann
    ann.say("é" * 2048)
    with refused("invalid", "text", limit):
        ann.say("é" * 2048 + "x")


@edge("page_events")
def page_edge(make, limit):
    ann = make("ann").ann
    for number in range(51):
        ann.say("x")
        if number >= 49:
            for page in ann.events(), ann.history(limit=50):
                assert (len(page["events"]), page["has_more"]) == (50, number == 50)
    with refused("invalid", "limit", limit):
        ann.events(limit=51)


@edge("event_scan_rows")
def scan_edge(make, limit):
    world = make()
    cursors = []
    for _ in range(200):
        cursors.append(world.cat.wake()["next_cursor"])
        world.ann.say("x", mentions=["bob"], private=True)
    world.ann.say("for all")
    for read in world.cat.events, world.cat.history:
        assert len(read(cursor=cursors[1])["events"]) == 1
        page = read(cursor=cursors[0])
        assert (page["events"], page["has_more"]) == ([], True)
        assert len(read(cursor=page["next_cursor"])["events"]) == 1


@edge("page_json_bytes")
def page_bytes_edge(make, limit):
    world = make("ann")
    for _ in range(50):
        world.ann.say("x" * 4096)
    raw = world.hub.call(agora._OPERATIONS[SEAT + "events"], world.ann.token, dict)
    assert 204_800 - 4500 < len(raw) <= 204_800 and json.loads(raw)["has_more"]
    assert len(world.ann.read()) == 50
    world.restart(page_json_bytes=2000)
    with refused("invalid", limit):
        world.ann.say("x" * 2000)
    assert len(world.ann.read()) == 50  # the cursor still moves


@edge("presence_idle_seconds", "presence_offline_seconds")
def presence_edge(make, limit):
    world, seen = make("ann bob"), []
    world.ann.events()
    for seconds in ALL_LIMITS[limit], 1:
        world.clock.advance(seconds)
        world.ann.rooms()  # no poll
        seen.append(world.bob.participants()["participants"][0]["presence"])
    assert seen == (["connected", "idle"] if "idle" in limit else ["idle", "offline"])


@pytest.mark.parametrize(
    "limit, code, write",
    [
        ("writes_per_minute_fellow", "rate_limited", lambda s, n: s.profile(interests=[])),
        ("rings_per_minute_fellow", "rate_limited", lambda s, n: s.ring(fellow_id="ann")),
        ("asks_per_message", "invalid", lambda s, n: s.say("?", asks=[{"to": "ann"}] * n)),
        ("refs_per_message", "invalid", lambda s, n: s.send(text="x", source_refs=["a"] * n)),
        ("file_utf8_bytes", "invalid", lambda s, n: s.put("x" * n)),
        ("data_utf8_bytes", "invalid", lambda s, n: s.store(**stored(str(n), 10 ** (n - 1)))),
        ("claim_max_seconds", "invalid", lambda s, n: s.claim(**WORK, ttl_seconds=n)),
        ("live_rows_per_room", "full", lambda s, n: s.claim(name=str(n), next_step="go")),
        ("live_rows_per_fellow", "full", lambda s, n: s.claim(name=str(n), next_step="go")),
        ("fixes_per_file", "full", lambda s, n: s.fix(name=str(n), path="a", what="x")),
        ("watches_per_fellow", "full", lambda s, n: s.watch(path=str(n))),
        ("tasks_per_room", "full", lambda s, n: s.plan(tasks=[task(str(n))])),
        ("tasks_per_plan", "invalid", lambda s, n: s.plan(tasks=[task(str(k)) for k in range(n)])),
        ("refs_per_plan", "invalid", lambda s, n: s.plan(tasks=[task("a", paths=[*"wxyz"[:n]])])),
        ("waits_per_room", "full", lambda s, n: s.plan(tasks=[task("a"), task(str(n), "a")])),
    ],
)
def test_added_limit_at_its_edge(make, limit, code, write):
    world = make("ann boss")
    world.restart(**{limit: 3})
    for number in 1, 2, 3:
        write(world.boss, number)
    with refused(code, limit):
        write(world.boss, 4)


def test_operators_are_rung_once_at_80_percent_of_a_cap(make):
    world = make("ann boss", events=20)
    for _ in range(15):
        world.ann.say("x")
    assert world.boss.rung() == []
    world.ann.say("x")
    assert [(r["kind"], r["limit"]) for r in world.boss.reasons()] == [("capacity", "events")]
    world.restart()
    world.ann.say("x")
    assert world.boss.rung() == [] and world.ann.rung() == []


# ==== The schema, and migrations ==================================================================


def test_a_newer_format_is_refused_untouched(w):
    w.hub.db.execute("PRAGMA user_version = 99")
    w.close()
    before = (w.data / "agora.db").read_bytes()
    with pytest.raises(agora.SetupError, match="format 99"):
        w.start()
    assert (w.data / "agora.db").read_bytes() == before


def test_every_commit_is_synced(tmp_path):
    with agora.serve(tmp_path, port=0) as server, server._hub.lock:
        assert server._hub.db.execute("PRAGMA synchronous").fetchone()[0] == 2  # FULL
        assert server._hub.db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"


def test_an_old_sqlite_is_refused_with_the_version_needed(w, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 29, 0))
    with pytest.raises(agora.SetupError, match=r"SQLite 3\.30"):
        w.restart()


def test_a_damaged_or_read_only_database_is_refused_with_the_remedy(w, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # root may write anything
        with pytest.raises(agora.SetupError, match=r"agora\.db; make it writable.*read-only"):
            w.restart()
    (w.data / "agora.db").write_text("not a database" * 100)
    with pytest.raises(agora.SetupError, match=r"`restore` a backup.*not a database"):
        w.start()


def test_the_drafts_of_a_killed_upgrade_are_cleared_away(w):
    drafts = [w.data / ".format-1.db.0a1b2c3d", w.data / ".restoring.db.0a1b2c3d-journal"]
    for draft in drafts:
        draft.touch()
    w.restart()
    assert not any(map(Path.exists, drafts))


@posix_only
def test_a_file_that_is_renamed_into_place_is_followed_by_a_sync_of_its_directory(w, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda number: synced.append(os.fstat(number).st_ino))
    agora._write_private(w.data / "seat.json", b"{}")
    assert synced == [(w.data / "seat.json").stat().st_ino, w.data.stat().st_ino]
    agora._backup(w.data, w.data.parent / "copy.db")
    assert synced[-1] == w.data.parent.stat().st_ino
    w.close()
    agora._restore(w.data, w.data.parent / "copy.db")
    assert synced[-1] == w.data.stat().st_ino


# What each release wrote, with .ci/freeze.py. A file is never made again once it is here.


class Upgraded(World):
    """A data directory of an earlier format. `start` opens it."""

    def __init__(self, folder, data_format):
        with tarfile.open(ROOT / ".ci" / f"format-{data_format}.tar.xz") as packed:
            (folder / "data").mkdir()
            for entry in packed:
                (folder / entry.name).write_bytes(packed.extractfile(entry).read())
        self.facts = json.loads((folder / "facts.json").read_bytes())
        self.format, self.ids = data_format, self.facts["ids"]
        self.data, self.served, self.clock, self.keys = folder / "data", False, Clock(), count()
        self.clock.wall = self.facts["now"]
        self.limits, self.hub = NO_RATES | {"active_leases": 32}, None
        self.key = (self.data / "steward.key").read_text().strip()
        self.steward = Caller(self, "steward", STEWARD)
        leases = self.facts["leases"]
        self.seats = {name: Caller(self, name, SEAT, lease) for name, lease in leases.items()}
        vars(self).update(self.seats)

    def values(self, room_id):
        return {row["key"]: row["value"] for row in self.steward.rows(room_id=room_id)["rows"]}

    def commissions(self, room_id):
        listed = self.steward.digest(room_id=room_id)["commissions"]
        return {each["message_id"]: each for each in listed}


@pytest.fixture(params=[1, 2, 3])
def frozen(request, tmp_path):
    world = Upgraded(tmp_path, request.param)
    yield world
    if world.hub:
        failed = world.hub.closed or [
            *world.hub.db.execute("SELECT * FROM alarms WHERE failure > ''")
        ]
        world.close()
        assert failed in (True, []) and agora._verify(world.data / "agora.db", world.facts["head"])


@pytest.fixture
def old(frozen):
    frozen.start()
    return frozen


from_format_2 = pytest.mark.parametrize("frozen", [2, 3], indirect=True)
of_format_3 = pytest.mark.parametrize("frozen", [3], indirect=True)


def dump_of(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return [db.execute("PRAGMA user_version").fetchone(), *db.iterdump()]


def ids_of(rows):
    return {row["id"] for row in rows}


def test_an_upgrade_gives_todays_schema_in_no_more_space_and_keeps_a_copy(frozen, make):
    def schema(world):
        return {*map(tuple, world.hub.db.execute("SELECT name, sql FROM sqlite_master"))}

    database = frozen.data / "agora.db"
    before, size = dump_of(database), database.stat().st_size
    frozen.start()
    assert schema(frozen) == schema(make())
    assert frozen.hub.usage["database_bytes"] < size + 40_000  # for the new tables
    assert dump_of(frozen.data / f"format-{frozen.format}.db") == before


def test_the_log_files_votes_and_keys_of_an_earlier_format_read_the_same(old):
    for name, log in old.facts["logs"].items():
        assert old.seats[name].read()[: len(log)] == log
    assert old.cat.events(cursor=old.facts["cursor"])["next_cursor"]
    texts = [old.cat.file(path="doc.md", version=version)["text"] for version in (1, 2)]
    assert texts == ["\ufeffone\r\ntwo\r\n", "\ufeffone\r\n2\r\n"]
    assert [file["path"] for file in old.cat.files()["files"]] == ["doc.md", "notes.md"]
    assert old.cat.tally(vote_id=old.ids["closed vote"])["winner"] == "Red"
    assert old.ann.send(text="Once", idempotency_key="once") == old.facts["receipt"]
    with refused("key_retired"):
        old.ann.send(text="Never", idempotency_key="never")
    read = str([old.ann.inbox(), old.ann.digest(), old.ann.search(query="e")])
    assert not re.search("Something rude|Just between us|hunter2", read)


def test_every_row_of_an_earlier_format_keeps_its_fields(old):
    fields = "next_step result paths track priority deputy current next what present reason path"
    for room_id, rows in old.facts["rows"].items():
        for row in rows:
            (now,) = [
                each["value"]
                for each in old.steward.rows(room_id=room_id, prefix=row["key"])["rows"]
                if each["key"] == row["key"]
            ]
            then = row["value"]
            assert all(now.get(name) == then[name] for name in fields.split() if then.get(name))
            if then.get("status") in (
                "done",
                "cancelled",
                "merged",
                "dropped",
                "halted",
                "checking",
            ):
                assert (now["status"], now["owner"] or None) == (
                    then["status"],
                    then.get("owner", now["owner"]),
                )
    assert old.values("lab")["decision:title"] == {"title": "Dawn"}


def test_standing_and_what_was_taken_away_carry_over(old):
    overview = old.steward.overview()
    bars = {(bar["fellow_id"], bar["room_id"]) for bar in overview["bars"]}
    assert bars == {("gone", ""), ("removed", "lab")}
    powers = {seat["fellow_id"]: seat["powers"] for seat in overview["seats"]}
    assert powers["eve"] == ["ruling"] and len(powers["boss"]) == 3 and not powers["ann"]
    assert "proposal" in {item["kind"] for item in overview["review"]}
    if old.format > 1:
        with refused("paused"):
            old.jon.take(room_id="works")


def test_open_asks_and_votes_of_an_earlier_format_go_on(old):
    assert old.ids["overdue"] in ids_of(old.dan.owed()["to_answer"])
    assert old.ids["private"] in ids_of(old.cat.owed()["to_answer"])
    assert old.ids["answer"] in ids_of(old.bob.owed()["to_consume"])
    old.eve.cursor = old.facts["cursor"].partition(".")[0] + ".1"
    assert old.ids["fresh"] in [reason.get("ask_id") for reason in old.eve.reasons()]
    old.ann.reasons()
    (ask,) = old.eve.owed()["to_answer"]
    follow(old.eve, ask, text="Yes.")
    assert "answer" in old.ann.rung()
    old.wait(499, step=499)
    assert not old.cat.tally(vote_id=old.ids["open vote"])["closed"]
    old.wait(2)
    assert old.cat.tally(vote_id=old.ids["open vote"])["winner"] == "Blue"


def test_claims_tracks_and_fixes_of_an_earlier_format_go_on(old):
    def status(name):
        return old.values("lab")[name]["status"]

    with refused("claim_held"):
        old.eve.claim(name="rival", next_step="Barge in", paths=["doc.md"])
    assert [status(f"claim:on-{what}") for what in ("ask", "claim", "phase")] == [
        *("active", "parked", "parked")
    ]
    old.dan.claim(name="active", status="done")
    assert (status("claim:on-claim"), status("claim:on-phase")) == ("active", "parked")
    old.dan.phase(track="story", status="complete")
    assert status("claim:on-phase") == "active"
    old.cat.reasons()
    old.bob.file_edit(path="doc.md", edits=[{"old": "2", "new": "two"}])
    assert status("fix:merged") == "queued" and "doc.md" in str(old.cat.reasons())
    old.eve.plan(tasks=[task("next", "done", priority=1)])
    assert old.eve.take()["name"] == "next"
    old.eve.send(text="The end.", data={"answers": [old.ids["unreplied"]]})
    assert old.commissions("lab")[old.ids["unreplied"]]["status"] == "delivered"


def test_all_that_silent_seats_held_before_an_upgrade_reaches_the_one_that_is_left(old):
    rung_for = set()
    for _ in range(120):
        old.eve.say("Still here.")
        old.wait(60, step=60)
        owed = old.eve.owed()
        rung_for |= ids_of(owed["from_operator"] + owed["to_merge"])
        while name := old.eve.take().get("name"):
            old.eve.claim(name=name, status="done")
            rung_for.add(name)
    assert rung_for >= {"active", "on-ask", "on-claim", "released", "claimed", "unclaimed"}
    assert old.ids["operator's"] in rung_for


@from_format_2
def test_a_plan_and_commissions_of_an_earlier_format_go_on(old):
    works = {"room_id": "works"}

    def status(name):
        return old.values("works")[f"claim:{name}"]["status"]

    commissions = old.commissions("works")
    assert commissions[old.ids["delivered"]]["delivery"]["text"] == "Here it is."
    assert [commissions[old.ids[job]]["owner"] for job in ("waiting", "delivered")] == [
        "gil",
        "hal",
    ]
    assert old.commissions("quiet")[old.ids["held"]]["status"] == "held"
    assert {status(name) for name in ("sew", "cover", "print", "sell", "blocked")} == {"waiting"}
    assert (status("fold"), status("parked")) == ("active", "parked")
    old.hal.claim(name="fold", status="done", result="Folded", **works)
    old.hal.say("Cloth", answers=[old.ids["with a default"]], **works)
    old.boss.say("Laid", answers=[old.ids["of the operator"]], **works)
    assert (status("cover"), status("print"), status("parked")) == ("open", "waiting", "active")
    old.gil.ballot(vote_id=old.ids["size"], choice="Quarto")
    old.gil.phase(track="book", current="v2", **works)
    assert (status("print"), status("sell")) == ("open", "waiting")
    old.gil.phase(track="book", status="complete", **works)
    assert status("sell") == "open"
    taken = old.hal.take(**works)
    assert taken["name"] == "blocked" and "Eight sheets" in str(taken["results"])


@of_format_3
def test_checking_and_halted_work_of_format_3_goes_on(old):
    room = {"room_id": "checked"}
    assert {each["name"] for each in old.steward.pulse()["checking"]} == {
        *("unchecked", old.ids["checking"])
    }
    (claim,) = old.lea.owed()["claims"]
    assert claim["id"] == "tests" and claim["verdicts"][-1]["reason"] == "Two fail."
    values = old.values("checked")
    assert values[f"claim:tests ({old.ids['accepted']})"]["commission"] == old.ids["accepted"]
    assert (values["claim:hopeless"]["sent_back"], values["claim:ship"]["status"]) == (6, "waiting")
    with refused("invalid", "halted"):
        old.max.claim(name="hopeless", **room)
    old.boss.verdict(ref="unchecked", accept=True, **room)
    assert old.values("checked")["claim:ship"]["status"] == "open"
    old.boss.verdict(ref=old.ids["checking"], accept=False, reason="It leaks.", **room)
    assert [job["sent_back"] for job in old.ned.owed()["commissions"]] == [1]


@of_format_3
def test_what_drivers_reported_in_format_3_carries_over(old):
    overview = old.steward.overview()
    (lea,) = (seat for seat in overview["seats"] if seat["fellow_id"] == "lea")
    assert (lea["role"], lea["budget"]) == ("Builder", {"turns": 9})
    assert lea["spent"] == {"turns": 2, "tokens": 1400} and overview["spent"]["tokens"] == 1400
    assert overview["fleet"]["state"] == "stopped" and overview["fleet_budget"]["tokens"] == 5000
    old.lea.seat_status(activity="waiting", turns=3, tokens=1500)
    assert old.commissions("checked")[old.ids["second"]]["spent"]["tokens"] >= 800


def test_a_finished_name_of_an_earlier_format_is_used_again(old):
    old.eve.plan(tasks=[task("done") | {"commission": old.boss.say("Job.")["message_id"]}])
    assert [key for key in old.values("lab") if key.startswith("claim:done")][1:]


def test_verify_export_backup_and_restore_take_an_earlier_format(frozen, run, tmp_path):
    data, copy = ["--data", frozen.data], tmp_path / "copy.db"
    before = dump_of(frozen.data / "agora.db")
    head = run("verify", "--head", frozen.facts["head"], *data).split()[-1]
    assert head == frozen.facts["head"] or frozen.format == 1
    record = run("export", "lab", *data)
    assert all(words in record for words in ("Sûrement ✓", "Draw", "Red: 2", "Dawn", "notes.md"))
    assert not re.search("Something rude|Just between us|hunter2|Blue: 1", record)
    run("backup", copy, *data)
    assert dump_of(copy) == before == dump_of(frozen.data / "agora.db")
    assert "revoke again" not in run("restore", copy, *data)
    run("verify", "--head", head, *data)
    frozen.start()
    with refused("lease_invalid"):
        frozen.dan.owed()
    assert "active" in ids_of(frozen.admit("dan").owed()["claims"])


def test_verify_finds_a_changed_claim_of_an_earlier_format(frozen, run):
    with closing(sqlite3.connect(frozen.data / "agora.db")) as db, db:
        db.execute("UPDATE rows SET value = replace(value, 'Draw', 'Erase') WHERE kind = 'claim'")
    assert "the task 'claim:" in run("verify", "--data", frozen.data, ok=False)


@of_format_3
@pytest.mark.parametrize("moment", [r"format-3\.db$", "INSERT INTO standings"])
def test_a_killed_upgrade_is_done_again(frozen, moment):
    before = dump_of(frozen.data / "agora.db")
    killed_at(moment, "--data", frozen.data, "--port", 0)
    assert dump_of(frozen.data / "agora.db") == before
    frozen.start()
    assert "active" in ids_of(frozen.dan.owed()["claims"])
    assert not list(frozen.data.glob(".format-*"))


# ==== Declaring an operation ======================================================================


def nested(depth):
    return [nested(depth - 1)] if depth else []


ODD_VALUES = [None, True, 0, -1, 1, 2**31, 2**63, -(2**63) - 1, 10**400, 1.5, float("nan"), 1e999]
ODD_VALUES += ["", " ", "\x00", "a\x00b", "\ud800", "\x1b[2J\r\n", "\u202e", "'; --", "%_", "{0}"]
ODD_VALUES += ["lab#1", "lab#2", "lab#1.1", "#", "claim:", "phase:x", "bob", "x" * 128, "é" * 5000]
ODD_VALUES += [
    [],
    {},
    [None],
    [[]],
    ["\ud800"],
    {"\ud800": 1},
    {"a": 1e999},
    nested(17),
    nested(200),
]


def odd_variants(spec, valid, limits):
    """Values for one field, from its declaration: odd ones, its edges, and the same within it."""
    yield from ODD_VALUES
    for size in agora._most(spec, limits), agora._most(spec, limits) + 1:
        yield {str: "y" * size if size < 10**6 else "", list: ["bob"] * min(size, 99)}.get(
            spec.kind, size
        )
    if spec.kind is list:
        item = (valid or [{"to": "bob"}])[0]
        yield from ([value] for value in odd_variants(spec.members["item"], item, limits))
    elif spec.kind is dict:
        base = valid or (VOTE | {"choice": 1} if "choice" in spec.members else {})
        for name, member in spec.members.items():
            yield from (base | {name: v} for v in odd_variants(member, base.get(name), limits))


@pytest.mark.parametrize("path", agora._OPERATIONS)
def test_no_value_of_any_field_breaks_the_hub_or_another_seat(make, capsys, path):
    roomy = dict.fromkeys(
        ["rooms", "live_rows_per_room", "live_rows_per_fellow", "fixes_per_file"], 300
    )
    w, op = furnished(make, **roomy), agora._OPERATIONS[path]
    reader = w.admit("reader")
    valid = AUTHORITY[path][1] | (w.boss.credentials if op.caller == "anyone" else {})
    for name, spec in op.fields.items():
        for value in odd_variants(spec, valid.get(name), w.hub.limits):
            fresh = {"idempotency_key": str(next(w.keys))} if op.takes_key else {}
            bearer = w.key if op.caller == "steward" else w.boss.connect()
            if name != "wait" or type(value) is not int:
                assert status_of(w, path, bearer, valid | fresh | {name: value}) != 500
    w.steward.resume()
    w.wait(3000, step=500)
    replies = [reader.read(), reader.owed(), reader.reasons(), reader.digest(), reader.rows()]
    replies += [reader.history(tail=True), reader.search(query="y"), reader.participants()]
    replies += [w.steward.overview(), w.steward.audit(), w.steward.scorecard(), reader.rooms()]
    assert json.dumps(replies, ensure_ascii=False, allow_nan=False).encode()
    assert capsys.readouterr().err == ""


# ==== Clocks, visibility and the transaction ======================================================


def stop_by_restart(w):
    w.restart(down_for=50_000)


def stop_by_pause(w):
    w.steward.pause()
    w.wait(25_000, step=5000)
    w.restart(down_for=25_000)
    w.steward.resume()


def stop_by_filling(w):
    w.restart(events=w.hub.usage["events"])
    w.wait(50_000, step=5000)
    w.restart(events=10_000)


def step_wall_clock_forward(w):
    w.clock.wall += 50_000


def step_wall_clock_back(w):
    w.clock.wall -= 50_000


@pytest.mark.parametrize(
    "stop",
    [
        stop_by_restart,
        stop_by_pause,
        stop_by_filling,
        step_wall_clock_forward,
        step_wall_clock_back,
    ],
)
def test_deadlines_keep_their_time_left_and_are_announced_once(w, stop):
    w.ann.ask("bob")
    w.ann.vote_open(**POLL)
    w.cat.claim(**WORK, ttl_seconds=900, deputy="bob")
    w.wait(500)
    stop(w)
    w.ann.rung()
    w.wait(399)
    assert w.ann.rung() == [] and w.ann.row("claim:work")["owner"] == "cat"
    w.wait(1)
    stop(w)
    assert sorted(w.ann.rung()) == ["escalation", "vote_result"] and len(results(w.ann)) == 1
    assert w.cat.rung() == ["claim_lost"]


def test_a_wall_clock_that_steps_back_lengthens_no_token_or_rate(make):
    w = make(rates=True)
    for _ in range(6):
        w.ann.say("x")
    w.clock.wall -= 50_000
    token = w.ann.token
    w.clock.advance(600)
    assert status_of(w, SEAT + "rooms", token, {}) == 403 and w.ann.say("x")


def as_rule(w, monkeypatch, effect, act):
    """Runs `act(tx)` as a rule that cat calls, through the gate."""
    monkeypatch.setitem(agora._OPERATIONS, SEAT + "probe", None)

    @agora._Operation("probe", effect, "joined")
    def probe(tx):
        return {"found": act(tx)}

    return w.cat.probe()["found"]


@pytest.mark.parametrize(
    "act",
    [
        lambda tx: tx.run("INSERT INTO watches VALUES ('lab', 'cat', 'a')"),
        lambda tx: tx.run("UPDATE debts SET outcome = 'x'"),
        lambda tx: tx.run("DELETE FROM alarms WHERE room_id = :room AND ref = :ref", ref="a"),
        lambda tx: tx.append("message", {"message_id": "lab#9", "thread_id": "lab#9"}),
        lambda tx: tx.as_hub().within("lab").insert("mutes", fellow_id="cat", room_id="lab"),
    ],
)
def test_a_read_cannot_write(w, monkeypatch, act):
    w.ann.ask("bob")
    w.ann.claim(**WORK)
    w.ann.claim(name="work", status="done")  # so that a write has the same statements cached
    before = w.dump()
    with pytest.raises(sqlite3.DatabaseError, match="not authorized"):
        as_rule(w, monkeypatch, "read", act)
    assert w.dump() == before


@pytest.mark.parametrize(
    "sql",
    [
        *(f"SELECT * FROM {table}" for table in "events keys leases seats audit".split()),
        "SELECT count(*) FROM events",
        "SELECT body FROM visible WHERE 0 UNION SELECT body FROM events",
        "SELECT body FROM (SELECT * FROM events) visible",
        "WITH visible AS (SELECT body FROM events) SELECT * FROM visible",
        "SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1",  # which the core has cached
        "UPDATE events SET withheld = 1",
        "INSERT INTO members VALUES ('cat', 'den', 1)",
        "UPDATE fellows SET operator = 1",
        "UPDATE leases SET expires_at = 1e99",
        "UPDATE rooms SET closed = 0",
        "DELETE FROM audit",
        "DROP VIEW visible",
        "CREATE TEMP TABLE members (fellow_id, room_id)",
        "PRAGMA synchronous = OFF",
        "ATTACH ':memory:' AS other",
        "COMMIT",
    ],
)
def test_a_rule_cannot_touch_the_cores_tables(w, monkeypatch, sql):
    w.ann.ask("bob", private=True)
    with pytest.raises(sqlite3.DatabaseError, match=r"not authorized|prohibited"):
        as_rule(w, monkeypatch, "write", lambda tx: tx.column(sql))


def test_a_rule_sees_only_what_its_caller_may_and_speaks_only_as_it_or_the_hub(w, monkeypatch):
    w.steward.room_create(room_id="den")
    w.admit("dan", ["den"]).say("elsewhere", room_id="den")
    w.ann.ask("bob", private=True)
    w.ann.say("for all")

    def look(tx):
        query = "SELECT message_id FROM visible"
        forged = tx.append("row", {"sender": "boss", "room_id": "den"})
        with pytest.raises(AttributeError):
            tx.me = "boss"
        with refused("not_permitted"):
            tx.as_hub().withhold(1)
        return [tx.as_hub().within("den").column(query), forged["sender"], forged["room_id"]]

    assert as_rule(w, monkeypatch, "write", look) == [["lab#2", None], "cat", "lab"]


def test_a_rule_cannot_reach_a_secret_the_lock_or_the_hub(w, monkeypatch):
    def reachable(tx):
        seen, pending = {}, [tx]
        while pending:
            each = pending.pop()
            is_code = isinstance(each, type | type(sys)) or callable(each)
            if id(each) not in seen and not is_code:
                seen[id(each)] = each
                pending += gc.get_referents(each)
        assert not {id(w.hub), id(w.hub.vault), id(w.hub.lock), id(w.hub.vault.tokens)} & set(seen)
        return [each for each in seen.values() if type(each) is str]

    texts = as_rule(w, monkeypatch, "write", reachable)
    assert "cat" in texts and not {w.key, w.cat.token} & set(texts)
    rules = "\n".join(SOURCE.splitlines()[CORE_ENDS : BANNERS["The guide"]])
    assert not re.search(r"_CoreTx|_CoreOperation|_Hub\b|_Vault|_Database|_Tx__|_Tx\(", rules)


def test_no_id_reaches_into_another_room(w):
    w.steward.room_create(room_id="den")
    ann = w.admit("ann", ["lab", "den"])
    ann.say("in the den", room_id="den")
    for fields in {"reply_to": "den#1"}, {"thread_id": "den#1"}, {"data": {"resolves": ["den#1"]}}:
        with refused("unknown_ref"):
            ann.send(text="x", **fields)


def test_the_work_clock_survives_a_crash(w, tmp_path):
    w.ann.claim(**WORK)
    for seconds, write in (10, lambda: w.bob.say("x")), (600, w.hub.tend):
        w.clock.advance(seconds)
        write()
        with agora._reading(w.data / "agora.db") as db:  # all that a restart would find
            assert db.execute("SELECT work FROM hub").fetchone()[0] == w.hub.work_clock.last.work


@posix_only
@slow
def test_the_work_clock_stands_while_the_hub_is_frozen(tmp_path, run):
    data = tmp_path / "data"
    with hub_process("--data", data, "--port", 0) as hub:
        run("admit", "ann", "--rooms", "lab", "--consent", "--data", data)
        with agora.Client(data / "seats" / "ann.json") as ann:
            ann.call("claim", room_id="lab", **WORK, ttl_seconds=2)
            hub.send_signal(signal.SIGSTOP)
            time.sleep(2.5)  # only real time can freeze a process
            hub.send_signal(signal.SIGCONT)
            assert [claim["status"] for claim in ann.call("owed")["claims"]] == ["active"]


# ==== Identity and scope ==========================================================================

AUTHORITY = {
    SEAT + "connect": ("200 200 200 403 200 200 200 200 200", {"consent": True}),
    SEAT + "renew": ("200 200 200 403 200 200 200 200 200", {"consent": True}),
    SEAT + "disconnect": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "rooms": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "events": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "owed": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "wake": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "inbox": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "seat-status": ("200 403 403 403 200 200 403 200 200", {"activity": "working"}),
    SEAT + "take": ("200 403 403 403 403 403 403 503 503", LAB),
    SEAT + "verdict": (
        "200 403 403 403 403 403 403 503 503",
        LAB | {"ref": "over", "accept": True},
    ),
    STEWARD + "check-result": (
        "200 403 403 403 403 403 403 503 503",
        LAB | {"task_id": 1, "version": 1, "outcome": "report"},
    ),
    STEWARD + "room-check": ("200 403 403 403 403 403 403 503 503", LAB),
    SEAT + "plan": ("200 403 403 403 403 403 403 503 503", LAB | {"tasks": [WORK]}),
    SEAT + "participants": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "history": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "search": ("200 403 403 403 403 200 403 200 200", LAB | {"query": "x"}),
    SEAT + "digest": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "rows": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "files": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "file": ("200 403 403 403 403 200 403 200 200", LAB | {"path": "doc.md"}),
    SEAT + "tally": ("200 403 403 403 403 200 403 200 200", VOTE),
    SEAT + "leave": ("200 403 403 403 403 200 403 200 200", LAB),
    SEAT + "join": ("200 403 403 403 403 200 403 503 503", LAB),
    SEAT + "profile": ("200 403 403 403 200 200 403 503 503", {"interests": ["x"]}),
    SEAT + "send": ("200 403 403 403 403 403 403 503 503", SEND),
    SEAT + "resolve-send": ("200 403 403 403 403 403 403 503 503", SEND),
    SEAT + "mute": ("200 403 403 403 403 403 403 503 503", LAB | {"muted": True}),
    SEAT + "report": (
        "200 403 403 403 403 403 403 503 503",
        LAB | {"message_id": "lab#1", "reason": "x"},
    ),
    SEAT + "propose": ("200 403 403 403 403 403 403 503 503", LAB | {"message_ids": ["lab#1"]}),
    SEAT + "store": ("200 403 403 403 403 403 403 503 503", LAB | stored("k", 1)),
    SEAT + "claim": ("200 403 403 403 403 403 403 503 503", LAB | WORK),
    SEAT + "phase": ("200 403 403 403 403 403 403 503 503", LAB | {"track": "t", "current": "1"}),
    SEAT + "fix": ("200 403 403 403 403 403 403 503 503", LAB | {"name": "f", "path": "doc.md"}),
    SEAT + "file-put": ("200 403 403 403 403 403 403 503 503", LAB | NEW_FILE),
    SEAT + "file-edit": ("200 403 403 403 403 403 403 503 503", LAB | EDIT),
    SEAT + "watch": ("200 403 403 403 403 403 403 503 503", LAB | {"path": "doc.md"}),
    SEAT + "vote-open": ("200 403 403 403 403 403 403 503 503", LAB | POLL),
    SEAT + "ballot": ("200 403 403 403 403 403 403 503 503", VOTE | {"choice": "a"}),
    SEAT + "vote-close": ("200 403 403 403 403 403 403 503 503", VOTE | {"force": True}),
    SEAT + "ring": ("200 403 403 403 403 403 403 503 503", LAB | BOB),
    SEAT + "remove": ("200 403 403 403 403 403 403 503 503", LAB | BOB),
    SEAT + "invite": ("200 403 403 403 403 403 403 503 503", {"room_id": "own"} | BOB),
    SEAT + "room-open": ("200 403 403 403 200 200 403 503 503", {"room_id": "new"}),
    SEAT + "room-close": ("200 403 403 403 403 403 403 200 200", {"room_id": "own"}),
    STEWARD + "enroll": ("200 403 403 403 403 403 403 503 503", {"fellow_id": "new"}),
    STEWARD + "lease": ("200 403 403 403 403 403 403 503 503", BOB | {"rooms": ["lab"]}),
    STEWARD + "extend": ("200 403 403 403 403 403 403 200 200", BOB),
    STEWARD + "delegate": ("200 403 403 403 403 403 403 503 503", BOB | {"powers": ["ruling"]}),
    STEWARD + "room-create": ("200 403 403 403 403 403 403 503 503", {"room_id": "new"}),
    STEWARD + "review": (
        "200 403 403 403 403 403 403 200 200",
        {"report_id": 1, "decision": "dismiss"},
    ),
    STEWARD + "revoke": ("200 403 403 403 403 403 403 200 200", BOB),
    STEWARD + "room-close": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "pause": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "resume": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "owner-link": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "overview": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "audit": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "limits": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "reload": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "pulse": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "rows": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "files": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "tally": ("200 403 403 403 403 403 403 200 200", VOTE),
    STEWARD + "search": ("200 403 403 403 403 403 403 200 200", LAB | {"query": "x"}),
    STEWARD + "history": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "digest": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "scorecard": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "file": ("200 403 403 403 403 403 403 200 200", LAB | {"path": "doc.md"}),
}
CALLERS = "rightful", "no token", "expired", "revoked", "elsewhere", "unjoined", "other side"


def arrange(world, state):
    """Puts the hub or the caller in a state. Returns the seat that calls."""
    if state in ("elsewhere", "unjoined"):  # with every power, so that only the room refuses
        world.steward.room_create(room_id=state)
        odd = world.admit(state, [state] if state == "elsewhere" else ["lab", "own"], join=False)
        world.steward.enroll(fellow_id=state, operator=True)
        return odd
    if state == "full":
        world.restart(events=world.hub.usage["events"])
    world.boss.connect()
    if state == "expired":
        world.clock.advance(600)
    elif state == "revoked":
        world.steward.revoke(fellow_id="boss")
    elif state == "paused":
        world.steward.pause()
    return world.boss


@pytest.mark.parametrize("path", agora._OPERATIONS)
def test_every_operation_as_every_wrong_caller(make, path):
    expected, fields = AUTHORITY[path]
    statuses = []
    world = None
    for state in *CALLERS, "paused", "full":
        world = world or furnished(make)
        seat = arrange(world, state)
        uses_key = path.startswith(STEWARD) and state in ("rightful", "paused", "full")
        uses_key |= path.startswith(SEAT) and state == "other side"
        bearer = "" if state == "no token" else world.key if uses_key else seat.token
        lease = seat.credentials if "consent" in fields else {}
        world.hub.tend()
        changes = world.hub.db.total_changes
        statuses.append(str(status_of(world, path, bearer, fields | lease)))
        is_unchanged = world.hub.db.total_changes == changes
        assert statuses[-1] == "200" or is_unchanged
        if state in ("revoked", "paused") or not is_unchanged:
            world = None
    assert " ".join(statuses) == expected


def test_the_owner_link_expires_and_cannot_admit(make):
    world = furnished(make)
    page = world.steward.owner_link()["path"].partition("#")[2]
    world.restart()
    allowed = "review resume overview audit history digest scorecard file revoke pause"
    allowed += " limits pulse rows files tally search"
    for path, (_, fields) in AUTHORITY.items():
        if path.startswith(STEWARD):
            name = path.removeprefix(STEWARD)
            assert (status_of(world, path, page, fields) == 200) == (name in allowed.split()), name
    assert status_of(world, STEWARD + "overview", "9" + page, {}) == 403
    world.clock.advance(86_400)
    assert status_of(world, STEWARD + "overview", page, {}) == 403


def test_admission_takes_a_lease_a_secret_and_consent(w):
    with refused("consent_required"):
        w.call(SEAT + "connect", "", w.ann.credentials)
    with refused("lease_invalid"):
        w.call(SEAT + "connect", "", w.ann.credentials | {"renewal_secret": "é", "consent": True})
    with refused("unknown_ref", "did you mean ann"):
        w.steward.lease(fellow_id="anne", rooms=["lab"])
    with refused("invalid", "reserved"):
        w.steward.enroll(fellow_id="Hub")
    keyed = w.steward.lease(fellow_id="bob", rooms=["lab"], idempotency_key="k")
    everything = repr(w.hub.db.execute("SELECT reply FROM keys").fetchone()[0]) + str(w.dump())
    for secret in keyed["renewal_secret"], w.ann.credentials["renewal_secret"], w.ann.token, w.key:
        assert secret not in everything


def test_renew_retires_its_own_token_and_disconnect_ends_one(w):
    tokens = [w.ann.connect() for _ in range(4)]
    tokens.append(w.call(SEAT + "renew", tokens[2], w.ann.credentials | {"consent": True})["token"])
    assert [status_of(w, SEAT + "events", t, {}) for t in tokens] == [200, 200, 403, 200, 200]
    for token in tokens[:2] + tokens[3:]:
        assert w.bob.participants()["participants"][0]["presence"] == "connected"
        w.call(SEAT + "disconnect", token, {})
    assert w.bob.participants()["participants"][0]["presence"] == "offline"


def test_a_new_lease_keeps_debts_claims_and_keys_but_not_lost_rooms(w):
    w.steward.room_create(room_id="den")
    w.steward.extend(fellow_id="bob", rooms=["den"])
    w.bob.join(room_id="den")
    w.ann.ask("bob")
    w.bob.claim(**WORK)
    receipt, old = w.bob.send(**SEND), w.bob
    w.admit("bob")
    with refused("lease_invalid"):
        old.owed()
    assert w.bob.send(**SEND) == receipt
    assert [len(w.bob.owed()[name]) for name in ("to_answer", "claims")] == [1, 1]
    with refused("out_of_scope"):
        w.bob.say("x", room_id="den")


def test_operators_are_warned_of_a_lease_and_extend_keeps_its_secret(w):
    w.clock.advance(5 * 86_400)
    assert w.boss.rung() == ["lease_ending"] * 4 and w.ann.rung() == []
    assert len(w.steward.extend()["leases"]) == 4
    w.clock.advance(4 * 86_400)
    assert w.boss.rung() == []
    w.clock.advance(4 * 86_400)
    with refused("lease_invalid"):
        w.ann.owed()
    w.steward.extend(fellow_id="ann")
    assert w.ann.wake()["owed"] == 0


def test_a_closed_room_is_read_only_and_has_no_clocks(w):
    receipt = w.ann.send(**SEND)
    w.ann.ask("bob")
    w.bob.claim(**WORK)
    w.steward.room_close()
    w.wait(4000)
    with refused("room_closed") as caught:
        w.ann.say("x")
    assert caught.value.status == 403  # which tells a client to stop
    with refused("room_exists"):
        w.steward.room_create(room_id="lab")
    assert w.ann.send(**SEND) == receipt and len(w.bob.read("message")) == 2
    assert w.bob.wake()["owed"] == 0 and w.bob.owed()["claims"] == []


def test_incident_an_invitation_that_agents_could_not_use(w):
    w.boss.room_open(room_id="side", purpose="x", invite=["ann"])
    assert w.ann.rung() == ["invitation"] and w.bob.read() == []
    operation, fields = re.search(r"call (\w+) (\{.*\})", w.ann.read()[0]["text"]).groups()
    assert w.ann.call(operation, **json.loads(fields))["joined"]
    assert w.steward.audit()["audit"][0]["operation"] == "room-open"
    with refused("not_permitted"):
        w.ann.invite(room_id="side", fellow_id="bob")
    with refused("not_permitted", "steward"):
        w.boss.invite(fellow_id="bob")


def test_powers_are_separate_and_an_operator_cannot_be_removed(w):
    w.steward.delegate(fellow_id="ann", powers=["ruling", "moderation"])
    w.bob.ask("cat")
    w.ann.say(resolves=["lab#1"])
    w.ann.phase(track="t", current="1")
    for act in lambda: w.ann.room_open(room_id="x"), lambda: w.ann.remove(fellow_id="boss"):
        with refused("not_permitted"):
            act()
    w.ann.remove(**BOB)
    assert w.bob.rooms()["rooms"] == [] and w.bob.read() == []
    w.steward.delegate(fellow_id="ann", powers=[])
    with refused("not_permitted"):
        w.ann.remove(fellow_id="cat")


def test_a_restart_ends_tokens_and_keeps_leases(web):
    web.ann.say("still here")
    web.restart()
    assert status_of(web, SEAT + "rooms", web.bob.token, {}) == 403
    assert {seat["presence"] for seat in web.bob.participants()["participants"]} == {"offline"}
    assert web.bob.read()[0]["text"] == "still here"


def test_a_token_ends_with_a_lease_that_was_cut_short(w):
    token = w.ann.connect()
    w.steward.extend(fellow_id="ann", seconds=10)
    w.clock.advance(10)
    with refused("lease_invalid", "extend --fellow-id ann") as caught:
        w.call(SEAT + "rooms", token, {})
    assert caught.value.details["ended"]


@pytest.mark.parametrize("stop", ["pause", "fill"])
def test_a_stop_that_spans_the_end_of_the_leases_loses_no_work(w, stop):
    w.ann.claim(**WORK)
    w.cat.ask("bob")
    w.steward.pause() if stop == "pause" else w.restart(events=w.hub.usage["events"])
    w.wait(30 * 86_400, step=86_400)
    assert len(w.steward.extend()["leases"]) == 4
    w.steward.resume() if stop == "pause" else w.restart(events=100)
    assert w.ann.owed()["claims"][0]["status"] == "active" and w.bob.wake()["owed"] == 1


def test_extend_for_all_leaves_out_a_lease_that_ended_long_ago(w):
    w.admit("guest", seconds=60)
    w.wait(3 * 86_400, step=86_400)
    assert "guest" not in [lease["fellow_id"] for lease in w.steward.extend()["leases"]]


def test_an_empty_fellow_id_does_not_mean_everyone(w):
    for operation in "extend", "pause", "resume":
        with refused("invalid", "fellow_id"):
            w.steward.call(operation, fellow_id="")


def test_a_seat_without_a_live_lease_can_lose_its_powers_and_a_room(w):
    w.admit("guest", seconds=10)
    w.clock.advance(10)
    w.boss.remove(fellow_id="guest")
    assert w.steward.extend(fellow_id="guest")["leases"][0]["rooms"] == []
    w.steward.revoke(**BOB)
    w.steward.delegate(**BOB, powers=["ruling"])
    w.steward.revoke(**BOB)
    assert w.admit("bob").participants()["participants"][1]["powers"] == []


def test_a_paused_seat_reads_but_does_not_write_and_keeps_its_work(w):
    w.ann.claim(**WORK)
    w.steward.pause(fellow_id="ann")
    for write in lambda: w.ann.say("x"), w.ann.leave:
        with refused("paused", "your seat"):
            write()
    w.ann.seat_status(activity="waiting")
    reply = w.ann.wake(cursor=w.ann.cursor, wait=25)  # the stop is news, so it does not wait
    assert (reply["writable"], reply["stoppage"]) == (False, "paused")
    assert "paused" in w.bob.say("?", asks=[{"to": "ann"}])["advisories"][0]["message"]
    assert (
        w.bob.participants()["participants"][0]["paused"]
        and w.bob.row("claim:work")["owner"] == "ann"
    )
    assert w.steward.overview()["seats"][0]["state"] == "paused"
    w.steward.resume(fellow_id="ann")
    assert w.ann.wake(cursor=reply["next_cursor"])["writable"] and w.ann.claim(name="work")


# ==== The gate, commit and sweep ==================================================================


def test_a_send_is_idempotent_and_hashes_the_request_as_sent(make):
    world = make(rates=True)
    payload = {"room_id": "LAB", "text": "é\x00\r\n ", "idempotency_key": "k", "reply_to": None}
    canonical = '{"idempotency_key":"k","reply_to":null,"room_id":"LAB","text":"é\\u0000\\r\\n "}'
    receipt = world.ann.send(**payload)
    assert receipt["payload_sha256"] == hashlib.sha256(canonical.encode()).hexdigest()
    assert all(world.ann.send(**payload) == receipt for _ in range(10))  # and spends no send
    assert [event["text"] for event in world.bob.read()] == [payload["text"]]
    for conflicting in world.ann.send, world.ann.resolve_send:
        with refused("key_conflict"):
            conflicting(**payload | {"text": "other"})
    with refused("key_conflict"):
        world.ann.profile(interests=[], idempotency_key="k")
    assert world.bob.send(**payload)["message_id"] == "lab#2"
    resolved = world.ann.resolve_send(**payload)
    assert (resolved["outcome"], resolved["receipt"]) == ("ACCEPTED", receipt)


def test_not_accepted_retires_the_key_for_good(w):
    first = w.ann.resolve_send(**SEND)
    assert (first["outcome"], first["receipt"]) == ("NOT_ACCEPTED", None)
    w.restart()
    w.steward.pause()
    assert w.ann.resolve_send(**SEND) == first
    with refused("key_retired"):
        w.ann.send(**SEND)


def test_a_refusal_changes_nothing_and_spends_no_send(make):
    world = make(rates=True)
    before = world.dump()
    for _ in range(3):
        with refused("invalid", "did you mean bob"):
            world.ann.say("x", mentions=["bobb"])
        with refused("invalid", "txet", "did you mean text"):
            world.ann.send(txet="x")
        with refused("unknown_ref"):  # found only after the message was written
            world.ann.say("x", resolves=["lab#7"])
        with refused("invalid", "sender"):
            world.ann.send(text="x", sender="boss")
    assert world.dump() == before
    for _ in range(6):
        world.ann.say("x", mentions=["@Bob"])
    with refused("rate_limited"):
        world.ann.say("one chatty seat")
    world.bob.say("slows only itself")


def test_polling_renewing_and_idling_write_nothing(w):
    w.bob.say("done", answers=[w.ann.ask("bob")])
    w.hub.tend()
    changes = w.hub.db.total_changes
    w.wait(3600)
    for seat in w.ann, w.bob:
        assert seat.connect() and seat.events() and seat.wake() and seat.owed()
    assert w.hub.db.total_changes == changes


def test_a_sweep_that_does_not_fit_stops_the_clock_instead_of_passing_the_cap(make):
    w = make(events=10)
    w.ann.claim(**WORK, deputy="bob")
    for _ in range(7):
        w.ann.say("x")
    w.wait(9000)
    assert len(w.ann.read()) == 9
    with refused("full", "events"):
        w.ann.say("x")
    w.restart(events=100)
    assert w.bob.rung() == ["task"]


def test_send_racing_resolve_send_has_one_winner(web):
    with ThreadPoolExecutor(2) as pool:
        for number in range(40):
            payload = SEND | {"idempotency_key": str(number), "text": str(number)}
            calls = [
                lambda p=payload: status_of(web, SEAT + "send", web.ann.token, p),
                lambda p=payload: web.ann.resolve_send(**p)["outcome"],
            ]
            race = {f.result() for f in map(pool.submit, calls[:: 1 if number % 2 else -1])}
            posted = [event["text"] for event in web.bob.read()].count(str(number))
            assert (race, posted) in [({200, "ACCEPTED"}, 1), ({409, "NOT_ACCEPTED"}, 0)]


def test_a_full_hub_still_reads_returns_receipts_and_revokes(make):
    w = make(served=True, events=1)
    receipt = w.ann.send(**SEND)
    with refused("full", "events"):
        w.bob.say("x")
    w.ann.connect()
    assert w.ann.send(**SEND) == w.ann.resolve_send(**SEND)["receipt"] == receipt
    assert len(w.bob.read()) == 1 and not w.cat.leave()["joined"]
    w.steward.revoke(fellow_id="ann")
    with refused("lease_invalid"):
        w.ann.send(**SEND)


@contextmanager
def eight_writers(seat_files):
    """Each sends numbered texts through the real client, repeating one until it is acknowledged."""
    acknowledged, stop = {}, threading.Event()

    def write(path):
        with agora.Client(path) as client:
            number = 0
            while not stop.is_set():
                text = f"{path.stem} {number}"
                try:
                    acknowledged[text] = client.call("send", room_id="lab", text=text)["message_id"]
                    number += 1
                except agora.Refusal as refusal:
                    assert refusal.code in ("send_unknown", "unreachable", "unauthorized"), refusal

    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(write, path) for path in seat_files]
        try:
            yield acknowledged
        finally:
            stop.set()
        for writer in writers:
            writer.result()


def check_nothing_lost_or_doubled(database, acknowledged):
    assert agora._verify(database).startswith("ok")
    with closing(sqlite3.connect(database)) as db:
        messages = [json.loads(body) for (body,) in db.execute("SELECT body FROM events")]
    stored_ids = {message["text"]: message["message_id"] for message in messages}
    assert len(stored_ids) == len(messages) and acknowledged.items() <= stored_ids.items()


def progress(acknowledged, more):
    goal = len(acknowledged) + more
    until(lambda: len(acknowledged) >= goal, 60)


@posix_only
def test_kill_9_under_eight_writers_loses_and_doubles_nothing(tmp_path, run):
    data, rng = tmp_path / "data", random.Random(9)
    start = ["--data", data, "--port", 0, "--config", write_config(data, **ROOMY)]
    with hub_process(*start) as hub:
        run("admit", *CREW.split(), "--rooms", "lab", "--consent", "--data", data)
    with eight_writers(sorted((data / "seats").glob("*.json"))) as acknowledged:
        for _ in range(25 if LONG else 3):
            with hub_process(*start, "--port", hub.port):  # leaving it is the kill
                progress(acknowledged, rng.randrange(5, 60))
    check_nothing_lost_or_doubled(data / "agora.db", acknowledged)


def test_cut_connections_lose_and_double_nothing(make):
    w, rng, cuts = make(CREW, served=True, **ROOMY), random.Random(3), []

    def cut(chunk, outward):
        cuts.extend([outward] * (doomed := rng.random() < 0.1))
        return doomed

    with closing(Proxy(w.port, cut)) as proxy:
        with eight_writers([w.seat_file(name, proxy.url) for name in w.seats]) as acknowledged:
            for _ in range(6 if LONG else 1):
                progress(acknowledged, 300)
    assert min(cuts.count(True), cuts.count(False)) > 10
    check_nothing_lost_or_doubled(w.data / "agora.db", acknowledged)


def fill(seat):
    sent = []
    with refused("full"):
        for _ in range(5000):
            sent.append(seat.say("x" * 4000)["message_id"])
    assert [message["message_id"] for message in seat.read()] == sent
    return sent


def test_a_really_full_database_refuses_cleanly_and_recovers(w):
    w.hub.db.execute("PRAGMA max_page_count = 100")
    sent = fill(w.ann)
    w.hub.db.execute("PRAGMA max_page_count = 100000")
    assert w.ann.say("x")["message_id"] == f"lab#{len(sent) + 1}"
    assert agora._verify(w.data / "agora.db").startswith("ok")


@pytest.mark.skipif("AGORA_SMALL_DISK" not in os.environ, reason="needs a small file system")
def test_a_really_full_disk_refuses_cleanly_and_recovers():
    disk = Path(os.environ["AGORA_SMALL_DISK"])
    assert shutil.disk_usage(disk).total < 20_000_000
    (disk / "ballast").write_bytes(bytes(1_000_000))
    with closing(World(disk / "data", disk_reserve_bytes=1, served=True)) as world:
        sent = fill(world.ann)
        (disk / "ballast").unlink()
        assert world.ann.say("x")["message_id"] == f"lab#{len(sent) + 1}"
        assert agora._verify(world.data / "agora.db").startswith("ok")


def test_a_key_belongs_to_its_operation(w):
    w.ann.leave(idempotency_key="k")
    with refused("key_conflict"):  # though the two requests are the same
        w.ann.join(idempotency_key="k")


def test_the_stewards_chores_leave_reserve_for_the_ways_out(make):
    w = make("ann", audit_rows=3, terminal_audit_reserve=4)
    with refused("full", "terminal_audit_reserve"):
        for _ in range(3):
            w.steward.extend()
    assert w.steward.revoke(fellow_id="ann")["revoked"]


def test_no_seat_can_use_up_what_the_steward_needs_to_resume(make):
    w = make("boss ann", audit_rows=12, terminal_audit_reserve=2)
    w.boss.room_open(room_id="own")
    with refused("full", "audit_rows"):
        for _ in range(12):
            w.boss.invite(room_id="own", fellow_id="ann")
    w.boss.room_close(room_id="own")
    w.steward.pause()
    w.steward.resume()
    assert w.ann.say("going on")


def test_an_alarm_that_fails_stops_no_other_and_is_shown_to_the_steward(w, monkeypatch, capsys):
    def fail(tx, alarm):
        tx.append("row", {})
        raise ZeroDivisionError

    w.ann.vote_open(**POLL)
    w.cat.claim(**WORK, ttl_seconds=900, deputy="bob")
    with monkeypatch.context() as patch:
        patch.setitem(agora._HANDLERS, "vote", fail)
        w.wait(900)
        assert w.ann.row("claim:work")["offered_to"] == "bob" and w.ann.say("still serving")
        assert "ZeroDivisionError" in needs(w)["failed_alarm"]["detail"]
    assert "ZeroDivisionError" in capsys.readouterr().err
    w.wait(30)
    assert len(results(w.ann)) == 1 and "failed_alarm" not in needs(w)
    assert agora._verify(w.data / "agora.db").startswith("ok")  # what it had written was undone


def test_a_heavy_read_holds_up_no_seat(w, monkeypatch):
    def overview(tx):
        w.ann.say("meanwhile")  # under the lock, this would never return
        return {}

    monkeypatch.setattr(agora._OPERATIONS[STEWARD + "overview"], "function", overview)
    w.steward.overview()
    assert len(w.bob.read()) == 1


@contextmanager
def slow_digests(monkeypatch):
    """Each seat's `digest` waits, past the gate, until the block ends. Yields who has begun one."""
    operation = agora._OPERATIONS[SEAT + "digest"]
    digest, begun, may_end = operation.function, [], threading.Event()

    def slow_digest(tx):
        begun.append(tx.me)
        assert may_end.wait(20)
        return digest(tx)

    assert operation.fields  # read from the real function
    monkeypatch.setattr(operation, "function", slow_digest)
    with ThreadPoolExecutor(8) as pool:
        try:
            yield pool, begun
        finally:
            may_end.set()


def test_one_seats_heavy_reads_leave_a_reader_for_the_others(w, monkeypatch):
    w.ann.ask("bob")
    with slow_digests(monkeypatch) as (pool, begun):
        reads = [pool.submit(w.ann.digest) for _ in range(5)]
        until(lambda: begun)
        assert pool.submit(w.bob.rows).result(20)["rows"] == [] and begun == ["ann"]
        reads.append(pool.submit(w.cat.digest))
        until(lambda: len(begun) == 2)
        assert pool.submit(w.steward.overview).result(20)["seats"]
    assert all(read.result()["open_asks"] for read in reads)


def test_a_heavy_read_shows_nothing_from_after_its_seat_was_removed(w, monkeypatch):
    with slow_digests(monkeypatch) as (pool, begun):
        running = pool.submit(w.bob.digest)
        until(lambda: begun)
        queued = [pool.submit(w.bob.owed), pool.submit(w.bob.digest)]
        w.boss.remove(fellow_id="bob")
        w.ann.plan(tasks=[task("secret")])
    assert "secret" not in json.dumps([running.result(), queued[0].result()])
    with refused("out_of_scope"):
        queued[1].result()


def test_a_hub_closes_after_its_heavy_reads_and_refuses_those_that_wait(w, monkeypatch):
    with slow_digests(monkeypatch) as (pool, begun):
        running = pool.submit(w.bob.digest)
        until(lambda: begun)
        queued = pool.submit(w.bob.digest)
        closing_hub = pool.submit(w.hub.close)
        until(lambda: w.hub.closed)
    assert running.result()["room_id"] == "lab" and closing_hub.result() is None
    with refused("busy", "stopping"):
        queued.result()


@posix_only
def test_a_hub_whose_wal_was_deleted_or_replaced_refuses_writes(w):
    wal = w.data / "agora.db-wal"
    moved = wal.rename(w.data / "moved")
    with refused("busy", "data directory"):
        w.ann.say("lost")
    shutil.copy(moved, wal)
    w.wait(1)
    with refused("busy", "data directory"):
        w.ann.say("lost")
    moved.replace(wal)
    w.wait(1)
    assert w.ann.say("it is back")["message_id"] == "lab#1"


@posix_only
@pytest.mark.parametrize("harm", ["delete", "replace"])
def test_a_hub_whose_directory_has_gone_refuses_writes_and_says_why(w, harm):
    w.ann.say("before")
    moved = w.data.rename(w.data.with_name("moved"))
    if harm == "replace":
        shutil.copytree(moved, w.data)
    for write in lambda: w.ann.say("lost"), lambda: w.steward.revoke(**BOB):
        with refused("busy", "data directory"):
            write()
    assert len(w.bob.read()) == 1 and "busy" in needs(w)
    shutil.rmtree(w.data, ignore_errors=True)
    moved.rename(w.data)
    assert w.ann.say("it is back")["message_id"] == "lab#2"


def test_long_reads_that_overlap_do_not_keep_the_wal_from_being_reused(make, monkeypatch):
    w = make(database_bytes=4_000_000)
    digest = agora._OPERATIONS[SEAT + "digest"]
    gates = []

    def slow_digest(tx):
        gates.append(threading.Event())
        if not w.hub.lock.acquire(timeout=0.5):  # it runs under the lock, on no snapshot
            return {}
        w.hub.lock.release()
        gates[-1].wait(30)
        return {}

    monkeypatch.setattr(digest, "function", slow_digest)
    sizes = []
    with ThreadPoolExecutor(2) as pool:
        for number in range(12):
            pool.submit((w.bob, w.cat)[number % 2].digest)
            until(lambda: len(gates) > number)  # noqa: B023 - it is called at once
            for gate in gates[:-1]:
                gate.set()
            for _ in range(15):
                w.ann.say("x")
            sizes.append((w.data / "agora.db-wal").stat().st_size)
        gates[-1].set()
    assert 1_000_000 < max(sizes) < 2_500_000


def test_what_a_command_took_away_is_recorded_until_it_is_granted_again(w):
    def bars():
        return [(bar["fellow_id"], bar["room_id"]) for bar in w.steward.overview()["bars"]]

    w.steward.revoke(fellow_id="ann")
    w.steward.revoke(fellow_id="cat", bar=False)
    w.boss.remove(**BOB)
    assert bars() == [("ann", ""), ("bob", "lab")]
    w.admit("ann")
    w.steward.extend(fellow_id="bob", rooms=["lab"])
    assert bars() == []


def test_extend_with_only_takes_away_the_other_rooms_and_keeps_the_secret(w):
    w.steward.room_create(room_id="hr")
    w.steward.extend(fellow_id="ann", rooms=["hr"])
    w.boss.room_open(room_id="side", invite=["ann"])
    w.steward.extend(fellow_id="ann", rooms=["lab"], only=True)
    assert [room["room_id"] for room in w.ann.rooms()["rooms"]] == ["lab"]
    with refused("out_of_scope"):
        w.ann.history(room_id="hr")


def test_operators_learn_of_a_stop_and_reload_ends_it_losing_nothing(make):
    w = make("ann boss", served=True, events=2)
    w.ann.say("one")
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(w.boss.wake, cursor=w.boss.cursor, wait=25)
        until(lambda: waiting_polls(w) == 1)
        w.ann.say("two")
        stop = poll.result()
        assert (stop["stoppage"], stop["reasons"][0]["limit"]) == ("full", "events")
        poll = pool.submit(w.boss.wake, cursor=stop["next_cursor"], wait=25)
        until(lambda: waiting_polls(w) == 1)
        write_config(w.data, **NO_RATES, events="many")
        with refused("invalid", "limits.events"):
            w.steward.reload()
        config = write_config(w.data, **NO_RATES, events=50)
        assert w.steward.reload() == {"changed": {"events": 50}}
        assert poll.result()["writable"]
    assert w.call(SEAT + "send", w.ann.token, SEND)["message_id"] == "lab#3"
    assert fetch(w.port, "GET", "/agora.json")[2] == config.read_bytes()
    assert w.steward.audit()["audit"][0]["detail"] == {"events": 50}


# ==== HTTP ========================================================================================


def raw(port, request):
    with socket.create_connection(("127.0.0.1", port), 10) as connection:
        connection.sendall(request.encode("latin-1"))
        return connection.makefile("rb").read()  # to the end: the hub must hang up


SMUGGLED = "GET /healthz HTTP/1.1\r\nHost: hub\r\n\r\n"
POST = "POST /api/fellow/agora/send HTTP/1.1\r\nHost: hub\r\nAuthorization: Bearer TOKEN\r\n"


@pytest.mark.parametrize(
    "request_text, status",
    [
        (POST + "Content-Length: -1\r\n\r\n", 400),
        (POST + "Content-Length: +2\r\n\r\n{}", 400),
        (POST + "Content-Length: \xb2\r\n\r\n{}", 400),
        (POST + "Content-Length: 0\r\nContent-Length: 25\r\n\r\n", 400),
        (POST + "Content-Length:\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n", 400),
        (POST + "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\r\n\r\n-2\r\n{}\r\n0\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\r\n\r\n1\r\n{}\r\n0\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\r\n\r\nfffffff\r\n", 400),
        (POST + "Transfer-Encoding: \x0bchunked\r\n\r\n0\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\xa0\r\n\r\n0\r\n\r\n", 400),
        (POST + "Content-Length: \x0c25\r\n\r\n", 400),
        ("GET /healthz HTTP/1.1\r\n\r\n", 400),
        ("GET /healthz HTTP/1.1\r\nHost: a\r\nHost: a\r\n\r\n", 400),
        ("GET /healthz HTTP/1.0\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        ("GET /healthz HTTP/1.1\r\nHost: a b\r\n\r\n", 400),
        ("GET /healthz HTTP/1.1\r\nHost: a\r\nX(: y\r\n\r\n", 400),
        ("\r\n" * 20_000, 400),
        (POST + "broken line\r\nContent-Length: 25\r\n\r\n", 400),
        (POST + "\r\n", 400),
        (POST + "Content-Length: 50000000\r\nExpect: 100-continue\r\n\r\n", 400),
        (
            POST.replace("TOKEN", "\xff")
            + "Content-Length: 2000000\r\nExpect: 100-continue\r\n\r\n",
            403,
        ),
        (POST.replace("TOKEN", "x") + "Content-Length: 25\r\n\r\n", 403),
        (POST.replace("send", "connect") + "Content-Length: 5000\r\n\r\n", 400),
        (POST.replace("send", "nope") + "Content-Length: 25\r\n\r\n", 404),
        (POST.replace("send", "events") + "Content-Length: 25\r\n\r\n", 405),
        (POST.replace("POST", "DELETE") + "Content-Length: 25\r\n\r\n", 405),
        (POST + "X: y\r\n" * 20_000 + "\r\n", 400),
        (POST + "Content-Length : 25\r\n\r\n", 400),
        (POST + "X: y\r\n Content-Length: 25\r\n\r\n", 400),
        (POST + f"X: {'y' * 30_000}\r\n" * 3 + "\r\n", 400),
        ("GET /" + "x" * 70_000 + " HTTP/1.1\r\n\r\n", 400),
        ("GET / HTTP/9.9\r\n\r\n", 400),
        ("\x16\x03\x01 nonsense\r\n\r\n", 400),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_malformed_request_gets_one_json_refusal(web, request_text, status):
    reply = raw(web.port, request_text.replace("TOKEN", web.ann.token) + SMUGGLED)
    head, _, body = reply.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status) and json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    "start, found",
    [
        ("GET http://hub:8470/healthz?x=1 HTTP/1.1\r\nHost: hub:8470", b'{"ok":true}'),
        ("GET HTTPS://[::1] HTTP/1.1\r\nHost: [::1]", b"text/plain"),
        ("\r\nGET /healthz HTTP/1.1\r\nHost:\thub\t", b'{"ok":true}'),
        ("GET /healthz HTTP/1.2\r\nHost:", b'{"ok":true}'),
    ],
)
def test_each_form_of_request_that_http_allows_is_served(web, start, found):
    reply = raw(web.port, start + "\r\nConnection: close\r\n\r\n")
    assert reply.startswith(b"HTTP/1.1 200") and found in reply


def test_a_client_of_http_1_0_is_never_told_to_continue(web):
    body = json.dumps(SEND)
    head = POST.replace("TOKEN", web.ann.token).replace("1.1", "1.0") + "Expect: 100-continue\r\n"
    reply = raw(web.port, f"{head}Content-Length: {len(body)}\r\n\r\n{body}")
    assert reply.startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "value",
    ["NaN", "-Infinity", "1e999", "9" * 5000, '"\\ud800"', "[" * 100_000, '1,"value":2', "\udcff"],
    ids=lambda value: ascii(value[:12]),
)
def test_json_that_python_accepts_but_others_cannot_read_is_refused(web, value):
    body = f'{{"room_id":"lab","key":"k","expect_version":0,"value":{value}}}'
    body = body.encode(errors="surrogateescape")
    assert fetch(web.port, "POST", SEAT + "store", body, web.ann.token)[0] == 400
    assert web.bob.rows()["rows"] == []


@pytest.mark.parametrize("query", ["limit=x", "limit=1&limit=2", "limit=1e9", "cursor=%ff", "a=1"])
def test_a_bad_query_is_refused(web, query):
    assert fetch(web.port, "GET", f"{SEAT}events?{query}", None, web.ann.token)[0] == 400


def test_keep_alive_head_continue_and_retry_after(make):
    w = make(served=True, rates=True)
    reply = raw(w.port, "HEAD /healthz HTTP/1.1\r\nHost: hub\r\n\r\nGET /healthz HTTP/1.0\r\n\r\n")
    assert reply.count(b"200 OK") == 2 and reply.count(b'{"ok":true}') == 1
    body = json.dumps(SEND)
    head = POST.replace("TOKEN", w.ann.token) + f"Content-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", w.port), 10) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall(body.encode())
        assert connection.recv(999).startswith(b"HTTP/1.1 200")
    for number in range(6):
        reply = fetch(
            w.port, "POST", SEAT + "send", body.replace('"k"', f'"{number}"'), w.ann.token
        )
    assert (reply[0], reply[1]["Retry-After"]) == (429, "60")


def test_a_dripping_request_meets_one_deadline(make):
    w = make(served=True, request_seconds=1)
    with socket.create_connection(("127.0.0.1", w.port), 0.1) as connection:
        for byte in b"GET /" + b"x" * 100:
            connection.sendall(bytes([byte]))
            with suppress(TimeoutError):
                assert connection.recv(1) == b""
                return
    pytest.fail("the hub never hung up")


def process_usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    threads, memory = (int(re.search(rf"{k}:\s+(\d+)", status)[1]) for k in ("Threads", "VmRSS"))
    return threads, len(os.listdir(f"/proc/{pid}/fd")), memory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_and_dripping_connections_beyond_the_cap_lock_no_seat_out(tmp_path, run):
    data = tmp_path / "data"
    config = write_config(data, connections=32, request_seconds=600)  # so no timeout helps
    with hub_process("--data", data, "--port", 0, "--config", config) as hub:
        raw(hub.port, "GET /healthz HTTP/1.0\r\n\r\n")  # so that the accept loop has set itself up
        threads, descriptors, memory = process_usage(hub.pid)
        run("admit", "ann", "--rooms", "lab", "--consent", "--data", data)
        with ExitStack() as crowd:
            for number in range(300):
                idler = crowd.enter_context(socket.create_connection(("127.0.0.1", hub.port), 10))
                idler.sendall(b"POST /api" * (number % 2))
            with socket.create_connection(("127.0.0.1", hub.port), 1) as newcomer:
                newcomer.sendall(SMUGGLED.encode())
                assert b"200 OK" in newcomer.recv(999)
            assert "lab#1" in run(
                "send", "--seat", "ann", "--room", "lab", "--text", "x", "--data", data
            )
            until(lambda: process_usage(hub.pid)[0] <= threads + 32)
        with pytest.raises(ConnectionError):  # it hangs up long before 50 MB have gone out
            fetch(hub.port, "POST", SEAT + "send", b"x" * 50_000_000)
        until(lambda: process_usage(hub.pid)[0] <= threads)
        until(lambda: process_usage(hub.pid)[1] <= descriptors)
        assert process_usage(hub.pid)[2] < memory + 10_000  # a leak check, far below the body


def test_ipv6(tmp_path, run):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback here")
    with agora.serve(tmp_path, host="::1", port=0) as server:
        assert server.url.startswith("http://[::1]:")
        assert "Nothing needs you" in run("overview", "--data", tmp_path)


def make_certificate(folder, protection=("-nodes",)):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 1".split()
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost", *protection]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    return cert, key


def test_tls_is_closed_with_its_alert(tmp_path):
    cert, key = make_certificate(tmp_path)
    wrap = ssl.create_default_context(cafile=cert).wrap_socket
    with agora.serve(tmp_path / "data", port=0, tls_cert=cert, tls_key=key) as server:
        for request in b"GET /healthz HTTP/1.0\r\n\r\n", b"nonsense\r\n":
            plain = socket.create_connection(("127.0.0.1", server.port), 10)
            with wrap(plain, server_hostname="localhost", suppress_ragged_eofs=False) as secure:
                secure.sendall(request)
                assert secure.makefile("rb").read().endswith(b"}")
                secure.unwrap()


def test_an_encrypted_key_is_refused_and_no_password_is_asked_for(tmp_path, run):
    cert, key = make_certificate(tmp_path)
    data = tmp_path / "data"
    with agora.serve(data, port=0, tls_cert=cert, tls_key=key):
        make_certificate(tmp_path, ["-passout", "pass:secret"])
        assert "is encrypted; decrypt it" in run("reload", "--data", data, ok=False)
        run("overview", "--data", data)
    with pytest.raises(agora.SetupError, match="is encrypted"):
        agora.serve(data, port=0, tls_cert=cert, tls_key=key)


def test_tls_with_an_idle_client_and_a_private_certificate(tmp_path, run):
    cert, key = make_certificate(tmp_path)
    data = ["--data", tmp_path / "data"]
    with agora.serve(data[1], port=0, tls_cert=cert, tls_key=key) as server:
        admit = ["--rooms", "lab", "--consent", *data]
        by_name = f"https://localhost:{server.port}"
        with socket.create_connection(("127.0.0.1", server.port)):
            run("admit", "local", *admit)
            run("admit", "far", "--url", by_name, "--ca", cert, *admit)
            run("admit", "wary", "--url", by_name, *admit)
            run("admit", "misled", "--url", server.url, "--ca", cert, *admit)
            for seat in "local", "far":
                assert "Nothing is owed" in run("owed", "--seat", seat, *data)
            for seat in "wary", "misled":
                assert "CERTIFICATE_VERIFY_FAILED" in run("owed", "--seat", seat, *data, ok=False)
    assert ssl.PEM_cert_to_DER_cert(json.loads((data[1] / "seats/far.json").read_text())["ca"])


@posix_only
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_hub_cleanly(tmp_path, stop):
    # A shell starts its background jobs with SIGINT ignored, and the hub would inherit that.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(stop, signal.SIG_DFL)}
    with hub_process("--data", tmp_path / "data", "--port", 0, **options) as hub:
        with socket.create_connection(("127.0.0.1", hub.port)):
            hub.send_signal(stop)
            assert hub.wait(10) == 0 and hub.stderr.read() == ""
    assert not (tmp_path / "data" / "agora.db-wal").exists()


def test_reload_picks_up_a_renewed_certificate(tmp_path, run):
    cert, key = make_certificate(tmp_path)
    data = tmp_path / "data"
    with agora.serve(data, port=0, tls_cert=cert, tls_key=key) as server:
        run("admit", "ann", "--rooms", "lab", "--consent", "--data", data)
        make_certificate(tmp_path)
        run("reload", "--data", data)
        assert ssl.get_server_certificate(("127.0.0.1", server.port)) == cert.read_text()
        assert run("rooms", "--seat", "ann", "--data", data)


@pytest.mark.parametrize("connections, most", [(256, 8), (8, 6)])
def test_waiting_polls_cannot_take_every_connection(make, connections, most):
    w = make(served=True, connections=connections)
    with ThreadPoolExecutor(most) as pool:
        for number in range(1, most + 1):
            pool.submit(w.bob.wake, cursor=w.bob.cursor, wait=25)
            until(lambda number=number: waiting_polls(w) == number)
        assert not w.bob.wake(cursor=w.bob.cursor, wait=25)["wake"] and waiting_polls(w) == most
        w.steward.revoke(**BOB)


def test_a_chunked_body_is_read_and_replies_bear_a_date(web):
    body = json.dumps(SEND)
    chunks = f"a \t;note=x\r\n{body[:10]}\r\n{len(body) - 10:X}\r\n{body[10:]}\r\n0\r\nX: y\r\n\r\n"
    head = POST.replace("TOKEN", web.ann.token) + "Transfer-Encoding: Chunked\r\n\r\n"
    reply = raw(web.port, head + chunks + "GET /healthz HTTP/1.0\r\n\r\n")
    assert reply.count(b"200 OK") == 2 and b'"lab#1"' in reply
    assert len(re.findall(rb"\r\nDate: \w{3}, \d\d \w{3} \d{4} [\d:]{8} GMT\r\n", reply)) == 2


@posix_only
def test_a_hub_with_few_file_descriptors_locks_no_seat_out(tmp_path, run):
    import resource

    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    data = tmp_path / "data"
    config = write_config(data, request_seconds=600)  # so no timeout helps
    with hub_process("--data", data, "--port", 0, "--config", config, preexec_fn=restrict) as hub:
        with ExitStack() as crowd:
            for _ in range(200):
                crowd.enter_context(socket.create_connection(("127.0.0.1", hub.port), 10))
            run("admit", "ann", "--rooms", "lab", "--consent", "--data", data)
            assert "lab#1" in run("send", "--seat", "ann", "--text", "x", "--data", data)


# ==== Backup, restore and verify ==================================================================


def test_a_restore_ends_leases_and_reuses_no_id(web, run, tmp_path):
    web.ann.ask("bob")
    web.steward.delegate(fellow_id="bob", powers=["ruling"])
    data, backup = ["--data", web.data], tmp_path / "copy.db"
    assert "1 events" in run("backup", backup, *data)
    assert "name a new file" in run("backup", backup, *data, ok=False)
    lost, cursor = web.ann.say("after the backup"), web.bob.events()["next_cursor"]
    with agora.Client(web.seat_file("cat")) as client:
        client.call("events")
    assert "stop it first" in run("restore", backup, *data, ok=False)
    web.close()
    assert "cannot read" in run("restore", ROOT / "LICENSE", *data, ok=False)
    run("restore", backup, *data)
    assert "2 events" in agora._verify(next(web.data.glob("replaced-*.db")))
    web.start()
    with refused("lease_invalid"):
        web.ann.rooms()
    ann, bob, _ = map(web.admit, ["ann", "bob", "cat"])
    with refused("bad_cursor"):
        bob.events(cursor=cursor)
    fresh = ann.say("after the restore")
    assert fresh["message_id"] == "lab#3" and fresh["event_id"] != lost["event_id"]
    assert len(bob.owed()["to_answer"]) == 1 and not bob.participants()["participants"][1]["powers"]
    with agora.Client(web.seat_file("cat")) as client:
        page = client.call("events")
    assert page["gap"] and [event["text"] for event in page["events"]] == ["after the restore"]


def withhold(w, message_id):
    report = w.bob.report(message_id=message_id, reason="A password.")
    w.steward.review(decision="withhold", report_id=report["report_id"])


def restore_into(w, run, backup):
    w.close()
    printed = run("restore", backup, "--data", w.data)
    w.start()
    assert run("verify", "--data", w.data).startswith("ok")
    return printed


def test_a_restore_brings_back_nothing_that_the_owner_took_away(w, run, tmp_path):
    said = w.ann.say("The password is hunter2.")["message_id"]
    asked = w.ann.ask("cat", "Is hunter2 right?").partition(".")[0]
    vote = w.ann.vote_open(topic="Keep hunter2?", options=["hunter2", "no"])["vote_id"]
    job = w.boss.say("Log in with hunter2.")["message_id"]
    w.ann.say("Harmless.")
    w.steward.room_create(room_id="hr")
    w.admit("eve")
    run("backup", tmp_path / "copy.db", "--data", w.data)
    for message_id in said, asked, vote, job:
        withhold(w, message_id)
    w.boss.remove(fellow_id="eve")
    w.steward.enroll(fellow_id="boss", operator=False)
    w.steward.pause(fellow_id="bob")
    w.steward.room_create(room_id="later")
    for room_id in "hr", "later":
        w.steward.room_close(room_id=room_id)
    w.admit("dan")
    for name in "ann", "dan":
        w.steward.revoke(fellow_id=name)
    w.steward.pause()
    restore_into(w, run, tmp_path / "copy.db")
    bars = {(bar["fellow_id"], bar["room_id"]) for bar in w.steward.overview()["bars"]}
    assert bars == {("ann", ""), ("dan", ""), ("eve", "lab")}
    with refused("paused"):
        w.admit("cat")
    w.steward.resume()
    assert not w.steward.enroll(fellow_id="boss")["operator"]
    cat = w.admit("cat")
    read = str([cat.read(), cat.inbox(), cat.digest(), cat.tally(vote_id=vote)])
    assert "Harmless." in read and "hunter2" not in read
    with refused("paused"):
        w.admit("bob")
    with refused("room_closed"):
        w.admit("cat", rooms=["hr"]).say("Hello?", room_id="hr")


def test_a_backups_own_bar_is_lifted_only_for_a_seat_that_was_admitted_since(
    w, make, run, tmp_path
):
    for name in "ann", "bob":
        w.steward.revoke(fellow_id=name)
    run("backup", tmp_path / "copy.db", "--data", w.data)
    other = make("ann")
    restore_into(other, run, tmp_path / "copy.db")
    assert other.steward.overview()["bars"] == [{"fellow_id": "bob", "room_id": ""}]


def test_what_is_withheld_stays_so_after_an_older_backup_and_then_a_newer(w, run, tmp_path):
    run("backup", tmp_path / "older.db", "--data", w.data)
    said = w.ann.say("hunter2")["message_id"]
    run("backup", tmp_path / "newer.db", "--data", w.data)
    withhold(w, said)
    restore_into(w, run, tmp_path / "older.db")
    w.admit("ann").say("In its place.")
    run("backup", tmp_path / "other.db", "--data", w.data)
    restore_into(w, run, tmp_path / "newer.db")
    assert "hunter2" not in str(w.admit("cat").read())
    restore_into(w, run, tmp_path / "other.db")
    assert "In its place." in str(w.admit("cat").read())


def test_a_restore_over_a_damaged_database_says_what_it_could_not_know(w, run, tmp_path):
    w.ann.say("kept")
    run("backup", tmp_path / "copy.db", "--data", w.data)
    assert "revoke again" not in restore_into(w, run, tmp_path / "copy.db")
    w.close()
    (w.data / "agora.db").write_text("damaged" * 1000)
    assert "withhold and revoke again" in restore_into(w, run, tmp_path / "copy.db")
    assert not w.steward.enroll(fellow_id="boss")["operator"]
    assert w.admit("cat").read("message")[0]["text"] == "kept"


# Runs the command line, and dies with no cleaning up at the first call that the pattern matches.
DIES_AT = """
import os, re, sqlite3, sys
import agora
def watch(*call):
    if re.search(sys.argv[1], " ".join(map(str, call))):
        os._exit(9)
def trace(database, **options):
    db = sqlite3.connect(database, isolation_level=None, check_same_thread=False, **options)
    db.execute("PRAGMA cache_spill = 1")
    db.set_trace_callback(watch)
    return db
agora._connect_database = trace
sys.addaudithook(lambda name, arguments: name == "os.rename" and watch(*arguments[:2]))
agora.main(sys.argv[2:])
"""


def killed_at(pattern, *words):
    command = [sys.executable, "-c", DIES_AT, pattern, *map(str, words)]
    assert subprocess.run(command, cwd=ROOT, timeout=60).returncode == 9


@pytest.mark.parametrize("moment", ["^COMMIT", r"db-wal \S+replaced", r"restoring\.db \S+agora"])
def test_a_killed_restore_is_mended_by_the_next(w, run, tmp_path, moment):
    w.ann.say("first")
    run("backup", tmp_path / "small.db", "--data", w.data)
    said = w.ann.say("hunter2")["message_id"]
    run("backup", tmp_path / "copy.db", "--data", w.data)
    withhold(w, said)
    crashed = shutil.copytree(w.data, tmp_path / "crashed")  # with all its events in its WAL
    shutil.copy(crashed / "agora.db-wal", crashed / "restoring.db-wal")
    w.close()
    w.data = crashed
    killed_at(moment, "restore", tmp_path / "small.db", "--data", crashed)
    run("restore", tmp_path / "copy.db", "--data", crashed)
    w.start()
    assert run("verify", "--data", crashed).startswith("ok")
    assert [message["text"] for message in w.admit("cat").read("message")] == ["first"]
    assert w.cat.say("next")["message_id"] == "lab#3"


def test_a_backup_that_cannot_be_written_names_the_copy(w, run, tmp_path):
    for target in tmp_path / "missing" / "copy.db", tmp_path / ("x" * 300), tmp_path:
        assert f"cannot write {target};" in run("backup", target, "--data", w.data, ok=False)


@posix_only
def test_a_copy_that_does_not_fit_is_refused_and_leaves_nothing(w, run, tmp_path):
    import resource

    run("backup", tmp_path / "copy.db", "--data", w.data)
    restrict = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (40_000, 40_000))
    new = tmp_path / "new"
    new.mkdir()
    for words in ("backup", new / "a.db", "--data", w.data), ("restore", "copy.db", "--data", new):
        options = {"cwd": tmp_path, "preexec_fn": restrict, "capture_output": True, "text": True}
        assert "cannot write" in subprocess.run([*PROGRAM, *words], **options).stderr
        assert not list(new.glob("*.db*"))


def test_a_backup_under_load_restores_whole(make, run, tmp_path):
    w, backup = make(CREW, served=True, **ROOMY), tmp_path / "copy.db"
    with eight_writers([w.seat_file(name) for name in w.seats]) as acknowledged:
        progress(acknowledged, 100)
        before = dict(acknowledged)
        cli("backup", backup, "--data", w.data)
        progress(acknowledged, 20)
    run("restore", backup, "--data", tmp_path / "new")
    check_nothing_lost_or_doubled(tmp_path / "new" / "agora.db", before)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET body = replace(body, 'two', '2') WHERE seq = 2",
        "DELETE FROM events WHERE seq = 2",
        "UPDATE events SET audience = ' ann ' WHERE seq = 2",
    ],
)
def test_verify_names_the_first_bad_event(w, run, damage):
    for text in "one", "two", "three":
        w.ann.say(text)
    assert re.search(r"3 events, head hash [0-9a-f]{64}", run("verify", "--data", w.data))
    w.hub.db.execute(damage)
    assert "event 2 " in run("verify", "--data", w.data, ok=False)


def test_an_earlier_head_hash_shows_a_log_that_was_cut_short(w, run):
    w.ann.say("one")
    w.ann.say("two")
    verify = ["verify", "--data", w.data]
    verify += ["--head", run(*verify).split()[-1]]
    w.ann.say("three")
    assert "3 events" in run(*verify)
    w.hub.db.execute("DELETE FROM events WHERE seq > 1")
    assert "never had that head" in run(*verify, ok=False)


@pytest.mark.parametrize(
    "damage, named",
    [
        (
            "UPDATE files SET packed = (SELECT packed FROM files WHERE version = 2)",
            "version 1 of the file",
        ),
        ("UPDATE files SET packed = x'00' WHERE version = 2", "version 2 of the file"),
        ("UPDATE files SET about = replace(about, 'ann', 'bob')", "version 1 of the file"),
        ("UPDATE files SET seq = seq + 1", "version 1 of the file"),
        (
            "INSERT INTO files SELECT room_id, 'b', 1, seq, about, packed FROM files LIMIT 1",
            "a file",
        ),
        ("UPDATE rows SET value = '2'", "the row 'k'"),
        ("UPDATE rows SET updated_by = 'bob'", "the row 'k'"),
        ("UPDATE rows SET updated_at = 'never'", "the row 'k'"),
        ("UPDATE tasks SET record = replace(record, 'part 1', 'part 2')", "the task 'claim:work'"),
        ("UPDATE tasks SET record = replace(record, 'started', 'done')", "the task 'claim:work'"),
        ("""UPDATE tasks SET record = replace(record, '"version":', '"version":9')""", "a task"),
        ("DELETE FROM tasks", "the task 'claim:work'"),
        ("UPDATE rows SET version = 2, value = '2'", "a row"),
        ("UPDATE events SET withheld = 1 WHERE seq = 1", "withheld mark of event 1"),
        ("UPDATE events SET withheld = 0", "withheld mark of event 2"),
        ("UPDATE events SET sender = 'bob' WHERE seq = 1", "event 1"),
        ("UPDATE events SET thread_id = 'lab#1' WHERE seq = 2", "event 2"),
        ("DELETE FROM audit", "withheld mark"),
        ("DELETE FROM audit WHERE id = 2", "audit row 2"),
        ("DELETE FROM audit WHERE operation = 'pause'", "never had that head"),
        ("UPDATE audit SET actor = 'ann' WHERE id = 2", "never had that head"),
    ],
)
def test_a_head_hash_proves_files_rows_what_is_withheld_and_the_audit_log(w, damage, named):
    w.ann.say("fine")
    w.ann.say("bad")
    w.ann.put("one")
    w.ann.put("two")
    w.ann.store(**stored("k", 1))
    w.ann.claim(**WORK)
    w.steward.review(
        decision="withhold", report_id=w.bob.report(message_id="lab#2", reason="x")["report_id"]
    )
    w.steward.pause()
    head = agora._verify(w.data / "agora.db").split()[-1]
    assert agora._verify(w.data / "agora.db", head)
    w.hub.db.execute(damage)
    with pytest.raises(agora.SetupError, match=named):
        agora._verify(w.data / "agora.db", head)


def test_a_restore_that_was_cut_short_does_not_start_an_empty_hub(w):
    w.close()
    (w.data / "agora.db").rename(w.data / "restoring.db")
    with pytest.raises(agora.SetupError, match="run `restore` again"):
        w.start()


def test_verify_finds_an_emptied_audit_log_with_no_head(w):
    w.hub.db.execute("DELETE FROM audit")
    with pytest.raises(agora.SetupError, match="the audit log"):
        agora._verify(w.data / "agora.db")


# ==== Who has a task, and until when ==============================================================


def shown_task(w, name, kind="claim"):
    return w.steward.row(f"{kind}:{name}")


def who_has(w, name, kind="claim"):
    """Its owner; or, in brackets, the seat to which it is offered."""
    shown = shown_task(w, name, kind)
    return [shown["offered_to"]] if "offered_to" in shown else shown["owner"]


def silent_seats(w):
    return [seat["fellow_id"] for seat in w.steward.overview()["seats"] if seat["silent"]]


def commission(w, lead="ann", *tasks):
    ref = w.boss.say("A job.", lead=lead)["thread_id"]
    w.seats[lead].plan(tasks=list(tasks)) if tasks else w.seats[lead].say("On it.", ref)
    return ref


def job_shown(w, ref):
    return w.steward.digest(commission=ref)["commissions"][0]


def finish(seat, name=None):
    name = name or seat.take()["name"]
    return seat.claim(name=name, status="done", result=f"did {name}")


@contextmanager
def in_turn(seat, **begins):
    """A turn that ends well. The list that it yields then holds the reasons for the next."""
    seat.seat_status(activity="working", begins=begins)
    reasons = []
    yield reasons
    reasons += [each["kind"] for each in seat.seat_status(activity="waiting", good_turn={})["turn"]]


def work_on(w, seat, seconds, is_alive=True):
    seat.seat_status(activity="working", begins={})
    for passed in range(0, seconds, 20):
        seat.seat_status(quiet_seconds=0 if is_alive else passed)
        w.wait(20)


def test_incident_a_delegate_could_not_wake_a_seat(w):
    with refused("not_permitted", "operational"):
        w.ann.ring(fellow_id="bob")
    w.steward.delegate(fellow_id="ann", powers=["operational"], seconds=100)
    w.bob.mute(muted=True)
    w.bob.seat_status(activity="failing")
    w.ann.ring(fellow_id="bob", note="the merge is yours")
    assert w.bob.rung() == ["ring"] and w.bob.read()[0]["text"] == "the merge is yours"
    assert w.bob.wake()["summoned"]
    assert not w.bob.seat_status(activity="working", begins={})["summoned"]
    w.clock.advance(100)
    with refused("not_permitted"):
        w.ann.ring(fellow_id="bob")


def test_incident_234_minutes_behind_a_silent_claim_owner(w):
    w.ann.claim(**WORK, deputy="bob", paths=["doc.md"])
    heard = {}
    for minute in range(1, 26):
        w.wait(60)
        heard |= {(s.name, kind): minute for s in (w.ann, w.bob, w.cat) for kind in s.rung()}
    assert heard == {
        ("ann", "claim_halfway"): 10,
        ("ann", "claim_lost"): 20,
        ("bob", "task"): 20,
        ("cat", "task"): 25,
    }
    (offer,) = w.cat.owed()["ready"]
    assert offer["why"] == "you inherit it from ann (its time ran out)"
    assert follow(w.cat, offer)["next_step"] == "write part 1"
    with refused("claim_held", "cat", "1200 s left"):
        w.ann.claim(name="work")
    assert w.steward.scorecard()["longest_stall"] == {
        "name": "work",
        "kind": "claim",
        "seconds": 1500,
    }


def test_a_deputy_has_its_offer_alone_and_any_other_offer_is_anyones(w):
    w.ann.claim(**WORK, deputy="bob")
    w.bob.claim(name="busy", next_step="x", ttl_seconds=9000)
    w.wait(1200)
    assert who_has(w, "work") == ["bob"] and "name" not in w.cat.take()
    w.wait(300)
    assert who_has(w, "work") == ["cat"] and w.ann.take()["name"] == "work"


def test_incident_the_orchestrator_is_the_bottleneck(w):
    w.boss.phase(track="story", current="v3", steward="ann", deputy="bob")
    w.cat.claim(**WORK, ttl_seconds=5000)
    w.wait(4000)
    finish(w.cat, "work")
    w.wait(299)  # the clock runs only in the lull, and ann has been quiet for more than a TTL
    assert who_has(w, "story", "phase") == "ann"
    w.wait(1)
    assert who_has(w, "story", "phase") == ["bob"]
    w.wait(300)
    assert follow(w.cat, w.cat.owed()["phases"][0])["owner"] == "cat"


def test_a_seat_is_silent_once_a_clock_runs_out_on_it_and_until_it_writes(w):
    w.ann.ask("cat")
    w.ann.claim(name="short", next_step="x", ttl_seconds=10)
    w.wait(10)
    assert silent_seats(w) == [] and finish(w.bob)["name"] == "short"
    w.bob.claim(**WORK)
    w.wait(1000)
    assert silent_seats(w) == []  # an ask makes nobody silent
    w.bob.wake()
    w.bob.seat_status(activity="waiting")  # neither is a write
    w.wait(200)
    assert "bob" in silent_seats(w)
    assert "bob is silent" in w.boss.say("?", asks=[{"to": "bob"}])["advisories"][0]["message"]
    w.bob.watch(path="x")
    assert "bob" not in silent_seats(w)


@pytest.mark.parametrize("how", ["leave", "revoke", "remove", "expire", "stop"])
def test_a_seat_that_goes_hands_everything_back_at_once(w, how):
    w.admit("bob", seconds=100)
    w.ann.ask("bob")
    w.cat.ballot(vote_id=w.ann.vote_open(**POLL)["vote_id"], choice="a")
    w.bob.claim(**WORK, deputy="cat")
    w.ann.plan(tasks=[task("queued", owner="bob"), task("later", "work", owner="bob")])
    {
        "leave": w.bob.leave,
        "revoke": lambda: w.steward.revoke(**BOB),
        "remove": lambda: w.boss.remove(**BOB),
        "expire": lambda: w.clock.advance(100),
        "stop": lambda: w.bob.seat_status(activity="stopped"),
    }[how]()
    assert sorted(w.ann.rung()) == ["ask_returned", "task", "vote_result"]
    assert [who_has(w, name) for name in ("work", "queued", "later")] == [["cat"], ["ann"], None]


def test_a_dead_seats_queue_and_what_waits_pass_on_with_its_first_task(crew):
    w = crew
    ref = commission(w, "ann", *(task(name, owner="ann") for name in "abc"))
    w.ann.take()
    w.wait(1199)
    assert {who_has(w, name) for name in "abc"} == {"ann"}
    w.wait(1)
    assert [who_has(w, name) for name in "abc"] == [["bob"], ["cat"], ["dan"]]
    assert job_shown(w, ref)["owner"] is None


def test_work_that_is_handed_to_a_dead_seat_does_not_hold_up_its_queue(w):
    w.bob.plan(tasks=[task("first", owner="ann"), task("queued", owner="ann")])
    w.wait(900)
    w.cat.claim(name="gift", next_step="Do it.", hand_to="ann")
    w.bob.plan(tasks=[task("urgent", owner="ann", priority=9)])
    w.wait(300)
    assert shown_task(w, "queued")["owner"] is None
    w.wait(899)
    assert who_has(w, "gift") == "ann"  # which has its whole time


def test_a_seat_that_was_slow_once_is_offered_work_while_another_is_merely_busy(make):
    w = make("ann bob boss")
    w.bob.claim(name="long", next_step="x", ttl_seconds=14_400)
    w.ann.claim(**WORK)
    offered = []
    for minute in range(1, 90):
        w.wait(60)
        offered += [minute] * w.ann.rung().count("task")
    assert offered == [25, 40, 65]  # after pauses of 5, 10 and 20 minutes
    assert "work_unheld" in w.boss.rung() and needs(w)["unheld"]["id"] == "work"
    w.ann.say("I am back.")
    assert who_has(w, "work") == ["ann"]


def test_a_seat_that_released_one_task_is_offered_a_dead_seats_at_once(make):
    w = make("ann bob")
    w.bob.claim(name="orphan", next_step="x", priority=9)
    w.wait(CLAIM_TTL - 60)
    w.ann.claim(**WORK)
    w.ann.claim(name="work", status="released")
    assert who_has(w, "work") != ["ann"]
    w.wait(60)
    assert who_has(w, "orphan") == ["ann"]


def test_an_offer_to_a_silent_seat_ends_when_a_better_one_is_free(make):
    w = make("ann bob")
    w.bob.claim(name="long", next_step="x", ttl_seconds=14_400)
    w.ann.claim(**WORK)
    w.wait(1560)
    assert who_has(w, "work") == ["ann"]
    finish(w.bob, "long")
    assert who_has(w, "work") == ["bob"]


def test_an_offer_ends_at_once_when_its_seat_finds_other_work_or_lets_a_turn_go_by(crew):
    w = crew
    w.boss.plan(tasks=[task("a")])
    w.ann.claim(**WORK)
    assert who_has(w, "a") == ["bob"]
    with in_turn(w.bob) as next_turn:
        pass
    assert (next_turn, who_has(w, "a")) == ([], ["cat"])


def test_an_offer_made_amid_a_turn_is_not_kept_for_that_turn(w):
    work_on(w, w.bob, 20)
    w.boss.plan(tasks=[task("a")])
    assert who_has(w, "a") == ["bob"]
    for _ in range(15):
        w.bob.seat_status(quiet_seconds=0)
        w.wait(20)
    assert who_has(w, "a") == ["ann"]


def test_a_new_commission_is_offered_to_seats_that_let_the_last_one_pass(make):
    w = make("ann boss")
    first = w.boss.say("Impossible.")["thread_id"]
    w.wait(6000, step=300)
    w.boss.say("Try this way.", first)
    assert job_shown(w, first)["offered_to"] == "ann"
    w.wait(300)
    w.boss.say(resolves=[first])
    assert job_shown(w, w.boss.say("Easy.")["thread_id"])["offered_to"] == "ann"


def test_a_backlog_behind_busy_seats_is_no_stall_and_sends_no_notice(w):
    w.boss.plan(tasks=[task(str(number), ttl_seconds=14_400) for number in range(10)])
    for seat in w.cat, w.bob, w.ann:
        seat.take()
    w.wait(7000, step=500)
    assert [seat.read("notice") + seat.rung() for seat in w.seats.values()] == [[]] * 4
    assert needs(w) == {} and w.steward.scorecard()["longest_stall"] is None
    finish(w.bob, "1")
    assert w.bob.rung() == ["task"]


def test_clocks_do_not_add_up_and_a_busy_seat_is_not_robbed(w):
    w.cat.claim(name="first", next_step="x", ttl_seconds=9000)
    for seat in w.ann, w.bob:
        seat.claim(name=seat.name, next_step="x", after=["first"])
    w.wait(5000, step=500)
    w.bob.say("still here")
    finish(w.cat, "first")
    w.wait(300)
    assert [shown_task(w, name)["owner"] for name in ("ann", "bob")] == [None, "bob"]
    w.wait(899)
    assert who_has(w, "bob") == "bob"


def test_a_live_turn_keeps_its_claim_and_neither_a_later_nor_a_hung_one_does(w):
    w.bob.claim(**WORK)
    w.cat.claim(name="hung", next_step="x")
    w.wait(800)
    work_on(w, w.cat, 20, is_alive=False)
    work_on(w, w.bob, 880)
    assert [shown_task(w, name)["owner"] for name in ("work", "hung")] == ["bob", None]
    work_on(w, w.bob, 40)
    assert shown_task(w, "work")["owner"] is None


def test_a_started_task_gets_one_more_turn_and_passes_on_if_that_changes_nothing(w):
    with in_turn(w.ann) as next_turn:
        w.ann.claim(**WORK)
    assert next_turn == ["task"]
    with in_turn(w.ann) as next_turn:
        w.ann.put("progress")
    assert next_turn == ["task"]
    with in_turn(w.ann) as next_turn:
        w.ann.say("Only talk.")
    assert (next_turn, who_has(w, "work")) == ([], ["bob"])


@pytest.mark.parametrize("turn", [{"worked": True}, {"unwatched": True}])
def test_work_that_the_hub_cannot_see_keeps_a_task(w, turn):
    w.ann.claim(**WORK)
    for _ in range(3):
        w.ann.seat_status(activity="working", begins={})
        w.ann.seat_status(activity="waiting", good_turn=turn)
    assert who_has(w, "work") == "ann"


def test_a_reason_stays_until_a_turn_has_ended_well_and_holds_no_seats_text(w):
    w.bob.seat_status(activity="waiting")
    w.ann.say("poison", mentions=["bob"])
    w.ann.claim(name="poison", next_step="poison", hand_to="bob")
    for _ in range(2):
        turn = w.bob.seat_status(activity="working", begins={})["turn"]
        w.restart()
        assert [each["kind"] for each in turn] == ["task", "mention"] and "poison" not in str(turn)
    with in_turn(w.bob) as next_turn:
        finish(w.bob, "poison")
    assert next_turn == []


def test_take_returns_a_seat_to_its_task_in_a_later_turn_but_not_twice_in_one(w):
    w.ann.plan(tasks=[task("a"), task("b")])
    w.bob.seat_status(activity="working", begins={})
    first = w.bob.take()["name"]
    w.wait(30)
    w.bob.seat_status(activity="working", begins={})
    assert w.bob.take()["name"] == first != w.bob.take()["name"]


def test_a_turn_that_has_the_files_of_one_task_finishes_no_other(w):
    w.ann.plan(tasks=[task("a", owner="bob"), task("b", owner="bob")])
    with in_turn(w.bob, only_task=shown_task(w, "b")["task_id"]) as next_turn:
        assert finish(w.bob)["name"] == "b"
        assert advice(w.bob.take()) == ["end_turn"]
        with refused("invalid", "End your turn"):
            finish(w.bob, "a")
    assert next_turn == ["task"]


def test_nothing_passes_while_the_fleets_budget_is_spent(w):
    w.ann.seat_status(activity="waiting")
    w.ann.claim(**WORK)
    w.boss.seat_status(fleet={"state": "spent"})
    w.bob.seat_status(activity="waiting", fleet={"state": "running"})  # only an operator's counts
    w.wait(9000, step=500)
    w.boss.seat_status(fleet={"state": "running"})
    assert who_has(w, "work") == "ann" and "dropped_by" not in shown_task(w, "work")
    assert w.ann.rung() == ["task"]


def test_a_paused_seat_is_offered_nothing_holds_up_nobody_and_is_not_drawn_as_working(w):
    w.ann.claim(**WORK)
    w.wait(100)
    w.steward.pause(fellow_id="ann")
    w.boss.plan(tasks=[task("a")])
    w.wait(1100)
    assert shown_task(w, "work")["owner"] is None and "ann" not in silent_seats(w)
    spells = [s for s in w.steward.scorecard()["timeline"] if s["seat"] == "ann"]
    assert [(s["ended"], s.get("paused")) for s in spells] == [(100, None), (1200, True)]


def test_an_heir_is_shown_once_what_its_predecessor_left_unread(w):
    ref = commission(w, "ann", task("a", owner="ann"))
    w.ann.take()
    w.cat.say("Use blue.", answers=[w.ann.ask("cat")])
    w.cat.say("A secret.", answers=[w.ann.ask("cat", private=True)])
    w.ann.claim(name="a", status="cancelled")
    w.ann.claim(**WORK)
    w.steward.revoke(fellow_id="ann")
    assert [row["text"] for row in w.bob.owed()["to_consume"]] == ["Use blue."]
    finish(w.bob)
    (row,) = w.bob.owed()["from_operator"]
    assert "from ann (its seat has gone)" in row["why"] and follow(w.bob, row)["thread_id"] == ref
    assert w.bob.owed()["to_consume"] == []


def test_unrelated_work_stops_the_clock_of_no_commission_or_track(w):
    w.cat.claim(name="errand", next_step="x", ttl_seconds=14_400, track="other")
    w.ann.say("On it.", w.boss.say("Write.")["thread_id"])
    w.ann.phase(track="story", current="v1")  # which a commission's holder may start
    w.cat.ask("boss")
    w.wait(1200)
    owed = w.bob.owed()
    assert "settle" in owed["from_operator"][0] and "settle" in owed["phases"][0]


# ==== Claims, the plan and phases =================================================================


def test_claim_rules(w):
    with refused("invalid", "next_step"):
        w.ann.claim(name="work")
    w.ann.claim(**WORK, paths=["./src/*"], ttl_seconds=100)
    for path in "src/a.py", "src/", "src", "src/x/**":
        with refused("claim_held", "overlap", "ann"):
            w.bob.claim(name="other", next_step="x", paths=[path])
    for path in "*.py", "src/*.py", "../x", "/etc/x", "a?":
        with refused("invalid", "src/**"):
            w.bob.claim(name="other", next_step="x", paths=[path])
    w.bob.claim(name="other", next_step="x", paths=["src2/a.py", "app/[slug]/page.tsx"])
    for renew in lambda: w.ann.claim(name="work"), lambda: w.ann.put("x", "src/a.py"):
        w.wait(99)
        renew()
    w.wait(99)
    w.steward.delegate(fellow_id="bob", powers=["ruling", "moderation"])
    for fields in {}, {"hand_to": "bob"}, {"status": "done"}:
        with refused("claim_held", "ann"):
            w.bob.claim(**WORK, **fields)
    for status in "cancelled", "released":
        with refused("not_permitted"):
            w.bob.claim(name="work", status=status)
    assert w.boss.claim(**WORK, hand_to="cat")["owner"] == "cat"
    assert w.ann.rung()[-1] == "claim_lost" and w.cat.rung() == ["task"]
    assert w.cat.claim(name="work", status="released")["status"] == "released"
    assert who_has(w, "work") == ["ann"]


@pytest.mark.parametrize("name", ["lab#1", "Lab#1.2", "phase:x"])
def test_a_name_that_could_be_read_as_an_id_is_refused(w, name):
    with refused("invalid", "another name"):
        w.ann.claim(name=name, next_step="x")
    with refused("invalid", "another name"):
        w.ann.plan(tasks=[task(name)])


def test_eight_racing_seats_have_one_winner_of_a_claim_and_take_different_tasks(make):
    w = make(CREW, served=True)

    def claim(seat):
        try:
            return seat.claim(**WORK)["owner"]
        except agora.Refusal as refusal:
            return refusal.details["owner"]

    w.ann.plan(tasks=[task(str(number)) for number in range(20)])
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, w.seats.values()))) == 1
        assert len(set(pool.map(lambda seat: seat.take()["name"], w.seats.values()))) == 8


def test_incident_waiting_looked_like_idleness(w):
    ask_id = w.ann.ask("boss")
    assert w.ann.claim(**WORK, after=ask_id)["status"] == "parked"
    w.wait(20_000, step=2000)
    owed = w.ann.owed()
    assert w.ann.rung() == [] and "settle" not in owed["claims"][0] and "advice" in owed
    w.boss.say("yes", answers=[ask_id])
    assert w.ann.rung() == ["answer", "task"] and w.steward.scorecard()["longest_stall"] is None


def test_parking_needs_something_real_to_wait_for(w):
    w.boss.phase(track="t", current="1", next="2")
    vote_id = w.boss.vote_open(**POLL, voters=["cat"])["vote_id"]
    for awaited in None, "lab#9.1", "claim:none", "soon", w.bob.ask("cat", private=True):
        with refused("invalid", "after"):
            w.ann.claim(**WORK, status="parked", after=awaited)
    with refused("invalid", "no track 'none' yet"):
        w.ann.claim(**WORK, after="phase:none=v1")
    w.bob.claim(name="b", next_step="x")
    w.ann.claim(**WORK, after="b")
    with refused("invalid", "circle"):
        w.bob.claim(name="b", after="work")
    for awaited, settle in {
        "claim:b": lambda: finish(w.bob, "b"),
        vote_id: lambda: w.cat.ballot(vote_id=vote_id, choice=1),
        "phase:t": lambda: w.boss.phase(track="t", status="complete"),
    }.items():
        assert w.ann.claim(name="work", after=awaited)["status"] == "parked"
        settle()
        assert w.ann.rung() == ["task"] and statuses(w.ann)["work"] == "active"
    assert advice(w.ann.claim(name="work", after=vote_id)) == ["wait_over"]


def test_a_private_ask_that_a_claim_waits_for_stays_private(w):
    secret = w.ann.ask("bob", private=True)
    w.ann.claim(**WORK, after=[secret])
    w.ann.plan(tasks=[task("later", secret)])
    assert "lab#1" not in str([w.cat.read(), w.cat.digest(), w.cat.rows(), w.cat.take()])
    w.bob.say("no", declines=[secret])
    assert statuses(w.ann)["work"] == "active" and "lab#1" not in str(w.cat.digest())


def test_a_parked_claim_holds_no_paths_and_goes_on_when_they_are_free(w):
    ask_id = w.ann.ask("boss")
    w.ann.claim(**WORK, paths=["src/"], after=ask_id)
    w.bob.claim(name="part", next_step="x", paths=["src/a.py"])
    w.boss.say("Yes.", answers=[ask_id])
    assert shown_task(w, "work")["waits_for"] == ["paths that bob holds"]
    finish(w.bob, "part")
    assert (statuses(w.cat)["work"], who_has(w, "work")) == ("active", "ann")


def test_two_lapsed_claims_on_one_path_never_have_two_holders(w):
    for deputy in "bob", "cat":
        w.ann.claim(name=deputy, next_step="x", paths=["doc.md"], deputy=deputy)
    w.wait(1200)
    assert w.bob.take()["name"] == "bob" and "name" not in w.cat.take()


def test_a_plan_is_taken_in_order_and_results_reach_those_after(w):
    tasks = [task("join", "left", "claim:right"), task("left"), task("right", priority=5)]
    assert w.boss.plan(tasks=tasks)["added"] == 3
    assert [[row["id"] for row in s.owed()["ready"]] for s in (w.ann, w.bob, w.cat)] == [
        ["right"],
        ["left"],
        [],
    ]
    assert [seat.take()["name"] for seat in (w.cat, w.ann)] == ["right", "left"]
    assert w.bob.take()["waiting"] == [{"name": "join", "waits_for": ["left", "right"]}]
    for status in "active", "done":
        with refused("invalid", "waits for left"):
            w.bob.claim(name="join", status=status)
    finish(w.ann, "left")
    w.cat.claim(name="right", status="released")  # which frees nothing
    assert statuses(w.cat) == {"join": "waiting", "left": "done", "right": "released"}
    finish(w.bob)
    assert [each["result"] for each in w.ann.take()["results"]] == ["did left", "did right"]


def test_take_skips_tasks_whose_paths_are_held_or_that_are_anothers(w):
    w.ann.claim(**WORK, paths=["src/"])
    w.boss.plan(
        tasks=[task("held", paths=["src/a"], priority=9), task("anns", owner="ann"), task("free")]
    )
    assert w.bob.take()["name"] == "free" and "name" not in w.cat.take()
    assert [w.ann.take()["name"] for _ in range(2)] == ["anns", "held"]


def test_every_read_puts_a_task_in_the_same_column(checked):
    w = checked
    w.ann.plan(tasks=[task("blocked", paths=["a.md"]), task("gone")])
    w.ann.claim(name="gone", status="cancelled")
    digest = w.steward.digest()
    board = {column: [row["name"] for row in rows] for column, rows in digest["board"].items()}
    assert board == {
        "waiting": ["b", "blocked"],
        "ready": ["other"],
        "under_way": ["a"],
        "done": [],
        "cancelled": ["gone"],
    }
    assert w.steward.overview()["commissions"][0]["tasks"] == digest["board_counts"]
    assert statuses(w.cat)["blocked"] == "waiting"


def test_cancelling_a_task_cancels_those_after_it_and_plan_brings_them_back(w):
    w.ann.plan(tasks=[task("a"), task("b", "a"), task("c", "b"), task("other")])
    w.cat.claim(**WORK, after=["b"])
    with refused("not_permitted", "planner"):
        w.bob.claim(name="a", status="cancelled")
    with refused("not_permitted", "'b'"):
        w.bob.plan(tasks=[task("b")])
    assert w.boss.claim(name="a", status="cancelled")["cancelled"] == ["b", "c"]
    assert w.cat.owed()["claims"][0]["results"] == [{"name": "b", "failed": True}]
    with refused("invalid", "cancelled by boss"):
        w.bob.claim(name="b", next_step="go on")
    with refused("invalid", "'b'", "cancelled"):
        w.ann.plan(tasks=[{"name": "b"}])
    w.ann.plan(tasks=[{"name": name} for name in "cba"])
    assert [statuses(w.cat)[name] for name in "abc"] == ["open", "waiting", "waiting"]


def test_a_long_chain_of_tasks_is_checked_and_cancelled_whole(w):
    for first in range(0, 1000, 200):
        w.ann.plan(tasks=[task(str(n), *[str(n - 1)][:n]) for n in range(first, first + 200)])
    with refused("invalid", "circle"):
        w.ann.plan(tasks=[task("0", "999")])
    with refused("full", "tasks_per_room"):
        w.ann.plan(tasks=[task("one more")])
    assert len(w.ann.claim(name="0", status="cancelled")["cancelled"]) == 999


def test_a_plan_sent_again_changes_nothing_and_a_revision_is_told(w):
    w.boss.phase(track="t", current="1", next="2")
    tasks = [task("a", owner="cat"), task("b", "a", "phase:t"), task("c", "b")]
    w.ann.plan(tasks=tasks)
    finish(w.cat)
    w.steward.revoke(fellow_id="cat")
    w.boss.phase(track="t", current="2")
    w.bob.take()
    events = len(w.ann.read())
    assert w.ann.plan(tasks=tasks)["unchanged"] == 3 and len(w.ann.read()) == events
    assert advice(w.ann.plan(tasks=[{"name": "b", "owner": "ann"}])) == ["owner_kept"]
    assert w.boss.plan(tasks=[{"name": "b", "next_step": "shorter"}])["revised"] == 1
    assert w.bob.rung()[-1] == "claim_revised" and w.bob.owed()["claims"][0]["text"] == "shorter"


@pytest.mark.parametrize(
    "tasks, words",
    [
        ([task("a", "b"), task("b", "c"), task("c", "a")], ["circle", "'b' after 'c'"]),
        ([task("a", "a")], ["circle"]),
        ([task("old", "new"), task("new", "old")], ["circle"]),
        ([task("draft"), task("b", "drafts")], ["'b'", "did you mean draft"]),
        ([task("a", "phase:none")], ["no track 'none'"]),
        ([task("a", "phase:t=v2", phase="v2")], ["name the phase before"]),
        ([task("a"), task("a")], ["'a'", "once"]),
        ([task("a"), {"name": "b"}], ["next_step", "'b'"]),
        ([task("a", owner="bobb")], ["did you mean bob"]),
        ([task("a", paths=["*.md"])], ["tasks[0].paths[0]"]),
    ],
)
def test_a_bad_plan_is_refused_by_name_and_changes_nothing(w, tasks, words):
    w.boss.phase(track="t", current="v1")
    w.ann.plan(tasks=[task("old")])
    before = w.dump()
    with refused("invalid", *words):
        w.ann.plan(tasks=tasks)
    assert w.dump() == before


def test_a_plan_cannot_move_a_started_claim_onto_another_seats_paths(w):
    w.ann.claim(**WORK, paths=["a.md"])
    w.bob.claim(name="other", next_step="go", paths=["b.md"])
    with refused("claim_held", "bob"):
        w.ann.plan(tasks=[task("work", paths=["b.md"])])


def test_a_task_whose_wait_fails_goes_back_to_its_planner(w):
    w.boss.phase(track="t", current="v1", status="complete", next="v2")
    ask_id = w.ann.ask("boss")
    w.ann.plan(tasks=[task("asked", ask_id), task("phased", "phase:t=v2")])
    w.boss.say("No.", declines=[ask_id])
    w.boss.phase(track="t", next="")
    assert "name" not in w.bob.take()
    failed = [w.ann.take()["results"] for _ in range(2)]
    assert failed == [[{"name": name, "failed": True}] for name in (ask_id, "phase:t=v2")]


def test_a_task_that_a_tie_frees_is_told_so(w):
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    w.ann.plan(tasks=[task("write", vote_id)])
    w.bob.ballot(vote_id=vote_id, choice=1)
    w.cat.ballot(vote_id=vote_id, choice=2)
    assert "no winner" in w.bob.take()["results"][0]["result"]


def test_finished_phases_and_tasks_count_against_no_cap(make):
    w = make("boss", live_rows_per_fellow=1, live_rows_per_room=1, tasks_per_room=1)
    for name in "abc":
        w.boss.phase(track=name, current="1", status="complete")
        w.boss.plan(tasks=[task(name)])
        finish(w.boss)
    assert w.boss.claim(**WORK)["status"] == "active"


def test_an_ended_commissions_names_are_free_and_its_tasks_stay_readable(w):
    first = commission(w, "ann", task("tests"))
    finish(w.bob)
    w.ann.say("Done.", answers=[first])
    second = commission(w, "ann", task("tests"), task("ship", "tests"))
    assert statuses(w.cat) == {"tests": "open", "ship": "waiting", f"tests ({first})": "done"}
    assert shown_task(w, f"tests ({first})")["result"] == "did tests"
    assert [job_shown(w, ref)["tasks"]["done"] for ref in (first, second)] == [1, 0]
    with refused("invalid", second, "another name"):
        commission(w, "bob", task("tests"))
    assert agora._verify(w.data / "agora.db")


def test_work_belongs_to_the_commission_named_held_served_or_alone(w):
    w.cat.claim(name="none", next_step="x")
    first = commission(w, "ann", task("a"))
    w.boss.claim(name="only", next_step="x")
    second = commission(w, "bob", task("b"), task("named", commission=first))
    w.cat.claim(name="b")
    w.cat.claim(name="served", next_step="x")
    names = "none only b named served".split()
    assert [shown_task(w, name).get("commission") for name in names] == [
        None,
        first,
        second,
        first,
        second,
    ]
    with refused("unknown_ref", "commission"):
        w.cat.claim(name="lost", next_step="x", commission="lab#99")


def test_incident_one_seat_on_v4_while_another_is_on_v3(w):
    w.boss.phase(track="story", current="v3", next="v4", steward="ann", paths=["doc.md"])
    assert w.ann.rung() == ["task"] and w.bob.owed()["phases"][0]["text"] == "v3 is open"
    for shown in w.bob.digest(), w.bob.rooms()["rooms"][0]:
        assert [(p["current"], p["declared_by"]) for p in shown["phases"]] == [("v3", "boss")]
    assert advice(w.bob.claim(**WORK, phase="v4")) == ["phase_mismatch"]
    assert advice(w.cat.claim(name="other", next_step="x", track="story", phase="v3")) == []
    assert [advice(seat.put("text")) for seat in (w.bob, w.cat)] == [["phase_open"], []]
    assert [(r["kind"], r.get("informs")) for r in w.ann.reasons()] == [
        ("phase_mismatch", None),
        ("phase_open", True),
    ]
    with refused("not_permitted"):
        w.bob.phase(track="story", current="v4")
    w.ann.phase(track="story", status="complete")
    w.wait(300)
    assert w.bob.row("phase:story")["current"] == "v3"  # the next never opens by itself
    assert advice(w.bob.put("a late v3 fix")) == []


def test_incident_a_completed_phase_leaves_threads_open(w):
    w.bob.ask("cat", "before the phase")
    tagged = w.bob.say("?", asks=[{"to": "cat"}], track="story")["thread_id"]
    w.boss.phase(track="story", current="v3", steward="ann", paths=["doc.md"])
    during = w.bob.say("?", asks=[{"to": "cat"}])["thread_id"]
    w.bob.ask("cat", track="art")
    w.bob.ask("ann", private=True)
    w.boss.ask("cat")
    w.bob.fix(name="typo", path="doc.md", what="x")
    w.bob.fix(name="elsewhere", path="art.md", what="x")
    w.ann.phase(track="story", status="complete")
    to_close = w.ann.owed()["to_close"]
    assert [row["id"] for row in to_close] == [tagged, during, "typo"]
    for row in to_close[:2]:
        follow(w.ann, row)
    assert len(w.ann.owed()["to_close"]) == 1


def test_a_task_waits_for_a_phase_and_then_it_is_its_tracks_turn(w):
    ref = w.boss.say("A job.", lead="ann")["thread_id"]
    w.ann.phase(track="t", current="v1", next="v2", steward="bob")
    w.ann.plan(tasks=[task("first", owner="cat"), task("a", "phase:t=v2"), task("b", "a")])
    assert "settle" not in w.bob.owed()["phases"][0]
    finish(w.cat)
    for _ in range(2):  # complete v1, and open v2
        follow(w.bob, w.bob.owed()["phases"][0])
    assert statuses(w.bob)["a"] == "waiting" and job_shown(w, ref)["status"] == "waiting"
    assert advice(w.ann.phase(track="t", current="v3")) == ["phase_not_complete"]
    assert statuses(w.bob)["a"] == "open"


def test_rows_are_versioned_and_listed_in_pages(make):
    w = make(list_rows=2)
    assert w.ann.store(**stored("decision:title", {"a": [1]}))["version"] == 1
    with refused("version_conflict") as caught:
        w.bob.store(**stored("decision:title", "mine"))
    assert caught.value.details["current"]["value"] == {"a": [1]}
    with refused("invalid", "`claim`"):
        w.bob.store(**stored("claim:x", 1))
    w.bob.store(**stored("a", False))
    w.bob.claim(**WORK)
    page = w.cat.rows()
    rest = w.cat.rows(after=page["more_after"])
    assert [row["key"] for row in page["rows"] + rest["rows"]] == [
        "a",
        "claim:work",
        "decision:title",
    ]


def test_a_task_that_makes_way_for_a_new_one_overwrites_no_other(w):
    w.ann.claim(name="x", next_step="go")
    w.ann.claim(name="x", status="done")
    commission(w, "ann")
    names = ["x (earlier)", "x (earlier) 1", "x"]
    for name in names:
        w.ann.claim(name=name, next_step="go")
    assert statuses(w.ann) == dict.fromkeys(names, "active") | {"x (earlier) 1 1": "done"}


def test_no_other_seat_undoes_a_planned_task_that_its_planner_finished(w):
    w.ann.plan(tasks=[task("a"), task("b", "a")])
    finish(w.ann)
    for status in None, "active":
        with pytest.raises(agora.Refusal):
            w.cat.claim(name="a", next_step="mine", status=status)
    assert statuses(w.ann) == {"a": "done", "b": "open"}


def test_handing_over_claims_uses_up_no_other_seats_share(make):
    w = make(live_rows_per_fellow=2)
    for name in "ab":
        w.cat.claim(name=name, next_step="go", hand_to="bob")
    with refused("full", "live_rows_per_fellow"):
        w.cat.claim(name="c", next_step="go", hand_to="bob")
    assert w.bob.claim(name="own", next_step="go")["status"] == "active"


# ==== Commissions and verdicts ====================================================================


def send_back(w, ref, reason="It fails.", **more):
    return w.boss.verdict(ref=ref, accept=False, reason=reason, **more)


def check_first(w, outcome, reason="Output."):
    first = w.steward.pulse()["checking"][0]
    which = {"task_id": first["task_id"], "version": first["version"]}
    return w.steward.check_result(**which, outcome=outcome, reason=reason)


@pytest.fixture
def checked(w):
    """Bob has finished `a`, on a.md, and `b` comes after it."""
    w.steward.room_check(tasks=True, deliveries=True)
    w.job = commission(
        w, "ann", task("a", paths=["a.md"], owner="bob"), task("b", "a"), task("other")
    )
    assert advice(finish(w.bob)) == ["checking"]
    return w


def turns_bought(w):
    seats = w.seats.items()
    return [name for name, seat in seats if any("informs" not in r for r in seat.reasons())]


def test_a_task_of_an_accepted_delivery_stays_as_it_was_judged(w):
    ref = commission(w, "ann", task("a", owner="bob"))
    finish(w.bob)
    w.ann.say("Made.", answers=[ref])
    with refused("invalid", f"send {ref} back first"):
        send_back(w, "a")
    with refused("invalid", f"send {ref} back first"):
        w.bob.claim(name="a", status="done", result="Otherwise.")
    send_back(w, ref)
    assert send_back(w, "a")["status"] == "active"


def test_a_verdict_is_void_if_a_task_of_the_delivery_was_undone_meanwhile(checked):
    w = checked
    check_first(w, "accepted")
    w.ann.say("Made.", answers=[w.job])
    which = {key: w.steward.pulse()["checking"][0][key] for key in ("task_id", "version")}
    w.ann.verdict(ref="a", accept=False, reason="Not wanted.")
    w.ann.claim(name="a", status="cancelled")
    with refused("version_conflict"):
        w.steward.check_result(**which, outcome="accepted")


def test_only_the_owner_is_shown_the_output_of_a_check_that_passed(checked):
    check_first(checked, "accepted", "It passed.\nok 1\nok 2")
    assert checked.ann.row("claim:a")["verdicts"][0]["reason"] == "It passed."
    assert checked.steward.row("claim:a")["verdicts"][0]["reason"].endswith("ok 2")


def test_merging_a_fix_does_not_put_off_a_verdict(w):
    w.steward.room_check(deliveries=True)
    ref = commission(w, "ann")
    w.ann.put("one")
    w.ann.say("Made.", answers=[ref])
    (before,) = w.steward.pulse()["checking"]
    w.cat.fix(name="idle", path="doc.md", present="one")
    w.cat.fix(name="idle", status="merged")
    assert w.steward.pulse()["checking"] == [before]


def test_a_seat_that_has_had_its_tries_does_not_take_the_task_back(w):
    commission(w, "ann", task("a", owner="bob"))
    for _ in range(3):
        finish(w.bob)
        send_back(w, "a")
    assert "name" not in w.bob.take() and w.cat.take()["name"] == "a"


def test_the_holder_is_told_which_tasks_were_cancelled_before_it_delivers(w):
    commission(w, "ann", task("a", owner="bob"), task("b", "a"))
    w.bob.take()
    w.bob.claim(name="a", status="cancelled")
    assert w.ann.owed()["commissions"][0]["tasks"] == {"cancelled": ["a", "b"]}


def test_an_operators_reply_that_asks_is_a_correction_too(w):
    ref = commission(w, "ann")
    w.ann.say("Made.", answers=[ref])
    w.boss.say("Is it blue?", ref, asks=[{"to": "ann"}], fyi=True)
    assert job_shown(w, ref)["status"] == "delivered"
    w.boss.say("Make it blue.", ref, asks=[{"to": "ann"}])
    assert job_shown(w, ref)["status"] == "held"


def test_incident_dead_air_after_an_operators_message(w):
    w.bob.mute(muted=True)
    w.boss.say("The office is shut today.", fyi=True)
    assert turns_bought(w) == ["ann", "cat"]
    w.boss.say("Write me a story.")
    assert turns_bought(w) == ["ann", "bob", "cat"]
    assert [len(seat.owed()["from_operator"]) for seat in (w.ann, w.bob)] == [1, 0]
    assert advice(w.cat.say("On it.", "lab#2")) == ["commission_held"]
    assert w.ann.owed()["from_operator"] == []


def test_a_commission_wakes_its_lead_alone_unless_that_seat_cannot_work(w):
    ref = w.boss.say("Write.", lead="bob")["thread_id"]
    assert turns_bought(w) == ["bob"] and advice(w.ann.say("Mine!", ref)) == []
    assert w.cat.inbox()["for_you"][0]["text"] == "Write."
    w.wait(300)
    assert turns_bought(w) == ["ann"]
    with refused("invalid", "data.lead"):
        w.boss.say("Write.", lead="boss")
    w.bob.seat_status(activity="stopped")
    assert "--reply-to lab#1" in w.boss.say("More.", lead="bob")["advisories"][0]["message"]
    assert {"ann", "cat"} <= set(turns_bought(w))


def test_a_commission_waits_for_its_tasks_and_its_holders_asks_and_then_is_delivered(w):
    ref = commission(w, "ann", task("draft", ttl_seconds=9000, owner="bob"))
    w.bob.take()
    ask_id = w.ann.ask("boss")
    w.wait(4000, step=500)
    for step in lambda: finish(w.bob, "draft"), lambda: w.boss.say("Yes.", answers=[ask_id]):
        (row,) = w.ann.owed()["commissions"]
        assert row["state"] == "waiting" and "settle" not in row
        step()
    w.boss.rung()
    delivery = follow(w.ann, w.ann.owed()["commissions"][0], text="The story.")
    assert w.boss.rung() == ["delivered"] and w.boss.owed()["to_consume"][0]["text"] == "The story."
    assert job_shown(w, ref)["delivery"]["message_id"] == delivery["message_id"]
    with refused("unknown_ref"):
        w.ann.say("Again.", answers=[ref])


def test_the_owner_is_shown_a_delivery_that_another_seat_made_of_two_commissions(w):
    refs = [w.boss.say("Write.")["thread_id"] for _ in range(2)]
    w.ann.say("Mine.", refs[0])
    w.bob.say("Both.", answers=refs)
    assert w.ann.rung()[-1] == "claim_lost"
    assert [row["text"] for row in w.boss.inbox()["owed"]["to_consume"]] == ["Both."] * 2


@pytest.mark.parametrize(
    "text", ["Answer to {}: not started yet", "> answer {}: x", "```\nanswer {}: x\n```"]
)
def test_only_the_exact_line_delivers(w, text):
    ref = w.boss.say("Write.")["thread_id"]
    w.ann.say(text.format(ref))
    assert job_shown(w, ref)["status"] == "open"
    w.ann.say(f"Look:\nanswer {ref}: here")
    assert job_shown(w, ref)["status"] == "delivered"


def test_a_correction_is_for_the_holder_and_a_delivery_that_ignores_it_comes_back_once(w):
    ref = commission(w, "bob", task("a", owner="ann"))
    w.ann.take()
    turns_bought(w)
    correction = w.boss.say("Make it blue.", ref, ["cat"])["message_id"]
    assert (
        turns_bought(w) == ["bob", "cat"]
        and w.ann.inbox()["for_you"][-1]["text"] == "Make it blue."
    )
    (row,) = w.bob.owed()["commissions"]
    assert row["corrections"] == [{"id": correction, "text": "Make it blue."}]
    assert row["settle"]["fields"]["data"] == {"answers": [ref, correction]}
    finish(w.ann, "a")
    assert advice(w.bob.say("Red.", answers=[ref])) == ["sent_back"]
    (row,) = w.bob.owed()["commissions"]
    assert (row["sent_back"], row["verdicts"][0]["reason"]) == (0, "Make it blue.")
    w.bob.say("Blue.", answers=[ref])
    assert job_shown(w, ref)["status"] == "delivered"


@pytest.mark.parametrize("outcome", ["not_judged", "halted", "accepted"])
def test_a_correction_sends_back_a_delivery_however_it_stands_unless_it_is_fyi(w, outcome):
    w.steward.room_check(deliveries=True)
    ref = w.boss.say("Write.")["thread_id"]
    w.bob.say("Red.", answers=[ref])
    check_first(w, outcome)
    w.boss.say("Thank you.", ref, fyi=True)
    assert job_shown(w, ref)["status"] != "held"
    assert advice(w.boss.say("Make it blue.", ref)) == ["sent_back"]
    assert advice(follow(w.bob, w.bob.owed()["commissions"][0])) == ["checking"]


def test_resolving_a_commission_cancels_its_tasks_and_tells_only_those_at_work(checked):
    w = checked
    w.cat.take()
    with refused("not_permitted", "only an operator"):
        w.steward.delegate(fellow_id="ann", powers=["ruling"]) and w.ann.say(resolves=[w.job])
    turns_bought(w)
    follow(w.boss, {"settle": w.steward.overview()["commissions"][0]["cancel"]})
    assert (
        set(statuses(w.ann).values()) == {"cancelled"} and job_shown(w, w.job)["status"] == "closed"
    )
    assert [seat.rung() for seat in (w.ann, w.bob, w.cat)] == [[], [], ["claim_lost"]]


def test_a_checked_task_keeps_its_paths_frees_nothing_and_its_seat_starts_no_other(checked):
    w = checked
    with refused("claim_held"):
        w.cat.claim(**WORK, paths=["a.md"])
    assert "end your turn" in w.bob.take()["advice"]
    for name in "other", "new":
        with refused("claim_held", "end your turn"):
            w.bob.claim(name=name, next_step="x")
    w.wait(5000, step=500)
    assert [statuses(w.cat)[name] for name in "ab"] == ["checking", "waiting"]
    check_first(w, "accepted")
    assert (statuses(w.cat)["b"], who_has(w, "a")) == ("open", "bob")
    assert [(each["by"], each["accept"]) for each in w.cat.read("verdict")] == [("(check)", True)]


def test_work_passes_on_the_third_time_and_only_an_operator_moves_it_after_the_sixth(checked):
    w, owners = checked, []
    w.ann.claim(name="other", status="cancelled")
    for _ in range(5):
        owners.append(send_back(w, "a")["owner"])
        seat = w.seats[owners[-1] or "cat"]
        assert seat.take()["verdicts"][-1]["reason"] == "It fails."
        finish(seat, "a")
    assert owners == ["bob", "bob", None, "cat", "cat"]
    assert send_back(w, "a", "Still.")["status"] == "halted"
    for seat in w.cat, w.ann:
        for status in "active", "done", "released", "cancelled":
            with pytest.raises(agora.Refusal):
                seat.claim(name="a", status=status, next_step="x")
    with refused("not_permitted", "halted"):
        w.ann.verdict(ref="a", accept=False, reason="Again.")
    w.wait(600)
    assert (needs(w)["halted"]["detail"], needs(w)["halted"]["seconds"]) == ("Still.", 600)
    assert w.steward.scorecard()["longest_stall"]["name"] == "a"
    assert follow(w.boss, needs(w)["halted"])["status"] == "active"


def test_to_change_an_accepted_tasks_result_is_to_finish_it_anew(checked):
    w = checked
    check_first(w, "accepted")
    with refused("invalid", "it is done"):
        w.cat.claim(name="a", status="done", result="forged")
    assert w.bob.claim(name="a", status="done", result="other")["status"] == "checking"
    assert statuses(w.cat)["b"] == "waiting"


def test_a_bystander_cannot_unblock_rewrite_or_reopen_anothers_task(checked):
    w = checked
    for fields in {"after": []}, {"status": "released", "next_step": "Mine."}:
        with refused("not_permitted"):
            w.cat.claim(name="b", **fields)
    with refused("claim_held", "end your turn"):
        w.bob.claim(name="new", next_step="x", hand_to="bob")
    check_first(w, "accepted")
    with refused("not_permitted"):
        w.cat.claim(name="a", status="active", next_step="x")


def test_the_name_of_a_claim_that_a_seat_made_for_itself_is_free_once_it_is_done(w):
    for seat in w.ann, w.bob, w.cat:
        assert seat.claim(**WORK)["owner"] == seat.name
        finish(seat, "work")


def test_only_its_holder_heeds_a_correction_and_a_delivery_that_comes_back_shows_them_all(w):
    ref = w.boss.say("Write.")["thread_id"]
    w.ann.say("Mine.", ref)
    corrections = [w.boss.say(text, ref)["message_id"] for text in ("Blue.", "Short.")]
    with refused("unknown_ref"):
        w.bob.say(consumes=corrections)
    with refused("invalid", "what is delivered"):
        w.ann.say(answers=[ref])
    w.ann.say("Red.", answers=[ref])
    assert [each["reason"] for each in w.ann.owed()["commissions"][0]["verdicts"]] == [
        "Blue.",
        "Short.",
    ]


@pytest.mark.parametrize("is_paused, seconds", [(True, 1200), (False, 1200 + 14_400)])
def test_no_word_of_a_seat_keeps_its_task_for_ever(w, is_paused, seconds):
    w.bob.claim(**WORK)
    w.bob.seat_status(activity="working", begins={})
    if is_paused:
        w.steward.pause(**BOB)
    for _ in range(seconds // 200):
        assert who_has(w, "work") == "bob"
        w.bob.seat_status(quiet_seconds=0)
        w.wait(200, step=200)
    assert who_has(w, "work") == ["ann"]


def test_a_rooms_owner_does_not_undo_a_removal(w):
    w.steward.delegate(fellow_id="ann", powers=["operational"])
    w.ann.room_open(room_id="side", invite=["bob", "boss"])
    w.boss.join(room_id="side")
    w.boss.remove(room_id="side", **BOB)
    with refused("not_permitted", "removed"):
        w.ann.invite(room_id="side", **BOB)


def test_a_verdict_is_on_one_finishing_and_the_files_as_they_were(checked):
    w = checked
    w.cat.take()
    w.ann.put("first")
    w.ann.say("Here.", answers=[w.job])
    check_first(w, "accepted")
    assert w.steward.pulse()["checking"] == []  # `other` is under way
    with refused("invalid", "under way"):
        w.boss.verdict(ref=w.job, accept=True)
    w.cat.put("second")
    finish(w.cat, "other")
    w.cat.put("too late")
    w.cat.put("too late", "new.md")
    check_first(w, "accepted")
    (delivery,) = w.steward.pulse()["checking"]
    assert w.steward.file(path="doc.md", place=delivery["place"])["text"] == "second"
    assert [file["version"] for file in w.steward.files(place=delivery["place"])["files"]] == [2]
    w.ann.say("And again.", answers=[w.job])
    with refused("version_conflict"):
        w.steward.check_result(
            task_id=delivery["task_id"], version=delivery["version"], outcome="accepted"
        )
    check_first(w, "accepted")
    assert job_shown(w, w.job)["left_out"] == ["b"] and statuses(w.cat)["b"] == "cancelled"


def test_what_waits_for_a_check_that_its_room_lacks_counts_at_once(checked):
    w = checked
    w.steward.room_check(tasks=True)
    w.ann.say("Here.", answers=[w.job])
    assert job_shown(w, w.job)["status"] == "checking"
    w.steward.room_check()
    assert (statuses(w.cat)["a"], job_shown(w, w.job)["status"]) == ("done", "delivered")


def test_a_check_that_cannot_run_blames_nobody_and_offers_no_way_round_it(checked):
    w = checked
    assert needs(w)["to_check"]["settle"]["seat"] == "boss"
    w.boss.seat_status(fleet={"state": "running", "checks": True})
    w.boss.wake()
    assert needs(w) == {}
    turns_bought(w)
    check_first(w, "not_judged", "exit 127")
    w.wait(100)  # the fleet no longer polls
    assert needs(w)["not_judged"]["detail"] == "exit 127" and "settle" not in needs(w)["not_judged"]
    assert set(needs(w)) == {"not_judged", "fleet_ended"} and "bob" not in turns_bought(w)


@pytest.mark.parametrize("way", ["verdict", "claim"])
def test_every_way_of_reopening_a_task_has_the_same_effect(w, way):
    w.ann.plan(tasks=[task("a"), task("started", "a", owner="cat"), task("unstarted", "a")])
    finish(w.bob)
    w.cat.take()
    if way == "verdict":
        w.ann.verdict(ref="a", accept=False, reason="No.")
    else:
        w.bob.claim(name="a", status="active", next_step="again")
    assert statuses(w.cat) == {"a": "active", "started": "active", "unstarted": "waiting"}
    assert "prerequisite_reopened" in w.cat.rung()


def test_a_task_whose_paths_were_taken_since_it_was_done_waits_for_them_when_sent_back(w):
    w.bob.claim(**WORK, paths=["a.md"])
    finish(w.bob, "work")
    w.cat.claim(name="later", next_step="x", paths=["a.md"])
    assert send_back(w, "work")["status"] == "parked"
    finish(w.cat, "later")
    assert (statuses(w.cat)["work"], who_has(w, "work")) == ("active", "bob")


@pytest.mark.parametrize(
    ("seat", "fields", "code", "remedy"),
    [
        ("boss", {"ref": "none"}, "unknown_ref", "digest"),
        ("boss", {"ref": "b"}, "invalid", "it is waiting"),
        ("boss", {"ref": "lab#1"}, "invalid", "it is waiting"),
        ("boss", {"reason": " "}, "invalid", "say what is wrong"),
        ("boss", {"expect_version": 1}, "version_conflict", "read it again"),
        ("ann", {"accept": True}, "not_permitted", "operator"),
        ("bob", {"accept": True}, "not_permitted", "operator"),
        ("cat", {}, "not_permitted", "planner"),
    ],
)
def test_a_bad_verdict_is_refused_and_changes_nothing(checked, seat, fields, code, remedy):
    before = checked.dump()
    with refused(code, remedy):
        checked.seats[seat].verdict(**{"ref": "a", "accept": False, "reason": "No."} | fields)
    assert checked.dump() == before


def test_a_write_and_all_that_follows_from_it_are_one_transaction_or_refused_whole(w):
    w.boss.phase(track="t", current="v1")
    w.ann.plan(tasks=[task(str(number), "phase:t=v1") for number in range(200)])
    w.restart(events=w.hub.usage["events"] + 100)
    before = w.dump()
    with refused("full", "events"):
        w.boss.phase(track="t", status="complete")
    assert w.dump() == before
    w.restart(events=10_000)
    w.boss.phase(track="t", status="complete")
    assert w.hub.scratch.commits == 1 and w.bob.digest()["board_counts"]["ready"] == 200


# ==== Files and fixes =============================================================================


def test_incident_39_empty_file_notices(w):
    w.bob.watch(path="./doc.md")
    for number in range(39):
        w.ann.put(f"line\n{number}\n", "notes.md")
    assert w.cat.read("message") == [] and len(w.cat.read("file")) == 39
    w.ann.put("one\ntwo\n")
    w.ann.put("one\n2\n3\n", summary="numbers")
    change = w.bob.reasons()[-1]
    assert [change[k] for k in ("summary", "lines_added", "lines_removed")] == ["numbers", 2, 1]
    assert w.bob.file(path="doc.md", since_version=1)["diff"].endswith(" one\n-two\n+2\n+3\n")
    assert w.cat.rung() == [] and w.ann.rung() == []


def test_incident_a_silent_write_to_a_claimed_manuscript(w):
    w.ann.claim(**WORK, paths=["book/**"])
    assert advice(w.bob.put("new\n", "book/1.md", summary="my scene")) == ["claimed_by_other"]
    (reason,) = w.ann.reasons()
    assert [reason[k] for k in ("path", "summary", "lines_added")] == ["book/1.md", "my scene", 1]
    assert w.ann.inbox()["for_you"][0]["sender"] == "bob"


def test_incident_three_fixes_called_merged_that_were_not_in_the_file(w):
    w.ann.claim(**WORK, paths=["doc.md"])
    w.ann.put("It was 1920. teh end")
    tests = {"a": {"present": "1921"}, "b": {"absent": "teh"}, "c": {}}
    for name, test in tests.items():
        w.bob.fix(name=name, path="doc.md", what="mend it", **test)
        with refused("fix_not_in_file"):
            w.ann.fix(name=name, status="merged")
    with refused("not_permitted"):
        w.ann.fix(name="a", status="merged", present="1920")
    assert w.ann.rung() == ["task"] * 3 and w.bob.owed()["to_merge"] == []
    w.ann.put("It was 1921. The end")
    with refused("fix_not_in_file"):
        w.ann.fix(name="c", status="merged", checked_version=1)
    for row in w.ann.owed()["to_merge"]:
        follow(w.ann, row, checked_version=2)
    assert "fix_reopened" in advice(w.cat.put("It was 1920. The end"))
    assert w.bob.rung() == ["fix_reopened"]
    assert [row["id"] for row in w.ann.owed()["to_merge"]] == ["a"]


def test_a_dropped_fix_counts_again_when_it_comes_back(make):
    ann = make(fixes_per_file=1).ann
    ann.fix(name="a", path="doc.md", status="dropped", reason="x")
    ann.fix(name="b", path="doc.md")
    with refused("full", "fixes_per_file"):
        ann.fix(name="a", status="queued")


def test_file_edits_are_atomic_and_do_not_collide(w):
    w.ann.put("one\ntwo\naaa\n")
    with refused("version_conflict", "version 1"):
        w.bob.file_put(path="doc.md", text="x", expect_version=0)
    for old in "absent", "aa":  # the second stands twice, overlapping itself
        with refused("edit_conflict", "edits[1]"):
            w.bob.file_edit(path="doc.md", edits=[*EDIT["edits"], {"old": old, "new": ""}])
    w.bob.file_edit(path="doc.md", edits=[{"old": "one\n", "new": ""}])
    w.cat.file_edit(path="doc.md", edits=[{"old": "two", "new": "2"}])
    assert w.ann.file(path="doc.md")["text"] == "2\naaa\n"
    assert w.ann.file(path="doc.md", version=1, from_line=2, to_line=2)["text"] == "two\n"
    assert [v["updated_by"] for v in w.ann.files(path="doc.md")["versions"]] == CREW.split()[:3]


def apply_diff(old, diff):
    lines, new, at = agora._lines(old), [], 0
    for line in agora._lines(diff.replace("\n\\ No newline at end of file\n", "\0\n"))[2:]:
        line = line.replace("\0\n", "")
        if hunk := re.match(r"@@ -(\d+),(\d+) \+(\d+),(\d+)", line):
            start = int(hunk[1]) - (hunk[2] != "0")
            new, at = new + lines[at:start], start
            assert len(new) == int(hunk[3]) - (hunk[4] != "0")
            continue
        if line[0] in " -":
            assert lines[at] == line[1:]
            at += 1
        new += [line[1:]] * (line[0] in " +")
    return "".join(new + lines[at:])


def test_a_diff_turns_the_old_text_into_the_new(w):
    rng, old, lines = random.Random(7), "", []
    for version in range(150):
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(lines) + 1)
            fresh = [rng.choice(["", "}", "\f\r", f"line {rng.random()}"]) for _ in range(4)]
            lines[at : at + rng.randrange(4)] = fresh[: rng.randrange(5)]
        new = "\n".join(lines) + rng.choice(["", "\n"])
        written = w.ann.put(new)
        diff = w.bob.file(path="doc.md", since_version=version)["diff"]
        assert apply_diff(old, diff) == new
        assert written["lines_added"] - written["lines_removed"] == len(agora._lines(new)) - len(
            agora._lines(old)
        )
        old = new


def test_merged_fixes_never_block_a_file_and_a_rewrite_that_reopens_many_is_quiet(w):
    w.ann.put(" ".join(f"<{number}>" for number in range(130)))
    for number in range(130):
        w.bob.fix(name=str(number), path="doc.md", present=f"<{number}>")
        w.bob.fix(name=str(number), status="merged")
    assert (
        advice(w.ann.put(" ".join(f"<{number}>" for number in range(60)))) == ["fix_reopened"] * 70
    )
    assert len(w.bob.owed()["to_merge"]) == 70


def test_a_fix_stays_with_the_seat_that_it_went_to_and_passes_on_like_any_task(w):
    w.cat.fix(name="typo", path="src/a.py", absent="teh")
    w.ann.claim(**WORK, paths=["src/"], ttl_seconds=9000)
    w.wait(1000)
    w.cat.put("teh", "src/a.py")  # which is a write on it
    w.wait(1199)
    assert who_has(w, "typo", "fix") == "cat"
    w.wait(1)
    assert w.bob.owed()["to_merge"][0]["absent"] == "teh"
    with refused("invalid", "reason"):
        w.bob.fix(name="typo", status="dropped")
    w.bob.fix(name="typo", status="dropped", reason="a quotation")
    assert w.cat.rung()[-1] == "fix_dropped"


@pytest.mark.parametrize("path", ["a/b.md/c", "a", "x/.GIT/config", "x" * 256])
def test_a_path_that_no_disk_could_hold_is_refused(w, path):
    w.ann.put("x", "a/b.md")
    w.ann.put("x", "a.md")
    with refused("invalid", "path"):
        w.ann.put("x", path)


def test_a_diff_that_would_take_long_is_coarse_and_still_right(w):
    rng = random.Random(1)
    old, new = ("".join(f"{rng.randrange(200)}\n" for _ in range(30_000)) for _ in range(2))
    w.ann.put(old)
    w.ann.put(new)
    diff = w.bob.file(path="doc.md", since_version=1)["diff"]
    assert diff.count("@@ -") == 1 and apply_diff(old, diff) == new


def test_text_is_kept_byte_for_byte_and_an_edit_may_be_large(w):
    w.ann.put("\ufeffone\r\ntwo words\r\n")
    with refused("edit_conflict", "CRLF"):
        w.bob.file_edit(path="doc.md", edits=[{"old": "one\ntwo", "new": "x"}])
    w.bob.file_edit(path="doc.md", edits=[{"old": "one", "new": "x" * 200_000}])
    assert w.cat.file(path="doc.md")["text"] == f"\ufeff{'x' * 200_000}\r\ntwo words\r\n"
    assert [w.cat.files()["files"][0][name] for name in ("words", "lines")] == [3, 2]


def test_a_merged_fix_whose_test_grows_is_queued_again(w):
    w.ann.put("one two")
    w.ann.fix(name="it", path="doc.md", present="one")
    w.ann.fix(name="it", status="merged")
    assert w.bob.fix(name="it", absent="two")["status"] == "queued"


# ==== Votes =======================================================================================


def test_incident_nine_of_twelve_ballots_voided_by_their_spelling(make):
    spellings = ["2", "2.", "2. Cut the frame story", "2) cut the frame story", "#2", "Option 2"]
    spellings += ['"Cut the frame story"', "**Cut the frame story**", "CUT", "cut - it drags"]
    spellings += ["Cut the frame story, because the letters fail", "`2` (tighter)"]
    world = make(" ".join(f"s{n}" for n in range(13)))
    vote_id = world.s12.vote_open(topic="Frame?", options=OPTIONS)["vote_id"]
    for number, choice in enumerate(spellings):
        assert world.seats[f"s{number}"].ballot(vote_id=vote_id, choice=choice)["counted"], choice
    assert world.s12.tally(vote_id=vote_id)["counts"][OPTIONS[1]] == 12


def test_incident_a_chair_numbers_its_own_options_twice(w):
    w.ann.vote_open(topic="?", options=["1. Tea", "2) Coffee", "3.5 litres"])
    assert "1. Tea\n2. Coffee\n3. 3.5 litres\n" in w.bob.owed()["to_vote"][0]["text"]


def test_incident_an_unreadable_ballot_looked_like_an_empty_room(w):
    vote_id = w.ann.vote_open(topic="Frame?", options=OPTIONS)["vote_id"]
    for _ in range(2):
        outcome = w.bob.ballot(vote_id=vote_id, choice="the good one")
    assert (outcome["counted"], outcome["unmatched"]) == (False, "the good one")
    assert w.bob.rung() == ["vote", "ballot_rejected"]
    (receipt,) = w.bob.read("notice")
    assert receipt["accepted"] == outcome["accepted"] and w.ann.read("notice") == []
    tally = w.ann.tally(vote_id=vote_id)
    assert [tally[f"ballots_{k}"] for k in ("seen", "counted", "rejected")] == [1, 0, 1]
    assert tally["rejected_ballots"] == ["bob"] and "the good one" not in str(tally)


def test_incident_a_chair_closes_its_vote_42_seconds_in(w):
    vote_id = w.ann.vote_open(topic="Frame?", options=OPTIONS, seconds=300)["vote_id"]
    w.wait(42)
    with refused("vote_open", "258 s left", "2 outstanding"):
        w.ann.vote_close(vote_id=vote_id)
    with refused("vote_open"):
        w.ann.say(resolves=[vote_id])
    with refused("not_permitted"):
        w.bob.vote_close(vote_id=vote_id, force=True)
    assert w.ann.vote_close(vote_id=vote_id, force=True)["closed"]
    w.ann.vote_close(vote_id=vote_id, force=True)
    w.wait(600)
    (result,) = results(w.bob)
    assert "CLOSED EARLY BY THE CHAIR" in result["text"] and w.bob.wake()["owed"] == 0


def test_incident_a_vote_could_not_close_itself(w):
    vote_id = w.ann.vote_open(topic="Frame?", options=OPTIONS, seconds=300)["vote_id"]
    w.bob.ballot(vote_id=vote_id, choice=3)
    w.wait(299)
    assert w.hub.tend() == 1
    w.wait(1)
    assert w.hub.db.execute("SELECT closed FROM votes").fetchone()[0]  # with no seat calling
    (message,) = results(w.cat)
    result = message["data"]["result"]
    assert (message["sender"], message["reply_to"]) == ("hub", vote_id)
    assert (result["winner"], result["roll_call"]) == (OPTIONS[2], {"bob": OPTIONS[2]})
    assert result["outstanding"] == ["cat"] and w.ann.rung() == ["vote_result"]
    assert "late" in w.cat.ballot(vote_id=vote_id, choice=1)["reason"]
    follow(w.ann, w.ann.owed()["to_consume"][0])
    assert w.ann.wake()["owed"] == 0


def test_incident_a_readable_ballot_dropped_from_the_tally(make):
    w = make(CREW)
    vote_id = w.ann.vote_open(topic="Frame?", options=OPTIONS)["vote_id"]
    ballot = {"vote_id": vote_id, "choice": "keep"}
    w.bob.ballot(**ballot)
    w.cat.say(vote=ballot, private=True, mentions=["ann"])
    w.dan.say(f"vote {vote_id}: 1", private=True, mentions=["ann"])
    w.eve.say(f"Not a reply.\nVote {vote_id}: Keep the frame story")
    w.fay.say(f"vote {vote_id}: 1", vote_id)
    w.gus.say("mine", vote_id, vote=ballot, private=True)
    w.hal.say(f"> vote {vote_id}: 2\n```\nvote {vote_id}: 2\n```\n    vote {vote_id}: 2")
    assert w.ann.tally(vote_id=vote_id)["outstanding"] == ["hal"]
    w.hal.say(vote=ballot)
    (result,) = results(w.ann)
    assert result["data"]["result"]["counts"][OPTIONS[0]] == 7 and "MISMATCH" not in result["text"]


def test_a_lost_ballot_would_say_mismatch(w):
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    w.bob.ballot(vote_id=vote_id, choice="a")
    w.hub.db.execute("UPDATE ballots SET choice = NULL")
    w.wait(900)
    assert "MISMATCH" in results(w.ann)[0]["text"]


def test_a_name_within_another_is_not_in_its_audience(make):
    w = make("ann anna bob")
    w.bob.ask("anna", private=True)
    assert [len(seat.read()) + len(seat.history()["events"]) for seat in (w.ann, w.anna)] == [0, 2]


def test_a_late_answer_or_a_bad_ballot_gives_no_direct_message_away(w):
    ask_id = w.ann.ask("bob", private=True)
    w.ann.say(withdraws=[ask_id], reply_to="lab#1")
    with refused("unknown_ref"):
        w.bob.say(f"answer {ask_id}: secret")
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    w.bob.say(f"vote {vote_id}: secret", private=True, mentions=["ann"])
    w.wait(900)
    assert len(results(w.cat)) == 1 and "secret" not in str(w.cat.read())


@pytest.mark.parametrize(
    "options, choice, number",
    [
        (["Ship", "Ship later"], "ship", 0),
        (["Ship", "Ship later"], "ship l", None),
        (["Ship", "Ship later"], "shi", None),
        (["C++", "C#", "C"], "c#", 1),
        (["C++", "C#", "C"], "“C”.", 2),
        (["Alpha", "Beta"], "1 or 2", None),
        (["Alpha", "Beta"], "1, 2", None),
        (["Yes", "No"], "yes, or no?", None),
        (["Alpha", "Beta", "Gamma"], "1 (or maybe option 2?)", None),
        (["Alpha", "Beta", "Gamma"], "1, 3 or 2", None),
        (["Alpha", "Beta"], "alpha, or maybe beta", None),
        (["Alpha", "Beta"], "2. Alpha", None),
        (["Alpha", "Beta"], "2 - alpha is too slow", 1),
        (["Alpha", "Beta"], "2. Beta: it is faster", 1),
        (["Alpha", "Beta"], "Beta\nIt is faster.", 1),
        (["Alpha", "Beta"], "Beta because 1 is slow", 1),
        (["Alpha", "Beta"], "not alpha", None),
        (["Alpha", "Beta"], "3", None),
        (["Alpha", "Beta"], "0", None),
        (["Alpha", "Beta"], "", None),
        (["2 days", "1 day"], "2", None),
        (["2 days", "1 day"], "2 days", 0),
        (["2 days", "1 day"], "2. 1 day", 1),
        (["20", "10"], "10", 1),
        (["Yes, now", "Yes, later"], "yes, later, I think", 1),
        (["Yes, now", "Yes, later"], "yes, whenever", None),
    ],
)
def test_ballot_matching_is_forgiving_and_never_guesses(w, options, choice, number):
    vote_id = w.ann.vote_open(topic="?", options=options)["vote_id"]
    outcome = w.bob.ballot(vote_id=vote_id, choice=choice)
    assert outcome.get("choice") == (None if number is None else options[number])


def test_the_last_readable_ballot_stands_and_a_tie_has_no_winner(w):
    with refused("invalid", "options"):
        w.ann.vote_open(topic="?", options=["Tea", "*tea*"])
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    for choice in "a", "b", "neither":
        w.bob.ballot(vote_id=vote_id, choice=choice)
    assert "ineligible" in w.boss.ballot(vote_id=vote_id, choice="a")["reason"]
    assert not {"counts", "roll_call", "winner"} & set(w.ann.tally(vote_id=vote_id))
    w.cat.ballot(vote_id=vote_id, choice="a")
    tally = w.ann.tally(vote_id=vote_id)
    assert (tally["roll_call"], tally["winner"]) == ({"bob": "b", "cat": "a"}, None)


@pytest.mark.parametrize(
    "text, is_reply, counted",
    [
        *(
            (text, True, True)
            for text in ["2", "2. Blue", "**Blue**", "`2`", "Option 2", "I vote 2"]
        ),
        ("2, because it is calm", True, True),
        ("Blue - it is calm.\nRed is loud.", True, True),
        ("Calm wins.\nVote lab#1: Blue", False, True),
        ("My ballot for lab#1: 2", False, False),
        ("Red, I have a question about that", True, False),
        ("1. What is it for?\n2. Who pays?", True, False),
        ("I like the second", True, False),
        ("I vote for blue", False, False),
        ("lab#1: 2", False, False),
        ("```\nvote lab#1: 2\n```", False, False),
        ("> vote lab#1: 2", False, False),
        ("vote lab#1 2", False, False),
    ],
)
def test_a_ballot_in_a_message_is_counted_or_its_voter_is_told_how(w, text, is_reply, counted):
    w.ann.vote_open(topic="Colour?", options=["Red", "Blue"])
    receipt = w.bob.say(text, "lab#1" if is_reply else None)
    assert ("ballot_not_counted" in advice(receipt)) != counted
    w.cat.ballot(vote_id="lab#1", choice=1)
    w.wait(900)
    (result,) = results(w.ann)
    assert "'Red': 1 (cat)" in result["text"] and ("'Blue': 1 (bob)" in result["text"]) == counted


@pytest.mark.parametrize("choice", ["No", "No, it is not ready", "Late"])
def test_the_start_of_a_word_names_no_option(w, choice):
    vote_id = w.ann.vote_open(topic="When?", options=["Now", "Later"])["vote_id"]
    assert not w.bob.ballot(vote_id=vote_id, choice=choice)["counted"]


# ==== Asks, commissions and sending ===============================================================


@pytest.mark.parametrize("ref", ["https://a.org/x", "www.a.org", "a.org/x", "javascript:x", "a b"])
def test_source_refs_are_ids_not_urls(w, ref):
    w.ann.send(text="x", source_refs=["doi:10.1000/182", "9fceb02", "arXiv:2401.00001v2"])
    with refused("invalid", "source_refs[0]"):
        w.ann.send(text="x", source_refs=[ref])


def test_incident_ten_identical_consumption_messages(w):
    asks = [w.ann.ask("bob") for _ in range(10)]
    answers = [w.bob.say("here", answers=[ask]) for ask in asks]
    others = w.bob.say("here", answers=[w.cat.ask("bob")])["message_id"]
    refs = [answer["message_id" if n % 2 else "thread_id"] for n, answer in enumerate(answers)]
    with refused("unknown_ref", f"{others}, lab#99;"):  # not yours and missing read alike
        w.ann.say(consumes=[*refs, others, "lab#99"])
    assert w.ann.wake()["owed"] == 10 and w.bob.rung() == []
    w.ann.say(consumes=refs)
    assert w.ann.wake()["owed"] == 0 and w.bob.rung() == []


def test_incident_the_fork_nudge_broke_up_an_orchestrated_thread(make):
    w = make(CREW)
    others = [seat for seat in w.seats.values() if seat is not w.ann]
    asked = w.ann.say("Each of you:", asks=[{"to": seat.name} for seat in others])
    for seat, ask_id in zip(others, asked["ask_ids"], strict=True):
        assert advice(seat.say("done", answers=[ask_id])) == []
    for root in w.ann.say("thoughts?"), w.ann.say("bob?", asks=[{"to": "bob"}]):
        piled = [advice(seat.say("me too", root["message_id"])) for seat in others[1:]]
        assert piled == [[], [], [], [], ["fork_nudge"], []]
    small = make("ann bob cat dan")
    small.ann.say("root")
    assert not any(advice(seat.say("x", "lab#1")) for seat in [*small.seats.values()] * 3)


def test_incident_naming_in_prose_and_resolving_a_blocking_thread(w):
    assert advice(w.ann.say("@Bob please merge; mail ann@cat.org")) == ["named_not_addressed"]
    assert w.bob.rung() == []
    ask_id = w.ann.ask("bob")
    with refused("not_permitted", "author"):
        w.bob.say(resolves=["lab#2"])
    assert ask_id in w.ann.say(resolves=["lab#2"])["advisories"][0]["message"]
    assert w.bob.wake()["owed"] == 0


def test_incident_the_operators_asks_were_left_dangling(w):
    w.ann.ask("bob")
    w.boss.ask("bob", "the commission")
    owed = w.bob.owed()
    assert list(owed).index("from_operator") < list(owed).index("to_answer")
    assert owed["from_operator"][0]["text"] == "the commission"
    assert w.steward.scorecard()["operator_asks_open"] == 1


def test_an_ask_is_settled_only_by_its_addressee_saying_so(w):
    first, second = w.ann.say("Two things", asks=[{"to": ["bob", "cat"]}, {"to": "bob"}])["ask_ids"]
    assert (first, second) == ("lab#1.1", "lab#1.2")
    assert advice(w.bob.say("on it", "lab#1")) == ["ask_still_open"] * 2
    with refused("unknown_ref", second):
        w.cat.say("mine!", answers=[second])
    assert w.bob.say(f"answer {first}: yes", declines=[second])["thread_id"] == "lab#1"
    with refused("unknown_ref", first):
        w.bob.say(f"answer {first}: again")
    assert w.ann.rung() == ["answer", "decline"]
    owed = w.ann.owed()
    assert [row["text"] for row in owed["waiting_on"]] == ["cat has yet to answer"]
    assert [row["message_id"] for row in owed["to_consume"]] == ["lab#3"]
    w.ann.say("A reply consumes.", "lab#3", withdraws=[first])
    assert w.ann.wake()["owed"] == w.cat.wake()["owed"] == 0 and w.cat.rung() == []


def test_escalation_doubles_a_few_times_and_rings_those_who_can_act(w):
    w.steward.delegate(fellow_id="cat", powers=["ruling"])
    dan, times = w.admit("dan"), []
    w.ann.say("?", asks=[{"to": "bob", "due_seconds": 60}])
    w.bob.rung()
    for minute in range(1, 70):
        w.bob.profile(interests=[])  # so it is not silent
        w.wait(60)
        times += [minute] * len(w.bob.rung())
    assert times == [1, 3, 7, 15]
    assert [len(seat.rung()) for seat in (w.ann, w.boss, w.cat, dan)] == [1, 0, 0, 0]
    assert "overdue" in w.ann.owed()["waiting_on"][0]["why"]


def test_a_direct_message_keeps_its_audience(w):
    ask_id = w.ann.ask("bob", "secret", private=True)
    w.wait(900)
    w.bob.say("secret too", answers=[ask_id])
    for seat in w.cat, w.boss:
        assert [seat.read(), seat.rung(), seat.digest()["open_asks"]] == [[], [], []]
        assert seat.search(query="secret")["events"] == []
        with refused("unknown_ref", "lab#1 is no message"):
            seat.say("x", "lab#1")
    with refused("invalid", "cat cannot read"):
        w.bob.say("x", "lab#1", ["cat"])
    with refused("invalid", "data.private"):
        w.bob.say("to nobody", private=True)
    with refused("invalid", "two messages"):
        w.bob.say("x", answers=[w.cat.ask("bob"), w.ann.ask("bob", private=True)])
    assert len(w.steward.history(thread_id="lab#1")["events"]) == 2
    w.ann.say(consumes=["lab#2"], resolves=["lab#1"])
    assert not re.search(r"lab#[12]\b", str(w.boss.read()))


def test_an_answer_that_also_resolves_still_wakes_the_asker(w):
    w.bob.say("root")
    w.bob.say("yes", answers=[w.ann.ask("bob", reply_to="lab#1")], resolves=["lab#1"])
    assert w.ann.rung() == ["answer"]


def test_an_ask_of_an_operator_leads_the_overview_and_a_default_costs_one_wait(w):
    ask_id = w.ann.say("May I?", asks=[{"to": "boss", "default": "Yes."}], private=True)["ask_ids"][
        0
    ]
    w.ann.claim(**WORK, after=[ask_id])
    need = w.steward.overview()["attention"][0]
    assert (need["kind"], need["settle"]["fields"]["data"]) == (
        "operator_ask",
        {"answers": [ask_id]},
    )
    w.wait(900)
    answer = w.ann.read("message")[-1]
    assert (
        answer["data"]["default"]
        and answer["text"].endswith("\nYes.")
        and answer["sender"] == "hub"
    )
    assert w.ann.rung() == ["answer", "task"] and w.bob.read("message") == []
    assert w.boss.wake()["owed"] == 0


def test_only_an_operator_closes_an_operators_ask_and_other_askers_are_rung(w):
    w.steward.delegate(fellow_id="cat", powers=["ruling"])
    w.ann.say("root")
    ask_id = w.boss.ask("bob", reply_to="lab#1")
    commission = w.boss.say("Do it.")["thread_id"]
    w.cat.say("On it.", commission)
    for seat, thread_id in (w.ann, "lab#1"), (w.cat, "lab#1"), (w.cat, commission):
        with refused("not_permitted", "only an operator"):
            seat.say(resolves=[thread_id])
    w.bob.say("Done.", answers=[ask_id])
    w.bob.ask("cat", reply_to="lab#1")
    w.bob.rung()
    w.cat.rung()
    w.ann.say(resolves=["lab#1"])
    w.boss.say(resolves=[commission])
    assert w.bob.rung() == ["ask_returned"] and w.cat.rung() == ["claim_lost"]


@pytest.mark.parametrize("verb", ["withdraws", "consumes", "resolves"])
def test_words_that_settle_a_direct_message_stay_in_its_thread(w, verb):
    ask_id = w.ann.ask("bob", private=True)
    answer = w.bob.say("yes", answers=[ask_id])["message_id"] if verb == "consumes" else None
    ref = {"withdraws": ask_id, "consumes": answer, "resolves": "lab#1"}[verb]
    public = w.cat.say("in the open")["message_id"]
    with refused("invalid", "two messages"):
        w.ann.say("the secret", public, **{verb: [ref]})
    assert w.ann.say("the secret", **{verb: [ref]})["thread_id"] == "lab#1"
    assert [event["text"] for event in w.cat.read()] == ["in the open"]


@pytest.mark.parametrize("lead", ["- answer {}:", "Answer to {}:", "About {},", "answer {}:"])
def test_a_private_answer_is_never_posted_in_the_open_however_it_is_written(w, lead):
    ask_id = w.ann.ask("bob", private=True)
    with ExitStack() if lead == "answer {}:" else refused("invalid", "private ask"):
        w.bob.say(f"{lead.format(ask_id)} the secret")
    assert w.cat.read() == []


def test_private_and_public_answers_are_consumed_together_out_of_sight(w):
    answers = [
        w.bob.say("Yes.", answers=[w.ann.ask("bob", private=p)]) for p in (True, True, False)
    ]
    w.ann.say(consumes=[answer["message_id"] for answer in answers])
    assert w.ann.wake()["owed"] == 0 and "consumes" not in str(w.cat.read())


@pytest.mark.parametrize("how", ["overdue", "gone"])
def test_an_operators_ask_is_put_to_one_seat_after_another_and_any_may_answer(w, how):
    ask_id = w.boss.ask("ann")
    with refused("unknown_ref"):
        w.cat.say("Mine.", answers=[ask_id])
    w.wait(900) if how == "overdue" else w.ann.leave()
    for asked in [1, 0], [0, 1]:
        assert [len(seat.owed()["from_operator"]) for seat in (w.bob, w.cat)] == asked
        w.wait(300)
    w.wait(40_000, step=2000)
    assert w.cat.rung().count("escalation") > 2  # it never goes quiet
    w.bob.say("Here.", answers=[ask_id])
    assert w.boss.rung()[-1] == "answer" and [s.wake()["owed"] for s in (w.ann, w.cat)] == [0, 0]


def test_an_operators_message_wakes_the_room_unless_it_only_asks_or_answers(w):
    w.boss.say("All of you, and ann above all.", mentions=["ann"])
    assert [seat.rung() for seat in (w.ann, w.bob)] == [["mention"], ["operator"]]
    w.boss.ask("ann")
    assert w.ann.reasons()[0]["operator"] and w.bob.rung() == [] and w.bob.wake()["owed"] == 0


def test_who_asks_several_seats_at_once_gets_one_turn_for_their_answers(w):
    ask_id = w.ann.ask(["bob", "cat"])
    w.bob.say("Yes.", answers=[ask_id])
    assert "ann" not in turns_bought(w)
    w.cat.say("No.", answers=[ask_id])
    assert turns_bought(w) == ["ann"]


def test_a_default_never_stands_against_an_answer(w):
    ask = {"to": ["boss", "bob"], "default": "Yes, drop it."}
    (ask_id,) = w.ann.say("Drop it?", asks=[ask])["ask_ids"]
    w.ann.claim(**WORK, after=[ask_id])
    w.boss.say("No.", answers=[ask_id])
    w.wait(1000)
    assert [row["text"] for row in w.ann.owed()["to_consume"]] == ["No."]
    assert statuses(w.ann) == {"work": "active"} and not w.bob.owed()["to_answer"]


def test_no_number_of_other_debts_hides_an_ask_of_the_owner_or_for_the_owner(make):
    w = make("ann bob cat boss", list_rows=4)
    for _ in range(5):
        w.bob.say("Yes.", answers=[w.boss.ask("bob")])
        w.ann.say("Yes.", answers=[w.bob.ask("ann")])
        w.cat.ask("bob")
    assert [w.boss.ask("bob")] == [row["id"] for row in w.bob.owed()["from_operator"]]
    assert w.bob.ask("boss") == needs(w)["operator_ask"]["id"]


def test_a_seat_is_told_when_what_it_settles_keeps_its_words_from_the_room(w):
    answer = w.bob.say("Yes.", answers=[w.ann.ask("bob", private=True)])["message_id"]
    assert "next message" not in w.ann.owed()["to_consume"][0]["why"]
    assert advice(w.ann.say("To all: it has changed.", consumes=[answer])) == ["private"]


def test_a_fix_named_like_a_message_hides_no_message(w):
    w.bob.claim(**WORK, paths=["a.md"])
    ref = w.boss.say("Look.", mentions=["bob"])["message_id"]
    w.cat.fix(name=ref, path="a.md", what="Change it.")
    assert [each["text"] for each in w.bob.inbox()["for_you"]] == ["Look."]


# ==== What seats read =============================================================================


def test_threads_history_and_cursors(w, make):
    for number in range(1, 8):
        w.ann.say(str(number), reply_to="lab#1" if number % 2 and number > 1 else None)

    def texts(page):
        return "".join(event["text"] for event in page["events"])

    first = w.bob.history(limit=3)
    w.restart()
    assert texts(first) + texts(w.bob.history(cursor=first["next_cursor"])) == "1234567"
    assert texts(w.bob.history(thread_id="lab#1")) == "1357"
    last = w.bob.history(tail=True, limit=3)
    assert texts(last) == "567" and texts(w.bob.history(before=last["earlier"])) == "1234"
    assert texts(w.bob.history(thread_id="lab#1", tail=True, limit=2)) == "57"
    with refused("invalid", "thread_id"):
        w.ann.send(text="x", reply_to="lab#3", thread_id="lab#2")
    with refused("unknown_ref", "first message"):
        w.ann.send(text="x", thread_id="lab#3")
    for cursor in make().ann.events()["next_cursor"], first["next_cursor"] + "00", "junk":
        with refused("bad_cursor"):
            w.bob.events(cursor=cursor)


def test_scope_reads_history_but_only_joining_brings_events(w):
    dan = w.admit("dan", join=False)
    w.ann.say("hello")
    assert dan.read() == [] and len(dan.history()["events"]) == 1
    w.ann.ask("dan")
    assert dan.rung() == ["ask"] and dan.rooms()["rooms"][0]["joined"] is False
    assert dan.join() == dan.join() and len(dan.read()) == 2


def test_a_mute_hides_a_thread_but_never_an_ask(w):
    w.ann.say("root")
    w.bob.mute(thread_id="lab#1", muted=True)
    w.ann.say("chatter", "lab#1", ["bob"])
    assert w.bob.rung() == [] and w.bob.read() == []
    w.ann.ask("bob", "asked", reply_to="lab#1")
    assert w.bob.rung() == ["ask"] and [e["text"] for e in w.bob.read()] == ["asked"]
    w.cat.mute(muted=True)
    assert w.cat.read() == [] and len(w.cat.history()["events"]) == 3
    w.cat.mute(muted=False)
    assert len(w.cat.read()) == 3


def test_incident_seats_that_wake_empty_invent_receipts(w):
    w.ann.say("for your information")
    reply = w.bob.wake(cursor=w.bob.cursor)
    assert (reply["wake"], reply["owed"], reply["unread"]) == (False, 0, 1)
    assert "without posting" in w.bob.owed()["advice"]


def test_search_needs_every_word_in_any_case(w):
    for text in 'Die STRASSE ist "lang"', "die Straße", "100% of\x00 a_b", "room":
        w.ann.say(text)
    queries = {"straße DIE": 2, '"LANG" die': 1, "% a_b": 1, "_": 1, "room": 1, "sender": 0}
    assert {query: len(w.bob.search(query=query)["events"]) for query in queries} == queries
    w.restart(search_scan_bytes=300)
    page = w.bob.search(query="die")
    assert (page["events"], page["earlier"]) == ([], "lab#3")
    assert len(w.bob.search(query="die", before="lab#3")["events"]) == 2


def test_wake_without_a_cursor_and_with_many_reasons(w):
    assert w.bob.wake(wait=25)["wake"] is False
    for _ in range(9):
        w.ann.say("?", asks=[{"to": "bob"}] * 7)
    assert w.bob.wake(wait=25)["reasons"] == [{"kind": "owed"}]
    w.restart(list_rows=50)
    assert [len(w.bob.reasons()) for _ in range(3)] == [49, 14, 0]


def test_a_long_poll_returns_for_a_reason_and_for_nothing_else(web):
    web.ann.ask("bob")
    web.bob.reasons()  # something is owed, but nothing is new
    with ThreadPoolExecutor() as pool:
        wake = pool.submit(web.bob.wake, cursor=web.bob.cursor, wait=25)
        events = pool.submit(web.cat.events, cursor=web.bob.cursor, wait=25)
        until(lambda: waiting_polls(web) == 2)
        web.ann.say("for nobody")
        assert events.result()["events"][0]["text"] == "for nobody"
        until(lambda: waiting_polls(web) == 1)
        web.ann.say("for bob", mentions=["bob"])
        assert [reason["kind"] for reason in wake.result()["reasons"]] == ["mention"]


def test_revoking_and_stopping_end_a_long_poll(web):
    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(s.wake, cursor=s.cursor, wait=25) for s in (web.bob, web.cat)]
        until(lambda: waiting_polls(web) == 2)
        web.steward.revoke(**BOB)
        assert polls[0].exception(10).code == "lease_invalid"
        until(lambda: waiting_polls(web) == 1)
        web.close()
        assert polls[1].result(10)["wake"] is False


def test_the_sweeper_wakes_a_waiting_seat_on_the_real_clock(make):
    w = make(served=True, wait_seconds=20)
    w.close()
    w.clock = SimpleNamespace(time=w.clock.time, monotonic=time.monotonic)
    w.start()
    w.ann.vote_open(**POLL, seconds=1)
    assert w.ann.wake(cursor=w.ann.cursor, wait=600)["reasons"][0]["kind"] == "vote_result"


def test_the_inbox_reaches_what_is_for_a_seat_in_one_call_and_counts_the_rest(w):
    w.boss.say("From the owner.", fyi=True)
    for number in range(400):
        w.ann.say(str(number))
    w.ann.say("For bob.", mentions=["bob"])
    w.ann.ask("cat", private=True)
    w.bob.say("His own.")
    inbox = w.bob.inbox()
    assert [event["text"] for event in inbox["for_you"]] == ["From the owner.", "For bob."]
    assert [event["text"] for event in inbox["recent"]] == [str(n) for n in range(390, 400)]
    assert (inbox["omitted"], inbox["has_more"]) == (390, False)
    again = w.bob.inbox(cursor=inbox["next_cursor"])
    assert (again["for_you"], again["recent"], again["omitted"]) == ([], [], 0)


def test_the_inbox_says_each_thing_once_and_nothing_that_is_anothers(w):
    w.ann.say("For cat.", asks=[{"to": "cat"}])
    w.ann.vote_open(topic="Which?", options=["Tea", "Coffee"])
    w.ann.say("For bob.", asks=[{"to": "bob", "text": "Well?"}])
    w.ann.plan(tasks=[task("hers", owner="cat")])
    inbox = str(w.bob.inbox())
    assert [inbox.count(words) for words in ("For cat", "Coffee", "For bob", "hers")] == [
        0,
        1,
        1,
        0,
    ]


def test_reading_consumes_an_answer_only_in_a_turn_that_ends_well(w):
    w.bob.say("Yes.", answers=[w.ann.ask("bob")])
    for _ in range(2):
        (row,) = w.ann.seat_status(activity="working", begins={"consumes": True})["owed"][
            "to_consume"
        ]
        assert "settle" not in row
    w.ann.seat_status(activity="waiting", good_turn={"read_to": 2})
    assert w.ann.wake()["owed"] == 0


def test_a_page_of_events_keeps_to_its_bytes_with_the_rooms_that_are_not_joined(make):
    w = make(page_json_bytes=2000)
    rooms = [w.steward.room_create(room_id=str(n) * 48)["room_id"] for n in range(7)]
    w.steward.extend(fellow_id="bob", rooms=rooms)
    for _ in range(20):
        w.ann.say("x")
    assert len(json.dumps(w.bob.events(), separators=(",", ":"))) <= 2000


def test_the_inbox_pages_and_accounts_for_every_message_once(w):
    for number in range(120):
        w.ann.say(str(number), mentions=["bob"] * (number % 3 == 0))
    named, others, page = [], 0, {"has_more": True, "next_cursor": ""}
    while page["has_more"]:
        page = w.bob.inbox(cursor=page["next_cursor"], limit=7, recent_limit=2)
        named += [int(event["text"]) for event in page["for_you"]]
        others += len(page["recent"]) + page["omitted"]
    assert named == list(range(0, 120, 3)) and others == 80


# ==== What the steward reads ======================================================================


def test_a_withheld_message_leaves_every_seat_read_but_not_the_log(w):
    w.ann.ask("bob", "poison")
    w.bob.say("reply", "lab#1")
    vote = w.ann.vote_open(topic="poison", options=["poison a", "poison b"], voters=["bob", "cat"])
    w.cat.ballot(vote_id=vote["vote_id"], choice="nonsense")
    for message_id in "lab#1", vote["vote_id"]:
        report = w.bob.report(message_id=message_id, reason="bad")
        assert "poison" in w.steward.overview()["review"][0]["messages"][0]["text"]
        w.steward.review(report_id=report["report_id"], decision="withhold")
    w.wait(60)
    for seat in w.ann, w.bob, w.cat:
        seen = [seat.read(), seat.owed(), seat.digest(), seat.history(), seat.reasons()]
        assert "poison" not in str([*seen, seat.search(query="poison")])
    assert w.cat.say("the thread goes on", "lab#2")["thread_id"] == "lab#1"
    assert "poison" in str(w.steward.history()) and "ok" in agora._verify(w.data / "agora.db")


def test_a_proposal_publishes_nothing(w):
    w.ann.say("worth keeping")
    number = w.bob.propose(message_ids=["lab#1"], note="good")["proposal_id"]
    with refused("unknown_ref", "report_id"):
        w.steward.review(proposal_id=number, decision="dismiss")
    w.steward.review(proposal_id=number, decision="accept")
    assert w.steward.overview()["review"][0]["decision"] == "accept" and len(w.cat.read()) == 1
    assert w.steward.audit()["audit"][0]["detail"] == {"proposal_id": 1, "decision": "accept"}


def test_the_scorecard(w):
    for seconds in range(10, 101, 10):
        ask_id = w.ann.ask("bob")
        w.wait(seconds)
        answer = w.bob.say("yes", answers=[ask_id])
    w.ann.say(consumes=[answer["message_id"]])
    w.ann.say(resolves=["lab#1"])
    w.boss.ask("cat")
    w.bob.ballot(vote_id=w.ann.vote_open(**POLL)["vote_id"], choice=1)
    w.cat.claim(**WORK)
    w.wait(77)
    card = w.steward.scorecard()
    assert [card[k] for k in ("asks", "asks_answered", "operator_asks_open")] == [11, 10, 1]
    assert (card["wait_median_seconds"], card["wait_p90_seconds"]) == (55, 90)
    assert card["votes"][0]["turnout"] == 0.5
    assert card["acknowledgement_share"] == round(2 / 24, 3)


def test_moderation_shows_authors_marks_what_is_withheld_and_works_while_paused(w):
    w.ann.say("?", asks=[{"to": "bob", "text": "poison", "default": "poison", "due_seconds": 1}])
    w.wait(1)
    w.bob.report(message_id="lab#1", reason="bad")
    w.bob.propose(message_ids=["lab#1"])
    assert [item["messages"][0]["sender"] for item in w.steward.overview()["review"]] == ["ann"] * 2
    w.steward.pause()
    stamp = w.steward.pulse()["stamp"]
    assert w.steward.pulse()["stamp"] == stamp
    w.steward.review(report_id=1, decision="withhold")
    assert (
        w.steward.history()["withheld"] == ["lab#1", "lab#2"]
        and w.steward.pulse()["stamp"] != stamp
    )
    assert "poison" not in str([w.ann.read(), w.ann.inbox(), w.ann.reasons()])


def test_only_what_a_person_must_do_needs_the_owner(w):
    w.bob.say("Yes.", answers=[w.ann.ask("bob")])
    w.ann.claim(**WORK)
    w.cat.ask("boss")
    w.steward.revoke(fellow_id="cat")
    w.wait(900)
    assert needs(w) == {}
    ask_id = w.bob.ask("ann")
    w.wait(100)
    need = needs(w)["offline_seat"]
    assert (need["id"], need["seconds"], need["detail"]) == (ask_id, 100, "Well?")


def test_a_hub_that_one_seat_has_filled_shows_the_whole_remedy(make):
    w = make(events=50)
    for _ in range(50):
        w.bob.say("flood")
    assert needs(w)["full"]["settle"] == {"operation": "limits", "fields": {"events": 100}}
    assert "revoke --fellow-id bob" in needs(w)["full"]["detail"]


def test_the_owner_is_shown_a_backlog_that_no_seat_is_left_to_take(make):
    w = make("ann boss")
    w.boss.plan(tasks=[task("a")])
    w.steward.revoke(fellow_id="ann")
    assert needs(w)["unheld"]["id"] == "a"


def test_spending_outlives_the_hub_and_the_seat_and_each_commission_has_its_own(w):
    def spend(seat, cents, **more):
        seat.seat_status(activity="working", turns=1, cents=cents, **more)

    first = w.boss.say("One.")["thread_id"]
    for seat in w.ann, w.bob:
        spend(seat, 0, begins={})
    spend(w.bob, 50)
    spend(w.bob, 30)  # an estimate, corrected
    w.ann.say("Here.", answers=[first])
    spend(w.ann, 12)  # the turn that delivered it
    second = w.boss.say("Two.")["thread_id"]
    spend(w.bob, 30, begins={})
    spend(w.bob, 100)
    w.steward.revoke(**BOB)
    w.restart()
    assert w.steward.overview()["spent"]["cents"] == 112
    assert [job_shown(w, ref)["spent"]["cents"] for ref in (first, second)] == [42, 70]


def test_a_lease_with_minutes_left_is_shown_in_minutes(w):
    w.admit("bob", seconds=150)
    assert needs(w)["lease_ending"]["text"] == "the lease of bob ends in 2 min"


# ==== Public pages, and export ====================================================================


def test_public_pages(web):
    web.ann.say("a private matter")
    for path in "/healthz", "/machine-reading", "/agora-client-guide.txt", "/agora", "/nope":
        status, headers, body = fetch(web.port, "GET", path)
        assert status == (404 if path == "/nope" else 200)
        assert headers["X-Robots-Tag"] == "noindex" and "Set-Cookie" not in headers
        assert b"a private matter" not in body
    policy = fetch(web.port, "GET", "/agora")[1]["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    kit = zipfile.ZipFile(io.BytesIO(fetch(web.port, "GET", "/agora-client.zip")[2]))
    assert sorted(kit.namelist()) == ["agora-client-guide.txt", "agora.json", "agora.py"]
    assert kit.read("agora.py") == (ROOT / "agora.py").read_bytes()
    assert len(kit.read("agora-client-guide.txt")) < 7000 and len(agora._GUIDE_CORE) < 2048
    paths = json.loads(fetch(web.port, "GET", "/openapi.json")[2])["paths"]
    assert set(paths) == set(agora._OPERATIONS)
    send = paths[SEAT + "send"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert send["properties"]["text"]["maxLength"] == 4096
    assert "idempotency_key" in send["required"]


def test_the_served_document_names_no_address(tmp_path):
    shipped = (ROOT / "agora.json").read_bytes()
    with agora.serve(tmp_path, port=0) as server:
        assert fetch(server.port, "GET", "/agora.json")[2] == shipped
    assert b"://" not in shipped and DISCOVERY["origin"] == ""
    copy = '{"origin": "%s", "limits": {"rooms": 9}}'
    for stored, served in ("http://127.0.0.1:8470", ""), ("https://hub.example",) * 2:
        (tmp_path / "agora.json").write_text(copy % stored)
        with agora.serve(tmp_path, port=0) as server:
            assert fetch(server.port, "GET", "/agora.json")[2].decode() == copy % served


@pytest.mark.skipif(sys.platform != "linux", reason="limits a process's memory")
def test_a_file_of_5_gb_is_refused_at_a_stated_size(tmp_path):
    import resource

    huge = tmp_path / "huge.json"
    with huge.open("wb") as file:
        file.truncate(5 * 10**9)
    restrict = partial(resource.setrlimit, resource.RLIMIT_AS, (10**9, 10**9))
    options = {"cwd": tmp_path, "preexec_fn": restrict, "capture_output": True, "text": True}
    for words in ("--config", huge, "--port", "0"), ("owed", "--seat", huge):
        assert "over 1048576 bytes" in subprocess.run([*PROGRAM, *words], **options).stderr
    huge.unlink()


def test_port_0_takes_the_last_port_if_it_is_free(tmp_path):
    with agora.serve(tmp_path, port=0) as first:
        fetch(first.port, "GET", "/healthz")
    with agora.serve(tmp_path, port=0) as second:
        assert second.port == first.port
    with socket.create_server(("127.0.0.1", first.port)), agora.serve(tmp_path, port=0) as third:
        assert third.port != first.port and fetch(third.port, "GET", "/healthz")[0] == 200


def test_the_readmes_vendoring_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(
            r"```python\n(import agora.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S
        )[1]
    )
    assert capsys.readouterr().out.endswith(" lab#1\n")


def test_export_is_the_rooms_whole_record(w):
    w.ann.send(text="# See this", source_refs=["doi:10.1000/182"])
    w.ann.plan(tasks=[task("draft"), task("later", "draft")])
    w.bob.take()
    w.bob.put("Once upon a time")
    w.bob.claim(name="draft", status="done", result="600 words")
    w.ann.store(**stored("decision:title", "The Lamp"))
    for topic in "Closed?", "Sealed?":
        vote_id = w.ann.vote_open(topic=topic, options=["yes", "no"])["vote_id"]
        w.cat.ballot(vote_id=vote_id, choice="no")
    w.ann.vote_close(vote_id="lab#2", force=True)
    record = "\n".join(agora._export(w.data, "lab", False))
    for part in "    # See this", "doi:10.1000/182", "Once upon a time", "600 words", "The Lamp":
        assert part in record
    assert record.count("no: 1 (cat)") == 1 and "later" not in record


def test_an_export_that_nobody_reads_does_not_grow_the_wal(make):
    w = make(database_bytes=8_000_000)
    for _ in range(300):
        w.ann.say("x")
    with closing(agora._export(w.data, "lab", False)) as lines:
        assert "    x" in lines
        for _ in range(300):
            w.ann.say("x")
        assert (w.data / "agora.db-wal").stat().st_size < 2_100_000
        assert sum(line == "    x" for line in lines) < 500  # and it ends, however the room grows


# ==== Random operations ===========================================================================


def owed_rows(owed):
    return [row for rows in owed.values() if isinstance(rows, list) for row in rows]


def settle_privately(rng, seat, owed, secret):
    """Parks on, or settles with words, something in one of the seat's direct messages."""
    direct = {m["message_id"]: m for m in seat.read("message") if "audience" in m}
    choices = [("withdraws", row["id"]) for row in owed["waiting_on"]]
    choices += [("answers", row["id"]) for row in owed["to_answer"] + owed["from_operator"]]
    choices += [("consumes", row["id"]) for row in owed["to_consume"]]
    choices += [("resolves", row["id"].partition(".")[0]) for row in owed["waiting_on"]]
    choices = [(verb, ref) for verb, ref in choices if ref.partition(".")[0] in direct]
    for verb, ref in rng.sample(choices, min(1, len(choices))):
        if verb == "withdraws" and rng.random() < 0.5:
            return seat.claim(name=rng.choice("xyz"), next_step="go", after=[ref])
        text = rng.choice(["", secret(set(direct[ref.partition(".")[0]]["audience"]))])
        seat.say(text, rng.choice([None, None, "lab#1"]), **{verb: [ref]})


def settle_any(rng, seat, owed):
    """Only a fix, which needs its file changed first, may be refused."""
    rows = [row for row in owed_rows(owed) if "settle" in row]
    for row in rng.sample(rows, min(1, len(rows))):
        try:
            reply = follow(seat, row)
        except agora.Refusal as refusal:
            assert refusal.code in ("fix_not_in_file", "paused"), (row, refusal.message)
        else:
            assert row["settle"]["operation"] != "take" or "name" in reply, (row, reply)


def acts_of_talk(w, rng, secret, seat, other, owed):
    ref, pair = f"lab#{rng.randrange(1, 40)}", {seat.name, other.name}
    votes = [vote["vote_id"] for vote in seat.digest()["votes"]] or ["lab#1"]
    defaulted = {"to": other.name, "default": secret(pair)}
    return [
        lambda: seat.say("hello", rng.choice([None, ref])),
        lambda: seat.ask(other.name),
        lambda: seat.ask(other.name, secret(pair), private=True, track="t"),
        lambda: seat.say(secret(pair), ref, [other.name], private=True),
        lambda: seat.say(secret(pair), asks=[defaulted], private=True),
        *[lambda: settle_privately(rng, seat, owed, secret)] * 3,
        *[lambda: settle_any(rng, seat, owed)] * 6,
        lambda: seat.vote_open(**POLL, seconds=rng.choice([60, 5000])),
        lambda: seat.ballot(vote_id=rng.choice(votes), choice=rng.choice("ab")),
        lambda: seat.ballot(vote_id=votes[0], choice=secret({seat.name}, votes[0])),
        lambda: seat.vote_close(vote_id=rng.choice(votes), force=rng.random() < 0.5),
        lambda: seat.say(resolves=[ref]),
        lambda: w.dan.say(secret({"dan", "boss"}), room_id="den", asks=[{"to": "boss"}]),
        lambda: w.dan.put(secret({"dan", "boss"}), room_id="den"),
        lambda: w.dan.claim(room_id="den", name="x", next_step=secret({"dan", "boss"})),
    ]


def acts_of_work(w, rng, seat, other):
    name = rng.choice("xyz")
    job = rng.choice([each["name"] for each in w.boss.digest()["commissions"]] or ["lab#1"])
    awaited = rng.choice(["x", "y", "phase:t", "phase:t=x", f"lab#{rng.randrange(1, 40)}.1"])
    planned = {"owner": rng.choice([None, other.name]), "paths": [rng.choice(["x.md", "y.md"])]}
    phase = {"current": name, "next": rng.choice(["", "z"]), "steward": other.name}
    claim = partial(seat.claim, name=name, next_step="go")
    return [
        lambda: seat.plan(tasks=[task(name, *[awaited] * rng.randrange(2), **planned)]),
        seat.take,
        *[lambda: claim(status=rng.choice([None, "active", "done", "released", "cancelled"]))] * 2,
        lambda: claim(after=[awaited]),
        lambda: claim(deputy=other.name, paths=planned["paths"]),
        lambda: claim(hand_to=other.name),
        lambda: seat.phase(track="t", status=rng.choice(["open", "complete"]), **phase),
        lambda: seat.put(rng.choice(["good", "bad"]), f"{name}.md"),
        lambda: seat.fix(name=name, path=f"{name}.md", present="good"),
        lambda: w.boss.say("A job.", lead=rng.choice([None, "ann", "bob"])),
        lambda: w.boss.say("Shorter.", job),
        lambda: seat.say("Here it is.", answers=[job]),
        *[lambda: w.boss.verdict(ref=rng.choice([name, job]), accept=False, reason="No.")] * 2,
        lambda: w.boss.verdict(ref=rng.choice([name, job]), accept=True),
    ]


def acts_of_keepers(w, rng, seat):
    """Of drivers, of the steward and of time."""

    def away_for_a_while(leave, come_back, **fields):
        leave(**fields)
        w.wait(900, step=450)
        come_back(**fields)

    def take_idle_turn():
        seat.seat_status(activity="working", begins={})
        seat.seat_status(activity="waiting", good_turn={})

    checks = {"tasks": rng.random() < 0.5, "deliveries": rng.random() < 0.5}
    return [
        lambda: (seat.leave(), seat.join()),
        take_idle_turn,
        lambda: seat.seat_status(activity=rng.choice(["stopped", "working", "failing"])),
        lambda: w.boss.seat_status(fleet={"state": rng.choice(["running", "running", "spent"])}),
        lambda: w.steward.room_check(**checks),
        *[lambda: w.wait(rng.choice([10, 400, 1300]), step=400)] * 2,
        lambda: w.restart(down_for=rng.choice([0, 900])),
        lambda: away_for_a_while(w.steward.pause, w.steward.resume),
        lambda: away_for_a_while(w.steward.pause, w.steward.resume, fellow_id=seat.name),
    ]


def random_act(w, rng, secret):
    """One operation of one seat. `secret(readers)` makes a text that only those may ever see."""
    seat, other = (w.seats[name] for name in rng.sample(["ann", "bob", "cat", "boss"], 2))
    owed = seat.owed()
    if seat is w.boss:  # which also has the room den
        owed = {name: [row for row in owed[name] if "den" not in json.dumps(row)] for name in DEBTS}
        owed["waiting_on"] = []
    acts = acts_of_talk(w, rng, secret, seat, other, owed) + acts_of_work(w, rng, seat, other)
    try:
        rng.choice(acts + acts_of_keepers(w, rng, seat))()
    except agora.Refusal as refusal:
        assert refusal.status in (400, 403, 409), refusal
        return seat, [refusal.message, refusal.details]
    return seat, owed


def check_tasks(w):
    """Each has one seat, a path has one holder, and the log says what `rows` says."""
    logged = {event["key"]: event for event in w.boss.read("row") if event["room_id"] == "lab"}
    holders = {}
    for row in w.boss.rows()["rows"]:
        task = row["value"]
        assert logged[row["key"]]["version"] == row["version"]
        assert logged[row["key"]]["value"]["owner"] == task["owner"]
        assert not (task["owner"] and task.get("offered_to"))
        assert task.get("offered_to") != "boss"
        if task["status"] == "active" or task.get("offered_to"):
            assert task.get("expires_at") or task.get("paused"), task
        if task["status"] in ("active", "checking"):
            for path in task.get("paths", ()):
                assert holders.setdefault(path, task["owner"]) == task["owner"], task
    rows = [row for seat in w.seats.values() for row in owed_rows(seat.owed())]
    assert set(Counter(row["task_id"] for row in rows if "task_id" in row).values()) <= {1}
    assert "failed_alarm" not in needs(w)
    assert all(each["began"] < each["ended"] for each in w.steward.scorecard()["timeline"])


def check_votes(w):
    messages = w.boss.read("message")
    published = Counter(m["reply_to"] for m in messages if "result" in m["data"])
    for vote_id in (m["message_id"] for m in messages if "poll" in m["data"]):
        tally = w.boss.tally(vote_id=vote_id)
        seen, counted, rejected = (tally[f"ballots_{k}"] for k in ("seen", "counted", "rejected"))
        assert published[vote_id] == tally["closed"]
        assert counted <= seen <= counted + rejected
        assert counted + len(tally["outstanding"]) == tally["voters"]
        assert not tally["closed"] or sum(tally["counts"].values()) == counted


def check_no_private_id(w, seat, replies):
    messages = [message for each in w.seats.values() for message in each.read("message")]
    hidden = {m["message_id"] for m in messages if seat.name not in m.get("audience", [seat.name])}
    assert not hidden & set(re.findall(r"lab#\d+", json.dumps(replies)))


@pytest.mark.parametrize("seed", range(6 if LONG else 1))
def test_invariants_hold_under_random_operations(make, capsys, seed):
    w, rng, secrets = make(), random.Random(seed), []
    w.steward.room_create(room_id="den")
    w.admit("boss", ["lab", "den"])
    w.admit("dan", ["den"])

    def secret(readers, sealed_in=None):
        secrets.append((readers, sealed_in))
        return f"secret{len(secrets) - 1}x"

    def check_no_leak(seat, replies):
        for number in set(re.findall(r"secret(\d+)x", json.dumps(replies))):
            readers, vote_id = secrets[int(number)]
            assert seat.name in readers or (vote_id and w.boss.tally(vote_id=vote_id)["closed"])

    for step in range(1, 301):
        check_no_leak(*random_act(w, rng, secret))
        if step % 10 == 0:
            check_tasks(w)
        if step % 60 == 0:
            check_votes(w)
            for seat in w.seats.values():
                replies = [seat.read(), seat.owed(), seat.reasons(), seat.search(query="secret")]
                for room in {"room_id": "lab"}, {"room_id": "den"}:
                    with suppress(agora.Refusal):
                        replies += [seat.digest(**room), seat.history(tail=True, **room)]
                replies += [seat.inbox(), seat.rooms(), seat.wake()]
                check_no_leak(seat, replies)
                check_no_private_id(w, seat, replies)
    assert len(secrets) > 20 and capsys.readouterr().err == ""  # no sweep failed
    assert agora._verify(w.data / "agora.db").startswith("ok")


def act_out_of_sight(w, rng):
    """Any number of acts in the room den, of which ann is no member."""
    for _ in range(rng.randrange(4)):
        seat, word = rng.choice([w.dan, w.boss]), str(rng.random())
        den = {"room_id": "den", "idempotency_key": word}
        with suppress(agora.Refusal):
            operation, fields = rng.choice(
                [
                    ("send", {"text": word, "data": {"asks": [{"to": "dan"}]}}),
                    ("send", {"text": word}),
                    ("claim", {"name": rng.choice("xyz"), "next_step": word, "paths": ["x.md"]}),
                    ("plan", {"tasks": [task(rng.choice("xyz"))]}),
                    ("file-put", {"path": "x.md", "text": word, "expect_version": 0}),
                    ("fix", {"name": "x", "path": "x.md", "present": word}),
                    ("vote-open", POLL | {"voters": ["dan"]}),
                    ("store", stored("k", word)),
                ]
            )
            # A clock that runs out makes a seat silent in all its rooms, so boss holds nothing.
            (w.dan if operation in ("claim", "fix") else seat).call(operation, **fields, **den)
    w.boss.store(room_id="den", **stored(str(rng.random()), 1))  # silence is the same in all rooms
    w.boss.seat_status(detail=str(rng.random()))


def all_that_ann_is_told(make, seed, hidden_seed):
    w, rng, hidden = make(), random.Random(seed), random.Random(hidden_seed)
    w.steward.room_create(room_id="den")
    w.admit("boss", ["lab", "den"])
    w.admit("dan", ["den"])
    w.admit(f"dan{hidden_seed}", ["den"])
    w.steward.delegate(fellow_id="ann", powers=["operational"])
    w.ann.room_open(room_id="own")
    told = []

    def call(path, bearer, fields, through=w.call):
        try:
            reply = through(path, bearer, fields)
        except agora.Refusal as refusal:
            told.extend([[refusal.message, refusal.details]] * (bearer == w.ann.token))
            raise
        told.extend([reply] * (bearer == w.ann.token and "token" not in reply))
        return reply

    def secret(readers, sealed_in=None):
        return "secret" if "ann" in readers or sealed_in else f"secret {hidden.random()}"

    w.call = call
    sealed = w.boss.vote_open(**POLL, seconds=14_400, voters=["bob", "boss"])["vote_id"]
    w.bob.ballot(vote_id=sealed, choice=hidden_seed)
    w.ann.tally(vote_id=sealed)
    w.ann.digest()
    w.bob.ballot(vote_id=sealed, choice=1)
    for step in range(120):
        act_out_of_sight(w, hidden)
        w.keys = count(100 * step)
        random_act(w, rng, secret)
        for read in ["inbox", "digest", "participants", "rooms", "rows", "files"][step % 6 :: 6]:
            w.ann.call(read)
    with refused("invalid"):
        w.ann.invite(room_id="own", fellow_id="dan3")
    told += [w.ann.search(query="secret"), w.ann.history(tail=True), w.ann.wake()]
    told = [reply for reply in told if "events" not in reply or "earlier" in reply]
    # Cursors, event ids, task ids and places count through the whole hub, and so do pages.
    counters = r'\b[0-9a-f]{12}[-.][0-9]+|"(task_id|place|id|events)": [0-9]+'
    return [re.sub(counters, "", json.dumps(reply)) for reply in [*told, w.ann.read()]]


@pytest.mark.parametrize("seed", range(6 if LONG else 1))
def test_two_hubs_that_differ_only_out_of_a_seats_sight_tell_it_the_same(make, seed):
    one, other = (all_that_ann_is_told(make, seed, hidden_seed) for hidden_seed in (1, 2))
    assert len(one) > 150
    assert one == other


def test_a_seats_last_write_is_shown_only_to_those_who_share_all_its_rooms(w):
    w.steward.room_create(room_id="den")
    w.admit("ann", ["lab", "den"]).say("x", room_id="den")
    w.admit("bob", ["lab", "den"])
    assert w.bob.participants()["participants"][0]["last_write_at"]
    assert w.cat.participants()["participants"][0]["last_write_at"] is None


# ==== The simulator: whole fleets, with any two seats dead ========================================
# It sees the hub through public replies alone. AGORA_SEEDS=FIRST:END chooses the seeds.

LONGEST_TURN, CLAIM_TTL, LONGEST_STALL = 900, 1200, 1500
UNSEEN_FATES = ("is silent", "polls on", "writes once more")
SEEN_FATES = ("leaves", "is revoked", "has no budget")
DRIVEN_FATES = ("ignores its work", "ignores its work", "keeps failing")
DEBTS = ("from_operator", "to_answer", "to_vote", "to_merge", "to_consume", "to_close")
STEPS = ("plan", "plan", "ask", "vote", "phases", "ask-operator")
TWISTS = ("ask", "vote", "split", "hand", "release", "fix", "break", "linger", *["none"] * 8)


class SimulatedSeat:
    """Acts on `wake` and `owed`, and remembers nothing between turns. A turn is a generator of the
    seconds for which the seat is deaf. A driven seat tells the hub how each turn begins and ends,
    and often ends one early; any other goes on until it owes nothing."""

    def __init__(self, fleet, caller, is_driven):
        self.fleet, self.caller, self.name, self.rng = fleet, caller, caller.name, fleet.rng
        self.turn = None
        self.deaf_until = 0
        self.fate = None  # how it died, or that it is slow
        self.wrote_at = 0
        self.writes = 0
        self.is_driven = is_driven
        self.cursor = ""  # of `inbox`
        self.idle_turns = 0  # while it ignores its work
        self.leaves_work = False  # its last turn left ready work, so the hub may let it rest
        self.report(activity="waiting")

    def report(self, **status):
        return self.caller.seat_status(**status) if self.is_driven else None

    def write(self, operation, /, **fields):
        try:
            reply = self.caller.call(operation, **fields)
        except agora.Refusal as refusal:
            self.fleet.note(self.name, operation, fields, "REFUSED", refusal.message)
            raise
        self.fleet.note(self.name, operation, fields, reply.get("name") or "")
        if operation != "take" or "name" in reply:
            self.wrote_at = self.fleet.now
            self.writes += 1
        return reply

    def say(self, text="", **data):
        return self.write("send", text=text, data=data)

    def settle(self, row, **changes):
        return self.write(row["settle"]["operation"], **row["settle"]["fields"] | changes)

    def reasons(self):
        if self.is_driven:
            return self.caller.wake(cursor=self.caller.cursor)["turn"]
        return [reason for reason in self.caller.reasons() if not reason.get("informs")]

    def listen(self):
        """Begins a turn if the hub gives it a reason."""
        if (reasons := self.reasons()) and not self.fleet.ambushes(self):
            self.fleet.note(self.name, "is rung for", reasons)
            self.turn = self.take_turn()
            self.deaf_until = self.fleet.now
            self.report(activity="working", begins={"consumes": self.rng.random() < 0.5})

    def look(self):
        if not self.is_driven:
            self.caller.reasons()  # what rang by now is in `owed`
            return self.caller.owed()
        inbox = self.caller.inbox(cursor=self.cursor, recent_limit=0)
        self.cursor = self.caller.cursor = inbox["next_cursor"]
        return inbox["owed"]

    def end_turn(self):
        if self.is_driven:
            self.report(activity="waiting", good_turn={"read_to": int(self.cursor.split(".")[1])})

    def go_on(self):
        try:
            self.deaf_until = self.fleet.now + next(self.turn)
        except StopIteration:
            self.turn = None

    def haunt(self):
        """What the driver of a dead seat goes on doing."""
        if self.fate == "polls on":
            self.caller.reasons()
        elif self.fate == "ignores its work" and self.reasons():
            self.fleet.note(self.name, "wastes a turn")
            self.report(activity="working", begins={})
            self.look()
            self.end_turn()
            self.idle_turns += 1
            return True
        return False

    def someone(self):
        return self.rng.choice([name for name in self.fleet.present if name != self.name])

    def take_turn(self):
        writes = self.writes
        is_careless = self.is_driven and self.fleet.fails and self.rng.random() < 0.05
        if self.rng.random() < 0.25:
            yield self.fleet.grain
        for _ in range(500):
            owed = self.look()
            self.leaves_work = bool(owed["ready"])
            if "advice" in owed or (is_careless and owed["ready"]):
                break
            try:
                goes_on = self.settle_debts(owed) or self.lead(owed) or (yield from self.work(owed))
            except agora.Refusal as refusal:  # the room moved on while it was deaf
                assert refusal.status in (400, 403, 409), refusal
                continue
            if not goes_on or (self.is_driven and self.rng.random() < 0.3):
                break
        else:
            pytest.fail(f"{self.name} cannot settle what it owes: {owed}")
        self.end_turn()
        self.fleet.counts.update(turns=1, empty_turns=self.writes == writes)

    def settle_debts(self, owed):
        """Time stands still meanwhile, so no `settle` may be refused."""
        debts = [(name, row) for name in DEBTS for row in owed[name] if "settle" in row]
        for name, row in debts:
            try:
                self.settle_debt(name, row)
            except agora.Refusal as refusal:
                assert row is not debts[0][1], f"{row} was refused: {refusal.message}"
        return bool(debts)

    def settle_debt(self, name, row):
        if name == "to_answer" and self.rng.random() < 0.1:
            self.say("Not mine.", declines=[row["id"]])
        elif name == "to_vote":
            self.settle(row, choice=self.rng.choice([1, 2]))
        elif row["settle"]["operation"] == "fix":
            self.append(*self.fleet.fixes[row["id"]])
            self.settle(row)
        else:
            self.settle(row)

    def append(self, path, line):
        text, version = self.fleet.files.get(path, ("", 0))
        self.write("file-put", path=path, text=f"{text}{line}\n", expect_version=version)
        self.fleet.files[path] = f"{text}{line}\n", version + 1

    # ---- Tasks ----

    def find_task(self, owed):
        started = [row for row in owed["claims"] if "settle" in row]
        for row in started:
            self.write("claim", name=row["id"])
            self.fleet.judge.in_hand[f"claim:{row['id']}"] = self, self.fleet.now
        if started:
            row = self.rng.choice(started)
            return row["id"], row["text"], row.get("paths", [])
        for row in [row for row in owed["ready"] if "settle" in row][:1]:
            taken = self.settle(row)
            assert "name" in taken, f"{row} could not be taken: {taken}"
            self.leaves_work = False
            self.fleet.judge.in_hand[f"claim:{taken['name']}"] = self, self.fleet.now
            return taken["name"], taken["next_step"], taken.get("paths", [])
        return None

    def linger(self, name):
        """A turn that is alive keeps its task, though it writes nothing for longer than a TTL."""
        for _ in range(8):
            self.report(activity="working", quiet_seconds=0)
            self.wrote_at = self.fleet.now
            self.fleet.judge.in_hand[f"claim:{name}"] = self, self.fleet.now
            yield 200

    def work(self, owed):
        """Does one task, and returns whether its turn may go on."""
        if not (found := self.find_task(owed)):
            return False
        (name, step, paths), rng = found, self.rng
        twist = rng.choice(TWISTS) if step == "do" else "none"
        longest = LONGEST_TURN - 2 * self.fleet.grain
        if twist == "linger" and self.is_driven:
            yield from self.linger(name)
        else:
            yield longest if step == "toil" else rng.choice([100, self.fleet.some_seconds(longest)])
        if twist == "break" and self.is_driven:  # the hub gives it one more turn
            self.write("claim", name=name, next_step="finish")
            return False
        self.fleet.judge.in_hand.pop(f"claim:{name}", None)
        onward = {"name": name, "next_step": "finish", "deputy": self.someone()}
        if twist == "ask":
            sent = self.say("Well?", asks=[{"to": self.someone()}], private=rng.random() < 0.3)
            self.write("claim", **onward, after=sent["ask_ids"])
        elif twist == "vote":
            self.write("claim", **onward, after=[self.write("vote-open", **POLL)["vote_id"]])
        elif twist == "split":  # onto its own paths, which it must then give up
            part = {"name": f"{name}+", "next_step": "finish", "paths": paths}
            self.write("plan", tasks=[part])
            self.write("claim", **onward, after=[part["name"]])
        elif twist == "hand":
            self.write("claim", **onward, hand_to=self.someone())
        elif twist == "release":
            self.write("claim", **onward, status="released")
        else:
            if twist == "fix":
                path, line = self.fleet.fixes[f"fix-{name}"] = rng.choice("ab"), f"[{name}]"
                self.write("fix", name=f"fix-{name}", path=path, present=line)
            self.write("claim", name=name, status="done", result="written")
            self.fleet.finished.append((name, self.name, self.fleet.now))
        return True

    # ---- Commissions and tracks ----

    def lead(self, owed):
        for track in owed["phases"]:
            if "settle" in track:
                return self.settle(track)
        for commission in owed["commissions"]:
            if "settle" in commission:
                self.advance(commission)
                return True
        return False

    def advance(self, commission):
        """The fleet keeps the steps that are left, as a seat would in a file."""
        ref = commission["id"]
        if self.fleet.unheeded.pop(ref, None) and self.rng.random() < 0.7:
            return self.say("It will be shorter.")
        steps = self.fleet.steps[ref]
        if not steps:
            return self.settle(commission)
        label = f"{ref[4:]}-{len(steps)}"
        step = steps.pop()
        if step == "ask":
            self.say("Well?", asks=[{"to": [self.someone(), self.someone()]}])
        elif step == "ask-operator":
            self.say("May we?", asks=[{"to": "boss", "default": "Yes."}])
        elif step == "vote":
            self.write("vote-open", **POLL)
        elif step == "wide":
            names = [f"{label}.{number}" for number in range(4 * len(self.fleet.seats))]
            tasks = [{"name": name, "next_step": "toil", "commission": ref} for name in names]
            self.write("plan", tasks=tasks)
        else:
            if track := label if step == "phases" else None:
                holders = {"steward": self.name, "deputy": self.someone()}
                self.write("phase", track=track, current="v1", next="v2", **holders)
            self.write("plan", tasks=[t | {"commission": ref} for t in self.tasks(label, track)])

    def tasks(self, label, track):
        rng, tasks, favourite = self.rng, [], self.someone()
        for number in range(rng.randrange(2, 6)):
            earlier = [task["name"] for task in tasks]
            task = {"name": f"{label}.{number}", "next_step": "do", "priority": rng.randrange(3)}
            task["after"] = rng.sample(earlier, min(len(earlier), rng.randrange(3)))
            if track and rng.random() < 0.4:
                task["after"].append(f"phase:{track}=v1")
            task["owner"] = rng.choice([None, None, favourite, favourite, self.someone()])
            options = {"deputy": self.someone(), "track": track, "paths": [rng.choice("abc")]}
            tasks.append(task | {name: v for name, v in options.items() if rng.random() < 0.45})
        return tasks


class SeenTask(NamedTuple):
    """What `digest` says of a task of any kind that is not over."""

    seat: str | None
    offered_to: str | None
    deputy: str | None
    is_plain: bool
    waits: bool  # for other work, a check or a person
    is_finished: bool  # and awaits a verdict
    is_in_hand: bool  # it is plain, and holds its paths
    paths: list[str]


def is_waiting(task):
    """A track's `status` is its phase's."""
    return task.get("turn", task["status"]) in ("waiting", "parked", "checking", "halted")


def tasks_in(digest):
    board = digest["board"]
    rows = [*board["waiting"], *board["ready"], *board["under_way"], *digest["fixes"]]
    rows += [row for row in digest["commissions"] if row["status"] not in ("delivered", "closed")]
    rows += [row for row in digest["phases"] if row["turn"] not in ("done", "cancelled")]
    return {
        f"{row['kind']}:{row['name']}": SeenTask(
            seat=row["owner"],
            offered_to=row.get("offered_to"),
            deputy=row.get("deputy"),
            is_plain=row["kind"] == "claim",
            waits=is_waiting(row),
            is_finished=row["status"] in ("checking", "halted"),
            is_in_hand=row["kind"] == "claim" and row["status"] in ("active", "checking"),
            paths=row.get("paths", []),
        )
        for row in rows
    }


@dataclass
class Stall:
    since: float
    seat: SimulatedSeat | None = None  # the last living seat that had it, or was rung for it
    is_owner: bool = False
    is_over: bool = False  # unless that seat dies


class SimulationJudge:
    """Looks at the room whenever time is about to pass, and holds the hub to its promises."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.tasks = {}
        self.stalls = {}
        self.longest_stall = 0
        self.in_hand = {}  # by key: the seat that last wrote on it and means to go on, and when

    def look(self, digest):
        self.tasks = tasks_in(digest)
        self.check_paths()
        self.check_nobody_is_robbed()
        self.check_nothing_waits_in_vain()
        self.stalls = {key: stall for key in self.tasks if (stall := self.follow(key))}

    def note_turns(self, digest):
        """A living seat that is rung for a task ends its stall, even if the turn takes no time."""
        self.tasks = tasks_in(digest)
        self.stalls |= {key: stall for key in self.tasks if (stall := self.follow(key))}

    def check_paths(self):
        holders = {}
        for task in self.tasks.values():
            for path in task.paths if task.is_in_hand else ():
                assert holders.setdefault(path, task.seat) == task.seat, f"two seats hold {path}"

    def check_nobody_is_robbed(self):
        for key, (seat, wrote_at) in self.in_hand.items():
            if key in self.tasks and not seat.fate and self.fleet.now - wrote_at < CLAIM_TTL:
                assert self.tasks[key].seat == seat.name, f"{seat.name} lost {key}, though on time"

    def check_nothing_waits_in_vain(self):
        """The hub does not wait for a clock to tell it what it knows already."""
        seats = self.fleet.seats
        busy = {task.seat for task in self.tasks.values() if task.is_in_hand}
        for key, task in self.tasks.items():
            if task.seat in seats and not task.is_finished:
                assert task.seat in self.fleet.present, f"{task.seat} has gone, and has {key}"
            if name := task.offered_to:
                is_for_free_seat = task.is_plain and name != task.deputy
                assert not (is_for_free_seat and name in busy), (
                    f"{key} waits for {name}, who is busy"
                )
                assert seats[name].fate != "ignores its work", f"{name} has let {key} pass"

    def paths_on_offer(self):
        """To living seats. Another task with such a path waits, as it will once that is taken."""
        living = {name for name, seat in self.fleet.seats.items() if not seat.fate}
        offers = [task for task in self.tasks.values() if task.offered_to in living]
        return {path for task in offers for path in task.paths}

    def follow(self, key):
        """The stall of a task as it stands now, or None if it can have none."""
        task, now, seats = self.tasks[key], self.fleet.now, self.fleet.seats
        checked = {
            each.seat for each in self.tasks.values() if each.is_finished and each.is_in_hand
        }
        living = [seat for seat in seats.values() if not (seat.fate or seat.leaves_work)]
        free = [seat for seat in living if not (seat.turn or seat.name in checked)]
        if task.waits or (task.is_plain and (task.seat in checked or not (task.seat or free))):
            return None
        if not (task.seat or task.offered_to) and self.paths_on_offer().intersection(task.paths):
            return None
        stall = self.stalls.get(key) or Stall(now)
        named = seats.get(task.seat or task.offered_to)
        # A seat may take a task and die in one moment.
        if stall.seat and (stall.is_owner or stall.seat.name == task.seat):
            stall.since = max(stall.since, stall.seat.wrote_at)
        if stall.seat and stall.seat is not named:
            stall = Stall(now if stall.is_over and not stall.seat.fate else stall.since)
        if named and (not named.fate or (task.seat and stall.since == now)):
            stall.seat, stall.is_owner = named, bool(task.seat)
        stall.is_over = bool(named and not named.fate and named.turn)
        return stall

    def measure(self):
        """Time has passed, in which nothing changed."""
        for key, stall in self.stalls.items():
            if not stall.is_over:
                seconds = self.fleet.now - stall.since
                self.longest_stall = max(self.longest_stall, seconds)
                assert seconds <= LONGEST_STALL, f"{key} stalled {seconds} s: {self.tasks[key]}"


class SimulatedFleet:
    """In one seed of five nobody fails, in one a seat is slow for a while, and in the rest two
    die. Its time is the work clock's."""

    def __init__(self, data, seed):
        self.rng = rng = random.Random(seed)
        self.present = CREW.split()[: rng.choice([4, 4, 4, 5, 5, 8])]  # as far as the hub knows
        lasting = {"token_seconds": 86_400, "disk_reserve_bytes": 1}
        self.w = w = World(data, " ".join([*self.present, "boss"]), **lasting)
        driven_share = rng.choice([0, 0.5, 1, 1])
        self.seats = {
            name: SimulatedSeat(self, w.seats[name], rng.random() < driven_share)
            for name in self.present
        }
        self.judge = SimulationJudge(self)
        self.grain = rng.choice([100, 100, 50, 7])  # of all times; a coarse one makes them coincide
        self.now = 0
        self.trace, self.counts = [], Counter()
        # What seats would keep in files: the steps of commissions, and so on.
        self.steps, self.fixes, self.files, self.unheeded = {}, {}, {}, {}
        self.finished = []  # of each plain task: its name, its seat and the time
        self.being_checked = set()
        self.came_back = None  # the slow seat, and when
        is_checked = rng.random() < 0.3
        self.pass_rate = rng.choice([0.8, 0.8, 0.8, 0.4])  # the last makes some work halt
        w.steward.room_check(tasks=is_checked, deliveries=is_checked)
        self.agenda = [(0, self.commission)]
        happenings = self.commission, self.operator_asks, self.pause, self.restart
        happenings += (self.send_back, self.correct, *[self.run_out] * (driven_share == 1))
        for act in rng.sample(happenings, 3):
            self.plan(self.some_seconds(2000), act)
        self.has_ambush = False
        deaths = [self.kill, rng.choice([self.kill, self.lie_in_wait])]
        self.fails = {0: [], 1: [self.slow_down]}.get(seed % 5, deaths)
        first = self.some_seconds(500)
        for act in self.fails:
            self.plan(first + rng.choice([0, 0, self.some_seconds(1500)]), act)

    def some_seconds(self, most):
        return self.rng.randrange(0, most + 1, self.grain)

    def plan(self, seconds, act):
        self.agenda.append((self.now + seconds, act))
        self.agenda.sort(key=lambda entry: entry[0])

    def note(self, *words):
        self.trace.append((self.now, words))

    # ---- What happens to a fleet ----

    def commission(self, steps=None):
        steps = steps or self.rng.choices(STEPS, k=self.rng.randrange(1, 4))
        lead = self.rng.choice([None, *self.present])
        ref = self.w.boss.say("A job.", lead=lead)["message_id"]
        self.steps[ref] = steps
        self.counts["broadcasts"] += 1
        self.note("boss commissions", ref, *reversed(steps), "lead:", lead)

    def correct(self):
        if undelivered := [ref for ref in self.steps if f"commission:{ref}" in self.judge.tasks]:
            ref = self.rng.choice(undelivered)
            self.note("boss corrects", ref, self.w.boss.say("Shorter.", ref)["message_id"])
            self.unheeded[ref] = True
            self.counts["broadcasts"] += 1

    def send_back(self):
        done = [name for name, _, _ in self.finished] + list(self.steps)
        done = [
            ref for ref in done if not {f"commission:{ref}", f"claim:{ref}"} & {*self.judge.tasks}
        ]
        for ref in self.rng.sample(done, min(2, len(done))):
            self.give_verdict(ref, accept=False)

    def give_verdict(self, ref, accept):
        self.being_checked.discard(ref)
        try:
            self.w.boss.verdict(ref=ref, accept=accept, reason="So.")
            self.note("boss accepts" if accept else "boss sends back", ref)
        except agora.Refusal as refusal:  # as when a delivery waits for its tasks
            self.note("boss cannot judge", ref, refusal.message)

    def start_checks(self, digest):
        """As a fleet's checks do, or the owner."""
        rows = [row for column in digest["board"].values() for row in column]
        for row in rows + digest["commissions"]:
            ref = row["name"]
            if row["status"] in ("checking", "halted") and ref not in self.being_checked:
                self.being_checked.add(ref)
                accept = row["status"] == "halted" or self.rng.random() < self.pass_rate
                self.plan(100, partial(self.give_verdict, ref, accept))

    def operator_asks(self):
        silent = [name for name in self.present if self.seats[name].fate]
        to = self.rng.choice([*silent, *silent, self.rng.choice(self.present)])
        self.note("boss asks", to, self.w.boss.ask(to))

    def pause(self):
        self.note("the hub is paused and resumed")
        self.w.steward.pause()
        self.w.wait(3000, step=1500)
        self.w.steward.resume()

    def restart(self):
        self.note("the hub restarts")
        self.w.restart(down_for=self.rng.choice([0, 5000]))

    def run_out(self):
        """While the fleet's budget is spent, no seat can go on, so nothing passes."""
        self.note("the fleet's budget is spent, and raised")
        before = {key: task.seat for key, task in tasks_in(self.w.boss.digest()).items()}
        self.w.boss.seat_status(fleet={"state": "spent"})
        self.w.wait(self.rng.choice([11, 3000]), step=500)
        self.w.boss.seat_status(fleet={"state": "running"})
        after = {key: task.seat for key, task in tasks_in(self.w.boss.digest()).items()}
        assert before == after
        self.judge.stalls.clear()  # clocks begin anew

    def choose_victim(self):
        """Most often a seat that the others depend on, or that stands in for a dead one."""
        needed = []
        for task in self.judge.tasks.values():
            needed += [task.seat, task.offered_to]
            if task.seat and self.seats[task.seat].fate:
                needed += [task.deputy] * 10
        living = [seat for seat in self.seats.values() if not seat.fate]
        weights = [1 + 10 * needed.count(seat.name) for seat in living]
        return self.rng.choices(living, weights)[0]

    def lie_in_wait(self):
        self.has_ambush = True

    def ambushes(self, seat):
        """The worst second death: of the first seat that is rung once a task has long stalled."""
        stalls = [stall for stall in self.judge.stalls.values() if not stall.is_over]
        if self.has_ambush and any(self.now - stall.since >= LONGEST_TURN for stall in stalls):
            self.has_ambush = False
            self.kill(seat)
        return bool(seat.fate)

    def kill(self, victim=None):
        victim = victim or self.choose_victim()
        fates = 2 * UNSEEN_FATES + SEEN_FATES + DRIVEN_FATES * victim.is_driven
        victim.fate, victim.turn = self.rng.choice(fates), None
        self.counts["deaths"] += 1
        self.note(victim.name, "DIES and", victim.fate)
        if victim.fate == "leaves":
            victim.caller.leave()
        elif victim.fate == "is revoked":
            self.w.steward.revoke(fellow_id=victim.name)
        elif victim.fate == "has no budget":
            victim.caller.seat_status(activity="stopped")
        elif victim.fate == "keeps failing":
            victim.report(activity="failing")
        elif victim.fate == "writes once more":  # so that its next lapse does not show it silent
            self.plan(self.some_seconds(1100), partial(victim.say, "Last words."))
        if victim.fate in SEEN_FATES:
            self.present.remove(victim.name)

    def slow_down(self):
        victim = self.choose_victim()
        victim.fate, victim.turn = "is slow", None
        self.note(victim.name, "IS SLOW")
        self.plan(1300 + self.some_seconds(1500), partial(self.come_back, victim))

    def come_back(self, seat):
        """There is then more to do than the others can."""
        seat.fate = None
        seat.report(activity="waiting")
        self.came_back = seat.name, self.now
        self.judge.in_hand = {k: v for k, v in self.judge.in_hand.items() if v[0] is not seat}
        self.note(seat.name, "IS BACK")
        others = [name for name in self.present if name != seat.name]
        ref = self.w.boss.say("A large job.", lead=self.rng.choice(others))["message_id"]
        self.steps[ref] = ["wide"]

    # ---- The run ----

    def step(self):
        """All that happens at this moment."""
        while self.agenda and self.agenda[0][0] <= self.now:
            self.agenda.pop(0)[1]()
        seats = list(self.seats.values())
        self.rng.shuffle(seats)
        for _ in range(100):
            for seat in seats:
                if seat.turn and seat.deaf_until <= self.now:
                    seat.go_on()
            deaths = self.counts["deaths"]
            while any(seat.haunt() for seat in seats):
                assert max(seat.idle_turns for seat in seats) < 60, "turns are burnt in a loop"
            for seat in seats:
                if not (seat.turn or seat.fate):
                    seat.listen()
            is_due = any(seat.turn and seat.deaf_until <= self.now for seat in seats)
            if is_due:
                self.judge.note_turns(self.w.boss.digest())
            elif self.counts["deaths"] == deaths:
                break
        else:
            pytest.fail("the seats wake each other without end")
        self.digest = self.w.boss.digest()
        self.judge.look(self.digest)
        self.start_checks(self.digest)

    def pass_time(self, until):
        """Or less, if one of the hub's deadlines comes first."""
        round_seconds = DISCOVERY["collaboration"]["limits"]["sweep_seconds"]
        is_deadline = False
        while self.now < until and not is_deadline:
            rest = self.w.hub.tend()
            is_deadline = rest < round_seconds
            seconds = min(rest if is_deadline else round_seconds - 1, until - self.now)
            self.w.clock.advance(seconds)
            self.now += seconds

    def run(self):
        while self.now < 40_000:
            self.step()
            moments = [seat.deaf_until for seat in self.seats.values() if seat.turn]
            moments += [at for at, _ in self.agenda]
            asks = [ask for ask in self.digest["open_asks"] if ask["from"] == "boss"]
            if not (moments or self.judge.tasks or asks):
                return self.check_outcome()
            self.pass_time(min(moments, default=self.now + 2000))
            self.judge.measure()
        pytest.fail(f"work is left: {self.judge.tasks} {self.digest['open_asks']}")

    def check_outcome(self):
        assert {each["status"] for each in self.digest["commissions"]} == {"delivered"}
        if self.came_back:
            name, since = self.came_back
            has_worked = any(by == name and at > since for _, by, at in self.finished)
            assert has_worked, f"{name} never worked again"
        if not self.fails:
            spare = self.counts["broadcasts"] * len(self.seats) + self.counts["turns"] / 5
            assert self.counts["empty_turns"] <= spare, self.counts
        return self.counts, self.judge.longest_stall


def simulate(seed):
    """Returns counts of turns, and the longest stall in seconds."""
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None  # nothing here tests durability
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        fleet = SimulatedFleet(Path(folder, "data"), seed)
        with closing(fleet.w):
            try:
                return fleet.run()
            except BaseException:
                for moment, words in fleet.trace[-400:]:
                    print(f"{moment:7.0f}", *words)
                print(f"The simulator failed {fleet.now} s in: AGORA_SEEDS={seed}:{seed + 1}")
                raise


def test_no_stall_whichever_two_seats_die(capsys):
    seeds = range(*map(int, os.environ.get("AGORA_SEEDS", "0:150" if LONG else "0:10").split(":")))
    counts, stalls = zip(*map(simulate, seeds), strict=True)
    assert capsys.readouterr().err == ""  # no alarm failed
    print(f"{len(seeds)} seeds: longest stall {max(stalls)} s, {dict(sum(counts, Counter()))}")


# ==== The guide ===================================================================================


def test_the_guide_teaches_the_plan_commissions_and_defaults_in_under_8_kb():
    guide = agora._guide(agora._Limits())
    assert len(guide.encode()) < 8000 and "$" not in guide
    for word in "plan:", "take:", "`result`", "cancelled", "commission", "`default`", "`inbox`":
        assert word in guide
    for word in "AGORA_SEAT", "--text-file", "verdict:", "`checking`", "A tie", "correction":
        assert word in guide


def test_the_guides_examples_run_as_written(make, run):
    w = make("ann owner", served=True)
    w.steward.delegate(fellow_id="ann", powers=["ruling"])
    w.ann.put("teh", "a.md")
    w.ann.plan(tasks=[task("draft")])
    finish(w.ann)
    examples = re.findall(r"^  agora.py (.*)", agora._guide(agora._Limits()), re.M)
    assert len(examples) == 6
    for example in examples:
        run(*shlex.split(example), "--seat", w.seat_file("ann"))


def test_the_guide_states_this_hubs_limits_by_every_route(make, run):
    w = make(served=True, claim_ttl_seconds=420, ask_due_seconds=45, message_utf8_bytes=777)
    for guide in (
        fetch(w.port, "GET", "/agora-client-guide.txt")[2].decode(),
        run("guide", "--seat", w.seat_file("ann")),
        run("guide", "--data", w.data),
    ):
        assert "after 7 minutes" in guide and "for 45 seconds" in guide and "777 bytes" in guide
        assert "20 minutes" not in guide
    assert "These are the default limits" in run("guide", "--data", w.data.parent / "none")


# ==== The line to a hub ===========================================================================


class Proxy:
    """Forwards to a hub on loopback. `cut(chunk, outward)` says whether to drop the connection."""

    def __init__(self, port, cut=lambda chunk, outward: False):
        self.target, self.cut = port, cut
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self.target))
                for ends in (near, far, True), (far, near, False):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, outward):
        with source, suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while (chunk := source.recv(65536)) and not self.cut(chunk, outward):
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with self.listener, suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)


class WebProxyHandler(BaseHTTPRequestHandler):
    """Takes every request to the one hub on loopback, or answers with the server's `page`."""

    def log_message(self, *words):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        bearer = self.headers["Authorization"].removeprefix("Bearer").strip()
        path = re.sub(r"^http://[^/]+", "", self.path)
        status, *_, reply = self.server.page or fetch(
            self.server.hub_port, self.command, path, body or None, bearer
        )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply)

    def do_POST(self):
        self.do_GET()

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.send_response(self.server.page[0] if self.server.page else 200)
        self.end_headers()
        with socket.create_connection(("127.0.0.1", self.server.hub_port)) as far:
            other = {far: self.connection, self.connection: far}
            with suppress(OSError):
                while chunk := (source := select.select(other, [], [])[0][0]).recv(65536):
                    other[source].sendall(chunk)


@contextmanager
def web_proxy(hub_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), WebProxyHandler) as proxy:
        proxy.hub_port, proxy.seen, proxy.page = hub_port, [], None
        proxy.address = f"127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, in an environment that names no proxy."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(agora, "_RETRY_PAUSES", (0,))
    return monkeypatch.setenv


def amend_seat_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


def private_certificate(folder, name, signer=None):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    words = [*command.split(), "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    if signer:
        words += ["-CA", signer["tls_cert"], "-CAkey", signer["tls_key"]]
    if subprocess.run([*words, "-out", cert, "-keyout", key], capture_output=True).returncode:
        pytest.skip("needs OpenSSL 3")
    return {"tls_cert": cert, "tls_key": key}


@pytest.mark.parametrize(
    "variables, url, proxy",
    [
        ("http_proxy=p:1 https_proxy=s:2", "http://hub.test", "p:1"),
        ("HTTP_PROXY=p:1 HTTPS_PROXY=s:2", "https://hub.test:8470", "s:2"),
        ("ALL_PROXY=a:3", "https://hub.test", "a:3"),
        ("https_proxy=s:2 no_proxy=other,.test", "https://hub.test:8470", ""),
        ("https_proxy=s:2 NO_PROXY=*", "https://hub.test", ""),
        ("http_proxy=p:1", "http://127.0.0.1:8470", ""),
        ("http_proxy=p:1", "http://LocalHost:8470", ""),
        ("all_proxy=p:1", "http://[::1]:8470", ""),
    ],
)
def test_the_usual_variables_choose_a_proxy_but_never_for_loopback(
    environment, variables, url, proxy
):
    for variable in variables.split():
        environment(*variable.split("="))
    assert agora._proxy_for({"url": url}) == proxy
    assert agora._proxy_for({"url": url, "proxy": "asked:4"}) == "asked:4"
    assert agora._proxy_for({"url": url, "proxy": ""}) == ""


def test_a_seat_goes_through_a_proxy_and_the_steward_never_does(web, run, environment, monkeypatch):
    with web_proxy(web.port) as proxy:
        environment("http_proxy", f"http://me:p%40ss@{proxy.address}")
        run("owed", "--seat", web.seat_file("ann"))
        monkeypatch.setattr(agora, "_LOOPBACK_HOST", re.compile(""))  # as on a public address
        run("overview", "--data", web.data)
        assert proxy.seen == []
        assert "lab#1" in run(
            "send", "--seat", web.seat_file("bob", "http://hub.test"), "--text", 1
        )
    credentials = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert (f"http://hub.test{SEAT}send", credentials) in proxy.seen


def test_tls_goes_through_a_proxys_tunnel(tmp_path, run, environment):
    tls, data = private_certificate(tmp_path, "hub.test"), ["--data", tmp_path / "data"]
    with agora.serve(data[1], port=0, **tls) as server, web_proxy(server.port) as proxy:
        environment("HTTPS_PROXY", f"http://me:secret@{proxy.address}")
        far = ["--url", "https://hub.test", "--ca", tls["tls_cert"]]
        run("admit", "ann", "--rooms", "lab", "--consent", *far, *data)
        assert "Nothing is owed" in run("owed", "--seat", "ann", *data)
        assert proxy.seen[0][0] == "hub.test:443"
        proxy.page = 407, b""
        refusal = run("owed", "--seat", "ann", *data, ok=False)
    assert "407" in refusal and proxy.address in refusal and "secret" not in refusal


@pytest.mark.parametrize("proxy", ["socks5://me:secret@127.0.0.1:1", "me:secret/@127.0.0.1:1"])
def test_a_proxy_that_cannot_be_used_is_refused_without_its_password(web, run, proxy):
    refusal = run("owed", "--seat", amend_seat_file(web.seat_file("ann"), proxy=proxy), ok=False)
    assert "http://HOST:PORT" in refusal and "secret" not in refusal


@pytest.mark.parametrize(
    "status, body, fate_of_a_send",
    [
        (502, b"<h1>Bad Gateway</h1>", "send_unknown"),
        (504, b'{"error": "timeout"}', "send_unknown"),
        (200, b"<html>Sign in</html>", "send_unknown"),
        (407, b"", "unreachable"),
        (413, b'{"error": {"code": 413, "message": "large"}}', "unreachable"),
        (301, b"[]", "unreachable"),
    ],
)
def test_what_a_proxy_answers_keeps_its_status(web, environment, status, body, fate_of_a_send):
    with web_proxy(web.port) as proxy:
        with agora.Client(amend_seat_file(web.seat_file("ann"), proxy=proxy.address)) as client:
            client.call("owed")
            proxy.page = status, body
            with refused("unreachable", f"HTTP {status}") as caught:
                client.call("owed")
            assert caught.value.details == {"http_status": status}
            with refused(fate_of_a_send, f"HTTP {status}"):
                client.call("send", room_id="lab", text="x")


def test_a_tls_failure_names_its_cause_and_ca_mends_it_on_a_strict_python(
    tmp_path, run, environment, monkeypatch
):
    def strict_context(lenient=ssl.create_default_context, **options):
        context = lenient(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # as Python 3.13 sets it
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    authority = private_certificate(tmp_path, "authority")  # which lacks the extension keyUsage
    tls = private_certificate(tmp_path, "localhost", authority)
    data = ["--data", tmp_path / "data"]
    with agora.serve(data[1], port=0, **tls) as server:
        admit = ["admit", "ann", "--rooms", "lab", "--consent", *data]
        admit += ["--url", f"https://localhost:{server.port}"]
        run(*admit)
        refusal = run("owed", "--seat", "ann", *data, ok=False)
        assert "CERTIFICATE_VERIFY_FAILED" in refusal and "--ca" in refusal
        for trusted in authority, tls:
            run(*admit, "--ca", trusted["tls_cert"])
            assert "Nothing is owed" in run("owed", "--seat", "ann", *data)


def test_a_seat_file_as_people_save_it(web, run):
    path = web.seat_file("ann")
    clean = json.dumps(json.loads(path.read_text()), indent=2)
    for content in clean.replace("\n", "\r\n").encode("utf-8-sig"), clean.encode("utf-16"):
        path.write_bytes(content)
        assert "Nothing is owed" in run("owed", "--seat", path)
    faults = {clean[:-1]: "mend its JSON", "{}": "lacks", clean.replace("http:", ""): "URL"}
    for content, cause in faults.items():
        path.write_text(content)
        assert cause in run("owed", "--seat", path, ok=False)


def test_a_huge_seat_file_is_refused_at_a_stated_size(run, tmp_path):
    with (path := tmp_path / "ann.json").open("wb") as file:
        file.truncate(2**21)
    assert "is over 1048576 bytes" in run("owed", "--seat", path, ok=False)


# ==== What a seat remembers =======================================================================


@pytest.fixture
def ann(web):
    with agora.Client(web.seat_file("ann")) as client:
        yield client


def texts_of(events):
    return [event["text"] for event in events if "message_id" in event]


FIRST_STATE = """
  CREATE TABLE memo (name TEXT PRIMARY KEY, value TEXT);
  CREATE TABLE outbox (message TEXT PRIMARY KEY, key TEXT, busy_until REAL, fate TEXT);"""
RELEASED_STATES = {
    "1.0.0": f"""{FIRST_STATE}
      CREATE TABLE seen (event_id TEXT PRIMARY KEY) WITHOUT ROWID;
      INSERT INTO seen VALUES (zeroblob(2000000))""",
    "1.1.0 and 1.2.0": f"""{FIRST_STATE}
      CREATE TABLE long_results (id INTEGER PRIMARY KEY, form TEXT, result TEXT);
      CREATE TABLE copies (local TEXT UNIQUE, room_id TEXT, path TEXT, version INT, sha256 TEXT);
      PRAGMA user_version = 1""",
}


@pytest.mark.parametrize("release", RELEASED_STATES)
def test_the_state_of_each_release_opens_whole(web, release):
    web.bob.say("read before", mentions=["ann"])
    cursor = json.dumps(web.ann.events()["next_cursor"])
    web.bob.say("unread", mentions=["ann"])
    unsure = {"room_id": "lab", "text": "unsure"}
    web.ann.send(**unsure, idempotency_key="old-key")
    memos = {"events": cursor, "driver": '{"turns": [1]}'}
    if release != "1.0.0":
        memos |= {"inbox": cursor, "seen": '{"0123abcd lab": 1}'}
    state = web.seat_file("ann").with_suffix(".state")
    with closing(sqlite3.connect(state)) as db, db:
        db.executescript(RELEASED_STATES[release])
        db.executemany("INSERT INTO memo VALUES (?, ?)", memos.items())
        db.execute("INSERT INTO outbox VALUES (?, 'old-key', 0, NULL)", [json.dumps(unsure)])
    with agora.Client(web.seat_file("ann")) as client:
        reply = client.call("events")
        assert texts_of(client.call("inbox")["for_you"]) == ["unread"]
        assert client.call("send", text="new")["message_id"] == "lab#4"
        assert client._session.recall("driver") == {"turns": [1]}
    assert texts_of(reply["events"]) == ["unread", "unsure"]
    assert reply["outbox"][0]["receipt"]["message_id"] == "lab#3"
    assert not state.exists() and (state.with_suffix(".home") / "state").stat().st_size < 100_000


@posix_only
@pytest.mark.parametrize("name", ["state", "renewing", "sending"])
def test_a_link_in_a_seats_home_is_never_followed(web, as_ann, tmp_path, name):
    (home := web.seat_file("ann").with_suffix(".home")).mkdir()
    (home / name).symlink_to(tmp_path / "elsewhere")
    assert "not a plain file" in as_ann("send", "--text", "x", ok=False)
    assert not (tmp_path / "elsewhere").exists()


def test_reading_does_not_make_the_state_grow(web, ann):
    def size_after(messages):
        for _ in range(messages):
            web.bob.say("x")
        while ann.call("events")["has_more"]:
            pass
        return sum(map(len, ann._session.state.db.iterdump()))

    before = size_after(1)
    assert size_after(150) < before + 50


def test_every_table_of_the_state_is_bounded(ann, monkeypatch):
    monkeypatch.setattr(agora, "_MOST_COPIES", 3)
    monkeypatch.setattr(agora, "_MOST_UNSURE_SENDS", 3)
    state = ann._session.state
    for number in range(10):
        last = state.add_long_result("json", number)
        state.add_copy(agora._Copy(f"/{number}", "lab", "a.md", number, ""))
    assert [state.long_result("json", last - back) is None for back in (7, 8)] == [False, True]
    assert [copy.version for copy in state.copies()] == [9, 8, 7]
    with refused("busy", "3 earlier sends"):
        for number in range(4):
            state.enter_outbox(str(number))


# ==== The client ==================================================================================


def in_parallel(seat_file, processes, operation, **fields):
    """Clients share nothing but their files, so threads stand in for processes."""
    start = threading.Barrier(processes)

    def call(_):
        with agora.Client(seat_file) as client:
            start.wait()
            return client.call(operation, **fields)

    with ThreadPoolExecutor(processes) as pool:
        return list(pool.map(call, range(processes)))


def test_the_client_obeys_retry_after_within_its_patience(make, monkeypatch):
    w, slept = make(served=True, sends_per_minute_fellow=1), []
    with agora.Client(w.seat_file("ann")) as client:
        monkeypatch.setattr(
            client._session.cancelled, "wait", lambda s: slept.append(s) or w.clock.advance(s)
        )
        client.call("send", room_id="lab", text="1")
        with refused("rate_limited"):
            client.call("send", room_id="lab", text="2")
        w.clock.advance(45)
        assert client.call("send", room_id="lab", text="3")["message_id"] == "lab#2"
    assert slept == [15]


def test_the_client_joins_renews_keeps_its_place_and_stops_on_a_dead_lease(web):
    web.admit("dan", join=False)
    web.steward.room_create(room_id="den")
    with agora.Client(web.seat_file("dan")) as client:
        client.call("send", room_id="lab", text="same")
        web.clock.advance(601)
        client.call("send", room_id="lab", text="same")
        web.restart()
        assert [len(client.call("events")["events"]) for _ in range(2)] == [2, 0]
        web.steward.extend(fellow_id="dan", rooms=["den"])
        client.call("send", room_id="den", text="a room that was added later")
        web.boss.room_open(room_id="side", invite=["dan"])
        web.boss.say("before dan looked", room_id="side")
        assert "before dan looked" in texts_of(client.call("events")["events"])
        client.call("leave", room_id="lab")
        web.clock.advance(601)
        with refused("not_joined"):
            client.call("send", room_id="lab", text="x")
        web.steward.revoke(fellow_id="dan")
        with refused("lease_invalid", "admit"):
            client.call("owed")


def test_a_lease_that_ran_out_points_to_extend(web, ann):
    ann.call("owed")
    web.clock.advance(8 * 86_400)
    with refused("lease_invalid", "extend"):
        ann.call("owed")
    web.steward.extend(fellow_id="ann")
    assert ann.call("owed")["to_answer"] == []


def test_48_calls_at_once_after_a_restart_all_succeed_on_one_token(web, ann, monkeypatch):
    def counted_connect(*words, connect=agora._Session._connect):
        connects.append(words)
        return connect(*words)

    connects = []
    ann.call("owed")
    web.restart()
    monkeypatch.setattr(agora._Session, "_connect", counted_connect)
    assert [reply["files"] for reply in in_parallel(ann._session.path, 48, "files")] == [[]] * 48
    assert len(connects) == 1


def test_a_room_that_cannot_be_joined_names_what_is_in_the_way(web):
    web.admit("dan", join=False)
    web.bob.say("the last that fits")
    web.restart(events=1)
    with agora.Client(web.seat_file("dan")) as client:
        with refused("full", "events"):
            client.call("send", room_id="lab", text="x")
        assert texts_of(client.call("history")["events"]) == ["the last that fits"]


def test_the_room_comes_from_an_id_or_is_the_only_one_and_is_never_guessed(web, ann):
    assert ann.call("send", text="my only room")["message_id"] == "lab#1"
    assert ann.call("claim", name="bug #7", next_step="x")["name"] == "bug #7"
    assert ann.call("claim", name="b", next_step="x", after=["bug #7"])["name"] == "b"
    with refused("invalid", "room_id"):
        ann.call("leave")
    web.boss.room_open(room_id="den", invite=["ann"])
    ask = web.boss.ask("ann", room_id="den")
    assert ann.call("send", text="Yes.", data={"answers": [ask]})["message_id"] == "den#2"
    assert ann.call("send", text="More.", reply_to="LAB#1")["message_id"] == "lab#2"
    assert len(ann.call("history", thread_id="lab#1")["events"]) == 2
    for fields in {"text": "as in lab#1"}, {"reply_to": "lab#1", "data": {"resolves": ["den#1"]}}:
        with refused("invalid", "room_id", "den, lab"):
            ann.call("send", **fields)
    web.boss.room_close(room_id="den")
    assert ann.call("digest")["room_id"] == "lab"


@pytest.fixture
def flaky(web, monkeypatch):
    """ann's client, behind a proxy that loses whatever holds the bytes in `proxy.lose`."""
    monkeypatch.setattr(agora, "_RETRY_PAUSES", (0,))
    with closing(Proxy(web.port, lambda chunk, _: proxy.lose in chunk)) as proxy:
        proxy.lose = b"\0"
        with agora.Client(web.seat_file("ann", proxy.url)) as client:
            yield client, proxy


@pytest.mark.parametrize("lose, outcome", [(b"lab#1", "ACCEPTED"), (b"once", "NOT_ACCEPTED")])
@pytest.mark.parametrize("next_call", ["send", "owed"])
def test_a_lost_request_or_reply_gives_one_message(web, flaky, lose, outcome, next_call):
    client, proxy = flaky
    proxy.lose = lose
    with refused("send_unknown"):
        client.call("send", room_id="lab", text="once")
    proxy.lose = b"\0"
    with agora.Client(client._session.path) as other_process:
        if next_call == "owed":
            assert [fate["outcome"] for fate in other_process.call("owed")["outbox"]] == [outcome]
        if next_call == "send" or outcome == "NOT_ACCEPTED":
            assert other_process.call("send", room_id="lab", text="once")["message_id"] == "lab#1"
    assert "outbox" not in client.call("owed") and len(web.bob.read()) == 1


def test_an_entry_that_cannot_be_resolved_is_reported_once(web, flaky):
    client, proxy = flaky
    proxy.lose = b"lab#1"
    with refused("send_unknown"):
        client.call("send", room_id="lab", text="once")
    proxy.lose = b"\0"
    web.boss.remove(fellow_id="ann")
    assert client.call("owed")["outbox"][0]["outcome"] == "UNRESOLVABLE"
    assert "outbox" not in client.call("owed")


def test_sends_of_the_same_text_at_once_are_as_many_messages(web, ann):
    receipts = [r for _ in range(5) for r in in_parallel(ann._session.path, 4, "send", text="same")]
    assert len({receipt["message_id"] for receipt in receipts}) == 20 == len(web.bob.read())


def test_a_sender_that_is_killed_before_its_receipt_and_run_again_posts_once(web, run):
    def kill_at_the_receipt(chunk, outward):
        if b"lab#1" in chunk and sender.poll() is None:
            sender.kill()
            return sender.wait() is not None

    with closing(Proxy(web.port, kill_at_the_receipt)) as proxy:
        words = ["send", "--seat", web.seat_file("ann", proxy.url), "--text", "once"]
        with subprocess.Popen([*PROGRAM, *words], cwd=ROOT) as sender:
            assert sender.wait(30) != 0
        assert "lab#1" in run(*words)
    assert len(web.bob.read()) == 1


def test_a_send_that_surely_failed_is_not_called_unknown(web, ann):
    ann.call("owed")
    web.restart()  # which leaves the client a dead connection
    with refused("out_of_scope"):
        ann.call("send", room_id="lba", text="x")
    web.close()
    with refused("unreachable"):
        ann.call("send", room_id="lab", text="x")
    web.start()
    assert "outbox" not in ann.call("owed")


def test_a_cancelled_send_and_its_repeat_give_one_message(ann):
    ann._session.cancelled.set()
    ann._session.fetch("send", {"room_id": "lab", "text": "once"})
    ann._session.cancelled.clear()
    assert ann.call("send", room_id="lab", text="once")["message_id"] == "lab#1"


def test_a_send_over_this_hubs_limit_is_refused_and_leaves_nothing_in_the_outbox(make):
    w = make(served=True, message_utf8_bytes=9000)
    with agora.Client(w.seat_file("ann")) as client:
        client.call("send", text="x" * 9000)
        for fields, limit in (
            ({"text": "x" * 12_000_000}, "request_bytes"),
            ({"text": "x" * 9001}, "message_utf8_bytes"),
            ({"data": {"track": "x" * 9000}}, "track"),
        ):
            with refused("invalid", limit):
                client.call("send", **fields)
        assert "outbox" not in client.call("owed")


def test_the_cursor_never_passes_a_room_that_cannot_be_joined_yet(web, ann):
    ann.call("events")
    web.steward.room_create(room_id="den")
    web.steward.extend(rooms=["den"])
    web.bob.join(room_id="den")
    web.bob.say("in the den", room_id="den")
    web.bob.say("in the lab")
    web.steward.pause()
    with refused("not_joined", "paused", "`inbox`"):
        ann.call("events")
    assert texts_of(ann.call("inbox")["recent"]) == ["in the den", "in the lab"]
    web.steward.resume()
    assert texts_of(ann.call("events")["events"]) == ["in the den", "in the lab"]


def test_after_a_restore_the_gap_is_told_and_nothing_is_read_twice(tmp_path, run):
    def at(*words):
        return run(*words, "--data", tmp_path / "data")

    def read():
        return json.loads(at("events", "--seat", "ann", "--limit", 1, "--json"))

    agora.serve(tmp_path / "data", port=0).close()
    admit = ["admit", "ann", "--rooms", "lab", "--consent"]
    at(*admit)
    for text in "read", "read too", "unread":
        at("send", "--seat", "ann", "--text", text)
    assert [texts_of(read()["events"]) for _ in range(2)] == [["read"], ["read too"]]
    at("backup", tmp_path / "copy.db")
    at("restore", tmp_path / "copy.db")
    at(*admit)
    pages = [read() for _ in range(3)]
    assert [texts_of(page["events"]) for page in pages] == [[], [], ["unread"]]
    assert ["gap" in page for page in pages] == [True, False, False]


@pytest.mark.parametrize("operation, listed", [("inbox", "for_you"), ("events", "events")])
def test_what_a_failed_or_lost_turn_read_is_unread_again(web, ann, operation, listed):
    def turn(well):
        ann._session.begin_turn()
        reads = [texts_of(ann.call(operation)[listed]) for _ in range(2)]
        if well is not None:
            ann._session.end_turn(well)
        return reads

    web.bob.say("for ann", mentions=["ann"])
    assert [turn(well) for well in (False, None, True)] == [[["for ann"], []]] * 3
    assert turn(True) == [[], []]


def test_only_the_seats_own_calls_count_as_looking(ann):
    ann._session.request("owed", {})
    ann._session.news()
    assert ann._session.recall("look") is None
    ann.call("owed")
    assert ann._session.recall("look")


def test_news_is_ids_told_once_and_eats_no_mail(web, ann):
    assert ann._session.news() == ""
    web.bob.ask("ann", "SECRET WORDS")
    web.bob.claim(name="SECRET NAME", next_step="x")
    web.bob.claim(name="SECRET NAME", next_step="x", hand_to="ann")
    news = ann._session.news()
    assert "ask lab#1.1" in news and "SECRET" not in news and ann._session.news() == ""
    web.bob.say("already read", mentions=["ann"])
    assert texts_of(ann.call("inbox")["for_you"]) == ["already read"]
    assert ann._session.news() == ""
    web.steward.pause()  # which changes the shape of a cursor of `wake`
    assert [ann._session.news(), ann._session.news()] == ["", ""]
    web.close()
    assert ann._session.news() == ""


def test_news_leaves_the_seat_its_polls(make):
    w = make(served=True, polls_per_minute_fellow=30)
    with agora.Client(w.seat_file("ann"), patience=0) as client:
        for _ in range(40):
            client._session.news()
        assert client.call("events")["events"] == []


# ==== Text for people and models ==================================================================


@pytest.fixture
def at(web, run):
    """The command line, on the served hub's data directory."""
    return lambda *words, **options: run(*words, "--data", web.data, **options)


@pytest.fixture
def as_ann(web, run):
    seat_file = web.seat_file("ann")
    return lambda *words, **options: run(*words, "--seat", seat_file, **options)


def commands_in(printed, label):
    """The words of each command to paste that stands under this label."""
    lines = re.findall(rf"^ *{label}: agora (.*)$", printed, re.M)
    return [shlex.split(line) for line in lines]


def test_other_seats_text_cannot_pass_for_ours_in_a_terminal_or_an_export(web, at):
    evil = "hi\x1b[2J\x9b\u202e\rFAKE\nFAKE\u2028FAKE\n```\n# FAKE <script>"
    web.ann.say(evil, asks=[{"to": "bob", "text": evil, "due_seconds": 1}])
    web.ann.say("between us", mentions=["bob"], private=True)
    web.boss.say(evil)
    web.ann.claim(name="x", next_step=evil)
    web.ann.claim(name="x", status="released")
    web.ann.plan(tasks=[{"name": "y", "next_step": evil}])
    web.ann.claim(name="z", next_step=evil)
    web.ann.claim(name="z", status="done", result=evil)
    web.ann.vote_open(topic=evil, options=["a", "b"])
    value = {evil: [evil, {evil: evil}], "events": [1], "text": [1]}
    web.ann.store(key="k", value=value, expect_version=0)
    web.ann.put(evil, summary=evil)
    web.ann.seat_status(activity="failing", detail="\x1b[2J FAKE")
    web.bob.report(message_id="lab#1", reason=evil)
    web.wait(700)
    seat = ["--seat", web.seat_file("bob")]
    reads = [[name, *seat] for name in "inbox events owed digest rows files participants".split()]
    reads += [["overview"], ["file", "--path", "doc.md"], ["export", "lab"]]
    for words in reads:
        printed = at(*words)
        assert not re.search(r"[\x1b\x9b\u202e\u2028\r]", printed)
        lines = [line for line in printed.splitlines() if "FAKE" in line]
        assert lines and all(line.startswith("  ") for line in lines), words
    assert "between us" not in printed and "between us" in at("export", "lab", "--private")


def test_the_commands_that_owed_prints_settle_it(web, as_ann, run):
    web.bob.ask("ann", "Is part 2\nsound?" + " Really?" * 50)
    web.boss.ask("ann", "How far along?")
    web.cat.say("It is.", answers=[web.ann.ask("cat")])
    web.bob.vote_open(topic="Which colour?", options=["Red", "Blue"])
    printed = as_ann("owed")
    assert (
        re.findall(r"^  id: (lab#[\d.]+)", printed, re.M) == "lab#2.1 lab#1.1 lab#5 lab#4".split()
    )
    for words in commands_in(printed, "settle"):
        run(*(word.replace("NUMBER", "2") for word in words))
    assert "Nothing is owed" in as_ann("owed")


@posix_only
def test_a_pasted_command_carries_any_name_through_a_shell(web, as_ann, run):
    names = ["--seat", "it's $(echo x) `y`; z", "a,b", '["a"]', "a  b"]
    for name in names:
        web.ann.claim(name=name, next_step="x")
    for line in re.findall(r"settle: agora (.*)", as_ann("owed")):
        echo = subprocess.run(f"printf '%s\\n' {line}", shell=True, capture_output=True, text=True)
        run(*echo.stdout.splitlines())
    assert statuses(web.bob) == dict.fromkeys(names, "done")


def test_inbox_takes_a_newcomer_to_its_message_in_one_call(web, as_ann):
    for number in range(60):
        web.bob.say(f"chatter {number}")
    web.bob.say("Ann, look.", mentions=["ann"])
    head, for_you, recent = re.split("for_you:|recent:", as_ann("inbox"))
    assert "  | Ann, look." in for_you
    assert "  | chatter 59" in recent
    assert "omitted: 50" in head
    again = as_ann("inbox")
    assert "for_you" not in again
    assert "Ending the turn" in again


def test_rooms_marks_those_that_are_closed_or_left(web, as_ann):
    web.boss.room_open(room_id="den", invite=["ann"])
    web.boss.room_close(room_id="den")
    web.ann.leave()
    lab, den = as_ann("rooms").splitlines()[1:3]
    assert "left: true" in lab
    assert "closed: true" in den


def test_a_reader_is_spared_plumbing_but_a_stored_value_is_shown_as_it_is(web, ann):
    value = {"at": "", "sha256": 0, "settle": None, "kind": "message"}
    web.bob.store(key="k", value=value, expect_version=0)
    web.bob.say("Hello.")
    assert read_as_json(ann, "rows")[0]["rows"][0]["value"] == value
    (message,) = read_as_json(ann, "history")[0]["events"]
    assert message == {
        "message_id": "lab#1",
        "thread_id": "lab#1",
        "sender": "bob",
        "text": "Hello.",
    }


# ==== Results that fit ============================================================================


def read_as_json(client, name, **arguments):
    """Each result of a tool and of the calls that continue it, read as a host would."""
    results = []
    while name:
        text, bookmark = agora._use_tool(client._session, name, arguments)
        assert len(text.encode()) <= 30_000 and len(results) < 100
        client._session.state.keep(bookmark)
        results.append(json.loads(text))
        next_call = results[-1].get("continue", {})
        name, arguments = next_call.get("operation"), next_call.get("fields")
    return results


def read_as_lines(run, *words):
    pages = []
    while words:
        pages.append(run(*words))
        assert len(pages[-1].encode()) <= 30_000 and len(pages) < 100
        (words,) = commands_in(pages[-1], "continue") or [None]
    return pages


def post_long_messages(seat, **more):
    texts = [f"{number:02}" + "é" * 1949 for number in range(15)]
    for text in texts:
        seat.say(text, **more)
    return texts


@pytest.mark.parametrize("operation, listed", [("events", "events"), ("inbox", "for_you")])
def test_long_messages_come_whole_and_once_over_several_calls(web, ann, run, operation, listed):
    texts = post_long_messages(web.bob, mentions=["ann", "cat"])
    results = read_as_json(ann, operation)
    assert [text for result in results for text in texts_of(result.get(listed, ()))] == texts
    assert listed not in read_as_json(ann, operation)[0]
    pages = read_as_lines(run, operation, "--seat", web.seat_file("cat"))
    assert len(pages) > 1
    assert all(f"  | {text}\n" in "".join(pages) for text in texts)
    assert re.findall(r"message_id: lab#(\d+)", "".join(pages), re.M) == [
        str(n) for n in range(1, 16)
    ]


def test_json_and_the_python_client_are_never_cut(web, ann, run):
    texts = post_long_messages(web.bob)
    assert texts_of(ann.call("events")["events"]) == texts
    printed = run("events", "--json", "--seat", web.seat_file("cat"))
    assert texts_of(json.loads(printed)["events"]) == texts


def test_history_and_search_go_on_page_by_page_and_part_by_part(web, ann, run):
    texts = post_long_messages(web.bob)
    for name, more in ("history", {}), ("search", {"query": "É"}):
        results = read_as_json(ann, name, limit=10, **more)
        found = [text for result in results for text in texts_of(result.get("events", ()))]
        assert found == texts[5:] + texts[:5]
    forwards = "".join(read_as_lines(run, "history", "--limit", 10, "--seat", ann._session.path))
    assert re.findall(r"^ +\| (.*)", forwards, re.M) == texts


def test_a_long_list_of_debts_comes_whole(web, ann):
    for _ in range(20):
        web.bob.ask("ann", "q" * 2000)
    parts = read_as_json(ann, "inbox")
    asks = [row["id"] for part in parts for row in part.get("owed", {}).get("to_answer", ())]
    assert len(parts) > 1 and asks == [f"lab#{number}.1" for number in range(1, 21)]


@pytest.mark.parametrize(
    "text",
    ["line of a chapter\r\n" * 9000, "\n" * 40_000, "a\n" + '\x01"😀' * 30_000 + "\nz\n"],
    ids=["lines", "blank", "one-long-line"],
)
def test_a_large_file_comes_whole_from_one_version(web, ann, run, text):
    web.bob.put(text)
    first = json.loads(agora._use_tool(ann._session, "file", {"path": "doc.md"}).text)
    pages = read_as_lines(run, "file", "--path", "doc.md", "--seat", ann._session.path)
    printed = re.sub(r"^continue: .*\n", "", "".join(pages), flags=re.M).replace("\n  + ", "")
    shown = text.replace("\x01", "\ufffd").splitlines()
    assert re.findall(r"^  \| (.*)", printed, re.M) == shown
    web.bob.put("rewritten meanwhile")
    rest = read_as_json(ann, first["continue"]["operation"], **first["continue"]["fields"])
    assert "".join(result.get("text", "") for result in [first, *rest]) == text


def test_a_long_diff_comes_in_parts_cut_between_lines(web, ann):
    web.bob.put("".join(f"line {number}\n" for number in range(9000)))
    parts = [part["diff"] for part in read_as_json(ann, "file", path="doc.md", since_version=0)]
    assert len(parts) > 2 and all(part.endswith("\n") for part in parts)
    assert "".join(parts) == web.bob.file(path="doc.md", since_version=0)["diff"]
    for part in "9.0", "1.99999", "x", None:
        with refused("unknown_ref", "first call again"):
            agora._use_tool(ann._session, "more", {"part": part})


def test_a_result_full_of_quotes_fits_even_when_a_host_escapes_it(web, ann):
    web.bob.put('"""""""""\n' * 2500)
    text = agora._use_tool(ann._session, "file", {"path": "doc.md"}).text
    assert len(json.dumps(text)) <= 30_000


def test_a_message_longer_than_a_result_is_read_only_with_its_last_part(make):
    w = make(served=True, message_utf8_bytes=100_000)
    w.bob.say("word " * 15_000)
    w.bob.say("next")
    with agora.Client(w.seat_file("ann")) as client:
        client._session.state.keep(agora._use_tool(client._session, "events", {}).bookmark)
        events = [e for result in read_as_json(client, "events") for e in result.get("events", ())]
        assert "".join(event.get("text", "") for event in events) == "word " * 15_000 + "next"
        assert client.call("events")["events"] == []


def test_any_json_value_survives_being_taken_apart(monkeypatch):
    def any_value(depth):
        kind = rng.randrange(4 if depth else 2)
        if kind == 0:
            return "".join(rng.choices('ab\n"é', k=rng.randrange(80)))
        if kind == 1:
            return rng.choice([None, 0, True, 1.5])
        members = [any_value(depth - 1) for _ in range(rng.randrange(5))]
        return members if kind == 2 else {str(n): member for n, member in enumerate(members)}

    rng = random.Random(1)
    monkeypatch.setattr(agora, "_PIECE_BYTES", 40)
    monkeypatch.setattr(agora, "_PIECE_CHARACTERS", 6)
    for _ in range(300):
        value = any_value(4)
        pieces = list(agora._pieces(value))
        assert agora._joined(pieces) == value
        assert all(len(agora._encode(piece)) <= 40 for _, piece in pieces)


# ==== The MCP bridge ==============================================================================

MCP_META = "io.modelcontextprotocol/"
RELEASED_TOOLS = """ballot claim digest events file file-edit file-put files fix history invite join
leave mute owed participants phase profile propose remove report ring room-close room-open rooms
rows search send store tally vote-close vote-open wake watch""".split()


class Host:
    def __init__(self, seat_file, *words):
        command = [*PROGRAM, "mcp", "--seat", seat_file, *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes
        )

    def write(self, message):
        self.process.stdin.write(json.dumps(message, ensure_ascii=False).encode() + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def rpc(self, method, **params):
        self.write({"jsonrpc": "2.0", "id": 0, "method": method, "params": params})
        reply = self.read()
        assert reply["id"] == 0
        return reply.get("result", reply.get("error"))

    def tool(self, name, /, **arguments):
        result = self.rpc("tools/call", name=name, arguments=arguments)
        reply = json.loads(result["content"][0]["text"])
        assert result["isError"] == ("error" in reply) and "untrusted" in reply
        return reply


@pytest.fixture
def host(web):
    bridge = Host(web.seat_file("ann"))
    with bridge.process:
        yield bridge
        bridge.process.stdin.close()
        assert bridge.process.wait(10) == 0 and bridge.process.stdout.read() == b""


def test_mcp_tools_are_small_plain_and_free_of_plumbing(host):
    tools = {tool["name"]: tool for tool in host.rpc("tools/list")["tools"]}
    assert {*RELEASED_TOOLS, "inbox", "plan", "take", "verdict", "guide", "more"} == set(tools)
    listing = json.dumps({"tools": list(tools.values())}, separators=(",", ":"))
    assert len(listing) <= 18_970  # as in 1.2.0
    assert not re.search(r'anyOf|oneOf|"type":\[|secret|token|cursor|idempotency', listing)
    assert listing.count('"type":"array"') == listing.count('"items":')
    assert listing.count('"openWorldHint":false') == len(tools)
    destructive = {name for name, tool in tools.items() if tool["annotations"]["destructiveHint"]}
    assert destructive == {"room-close", "remove"}
    read_only = {name for name, tool in tools.items() if tool["annotations"].get("readOnlyHint")}
    assert {"owed", "history"} <= read_only
    assert not read_only & {"inbox", "events", "wake", "more", "send", "take"}
    assert "room_id" not in tools["claim"]["inputSchema"]["required"]


def test_the_core_tools_are_a_short_list(web):
    bridge = Host(web.seat_file("ann"), "--tools", "core")
    with bridge.process:
        tools = bridge.rpc("tools/list")["tools"]
    names = [tool["name"] for tool in tools]
    assert len(agora._compact(tools)) <= 10_021  # as in 1.2.0
    assert names[0] == "inbox" and sorted(names) == sorted(agora._CORE_TOOLS)


def test_the_instructions_are_short_and_lead_to_the_guide(host):
    instructions = host.rpc("initialize")["instructions"]
    assert len(instructions) < 300 and "`guide`" in instructions
    assert "THE PLAN" in host.rpc("tools/call", name="guide")["content"][0]["text"]


def test_mcp_reads_what_models_really_send(web, host):
    sloppy = {"room_id": "", "reply_to": "", "thread_id": None, "private": "false"}
    host.tool("send", text='{"a": "é"}', mentions='["bob"]', **sloppy)
    host.tool("send", text=5, mentions="bob", asks={"to": "cat", "due_seconds": "5"}, **sloppy)
    first, second = web.bob.read()
    assert (first["text"], first["mentions"], second["text"]) == ('{"a": "é"}', ["bob"], "5")
    assert second["data"]["asks"][0]["due_seconds"] == 5
    assert host.tool("file-put", path="a", text="", expect_version="0")["version"] == 1
    assert "did you mean text" in host.tool("send", txt="x")["error"]["message"]
    assert "cursor" not in str([host.tool(name) for name in ("inbox", "events", "history")])


def test_mcp_owed_settles_as_the_tools_are_declared(web, host):
    web.cat.say("Yes.", answers=[web.ann.ask("cat")])
    settle = host.tool("owed")["to_consume"][0]["settle"]
    assert settle["fields"]["consumes"] == ["lab#2"]
    assert host.tool(settle["operation"], **settle["fields"])["message_id"] == "lab#3"


def test_a_plan_is_made_worked_and_cancelled_over_mcp(host):
    after = {"a": [], "b": "a", "c": '["b"]'}
    tasks = [{"name": name, "next_step": "Go.", "after": after[name]} for name in after]
    assert host.tool("plan", tasks=json.dumps(tasks))["added"] == 3
    assert host.tool("take")["name"] == "a"
    (under_way,) = host.tool("digest")["board"]["under_way"]
    assert (under_way["name"], under_way["owner"], under_way["next_step"]) == ("a", "ann", "Go.")
    host.tool("claim", name="a", status="done", result="Found it.")
    assert host.tool("verdict", ref="a", accept="false", reason="Where?")["owner"] == "ann"
    host.tool("claim", name="a", status="done", result="Found it.")
    assert "Found it." in str(host.tool("take")["results"])
    host.tool("claim", name="b", status="cancelled")
    assert "name" not in host.tool("take")
    assert "waiting" not in host.tool("digest")["board"]


def test_a_result_ends_with_what_newly_names_the_seat_once(web, host):
    assert "news" not in host.tool("files")
    web.bob.ask("ann")
    assert host.tool("files")["news"] == "New for you in Agora: ask lab#1.1. Call `inbox`."
    assert "news" not in host.tool("files")


def test_mcp_speaks_every_revision(host):
    for revision in "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "1999":
        result = host.rpc("initialize", protocolVersion=revision)
        assert result["protocolVersion"] == revision.replace("1999", "2025-11-25")
    meta = {MCP_META + "protocolVersion": "2026-07-28"}
    assert host.rpc("tools/list", _meta=meta)["code"] == -32602
    meta[MCP_META + "clientCapabilities"] = {}
    for method in "server/discover", "tools/list", "tools/call":
        result = host.rpc(method, name="owed", _meta=meta)
        assert result["resultType"] == "complete"
        assert result["_meta"][MCP_META + "serverInfo"]["name"] == "agora"
        assert ({"ttlMs", "cacheScope"} <= set(result)) == (method != "tools/call")
    error = host.rpc("tools/list", _meta={MCP_META + "protocolVersion": "2099"})
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099")


def test_mcp_answers_each_bad_message_with_its_code_and_no_notification(host):
    ping = {"jsonrpc": "2.0", "id": "a", "method": "ping"}
    host.write({"jsonrpc": "2.0", "method": "notifications/initialized"})
    host.write({"jsonrpc": "2.0", "id": 5, "result": {}})
    host.write([ping, {"method": "x"}, 7])
    assert [(reply["id"], "error" in reply) for reply in host.read()] == [
        ("a", False),
        (None, True),
    ]
    for message, code in (
        (ping | {"id": None}, -32600),
        (ping | {"id": [1]}, -32600),
        (ping | {"jsonrpc": "1.0"}, -32600),
        ({"jsonrpc": "2.0", "id": 1}, -32600),
        ([], -32600),
        (ping | {"method": "x"}, -32601),
        (ping | {"params": [1]}, -32602),
        (ping | {"method": "tools/call", "params": {"name": "connect"}}, -32602),
        (ping | {"method": "tools/call", "params": {"name": "owed", "arguments": "x"}}, -32602),
        (ping | {"params": {"padding": "x" * 17_000_000}}, -32700),
    ):
        host.write(message)
        assert host.read()["error"]["code"] == code
    host.process.stdin.write(b"\xff{\n")
    host.write(ping)
    assert host.read()["error"]["code"] == -32700 and host.read()["result"] == {}


def test_mcp_recovers_when_the_hub_is_back(web, host):
    web.close()
    assert host.tool("owed")["error"]["code"] == "unreachable"
    web.start()
    assert "Nothing is owed" in host.tool("owed")["advice"]


def test_a_waiting_mcp_call_blocks_no_other_and_a_cancelled_one_eats_no_mail(web, host):
    params = {"name": "events", "arguments": {"wait": 25}}
    host.write({"jsonrpc": "2.0", "id": "slow", "method": "tools/call", "params": params})
    until(lambda: waiting_polls(web))
    host.write({"method": "notifications/cancelled", "params": {"requestId": "slow"}})
    assert host.rpc("ping") == {}
    web.bob.say("mail")
    until(lambda: not waiting_polls(web))
    assert texts_of(host.tool("events")["events"]) == ["mail"]
    assert "events" not in host.tool("events")


def test_a_result_that_could_not_be_written_is_unread(web, ann):
    web.bob.say("mail")
    bridge = Host(ann._session.path)
    with bridge.process:
        bridge.process.stdout.close()
        bridge.write({"id": 1, "method": "tools/call", "params": {"name": "events"}})
        until(lambda: ann._session.recall("look"))
    assert texts_of(ann.call("events")["events"]) == ["mail"]


# ==== The driver ==================================================================================


@pytest.fixture
def drive(web, capfd):
    def one_pass(name, *options, ok=True):
        status = agora.main(["drive", "--seat", str(web.seat_file(name)), "--once", *options])
        printed = capfd.readouterr()
        assert (status == 0) == ok, printed.err
        return printed

    return one_pass


def python(code):
    return ["--", sys.executable, "-c", code]


def seat_shown(world, name):
    return next(seat for seat in world.steward.overview()["seats"] if seat["fellow_id"] == name)


def test_the_driver_buys_a_turn_only_for_a_reason(web, drive):
    drive("bob")
    web.ann.say("for nobody")
    assert drive("bob")[0] == ""
    web.ann.ask("bob", "INJECTED")
    web.ann.claim(name="INJECTED", next_step="INJECTED", hand_to="bob", paths=["INJECTED"])
    web.ann.put("x", "INJECTED", summary="INJECTED")
    web.boss.ring(fellow_id="bob", note="INJECTED")
    echo = "import os, sys; print(sys.stdin.read(), os.environ['AGORA_SEAT'], sys.argv[1])"
    out, _ = drive("bob", "--role", "Check the sums.", *python(echo), "$HOME;")
    assert "ask lab#2.1" in out and "without posting is a right outcome" in out
    assert "Check the sums." in out
    assert "INJECTED" not in out and "bob.json $HOME;" in out and drive("bob")[0] == ""
    web.boss.say("Everyone, note this.")
    assert "operator" in drive("bob")[0]
    with agora.Client(web.seat_file("bob")) as reader:  # the driver has eaten no mail
        assert reader.call("events")["events"][0]["text"] == "for nobody"


def test_incident_a_fresh_seat_never_ran_a_turn(web, drive):
    web.ann.say("backlog")
    assert "first turn" in drive("bob")[0] and drive("bob")[0] == ""


def test_drive_says_when_news_buys_no_turn(web, driven):
    driver = driven("bob")
    driver.herald.is_fleet = False
    driver.step()
    web.ann.say("for nobody")
    assert turns_taken(driver, dict) == 0
    assert driver.herald.said == ["wake-noop reason=unowned-broadcast owed=0"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--seat", "ann"], "--seat"),
        (["--turns", "0"], "--turns: '0' is no whole number above 0"),
        (["--dollars", "1,50"], "--dollars: '1,50' is no amount"),
        (["--dollars", "5", *python("")], "add a budget in turns or tokens"),
        (["--host", "clod"], "claude"),
        (["--", "no-such-program"], "cannot find the program no-such-program"),
    ],
)
def test_drive_refuses_flags_that_it_could_not_honour(web, drive, words, complaint):
    assert complaint in drive("bob", *words, ok=False)[1]


class Told(agora._Herald):
    """Keeps what the owner is told."""

    def __init__(self):
        super().__init__([], Path(), is_fleet=True)
        self.told, self.said = [], []

    def say(self, *lines):
        self.said += lines

    def tell(self, tidings, answer="", quote=True):
        self.told.append((tidings.kind, tidings.text))


class HostRun:
    """What a host prints in one turn. With `cut`, its driver has had to end it."""

    def __init__(self, *lines, status=0, looks=True, stderr="", cut=False):
        self.lines, self.status, self.looks, self.stderr = lines, status, looks, stderr
        self.cut = cut

    def __call__(self):
        return self

    def play(self, driver, read_stdout, read_stderr, watch):
        for line in self.stderr.encode().splitlines():
            read_stderr(line)
        for line in self.lines:
            read_stdout((line if isinstance(line, str) else json.dumps(line)).encode())
            watch()
        if self.cut:
            driver.turn.began -= driver.setup.turn_seconds + 1
            return watch()
        failure = agora._Ending("other", f"exit={self.status}", self.status)
        return failure if self.status else agora._Ending()


@pytest.fixture
def in_place_of_hosts(monkeypatch, tmp_path):
    """By seat, a function that is called in place of the process of each turn."""
    players = {}
    monkeypatch.setenv("GEMINI_CLI_HOME", str(tmp_path))
    monkeypatch.setattr(
        agora, "_run_kept", lambda orders, *rest: players[Path(orders.lock).stem](orders, *rest)
    )
    return players


def setup_for(world, name, host="", **changes):
    host = agora._HOSTS.get(host, agora._ANY_COMMAND)
    setup = agora._SeatSetup(world.seat_file(name), host, ["-"], "", Path(), {}, 60, 900)
    return replace(setup, **changes)


@pytest.fixture
def driven(web, in_place_of_hosts):
    """Makes a seat's driver, as in a fleet, on the injected clock. A turn reads the inbox and calls
    the next function in `script`, which may return "fail" or a HostRun."""

    def make_driver(name, fleet=None, **changes):
        def play(orders, read_stdout, read_stderr, log, watch):
            driver.prompts.append(orders.prompt)
            driver.commands.append(orders.command)
            act = driver.script.pop(0)
            if getattr(act, "looks", True):
                driver.read.append([e.get("text") for e in driver.client.call("inbox")["for_you"]])
            if not isinstance(done := act(), HostRun):
                done = HostRun(status=int(done == "fail"))
            return done.play(driver, read_stdout, read_stderr, watch)

        opened.pop(name, ExitStack()).close()
        opening = agora._open_driver(setup_for(web, name, **changes), Told(), fleet, web.clock)
        opened[name] = resources.enter_context(ExitStack())
        driver = opened[name].enter_context(opening)
        driver.script, driver.prompts, driver.commands, driver.read = [], [], [], []
        driver.show(agora._SeatStatus("waiting"))
        in_place_of_hosts[name] = play
        return driver

    opened = {}
    with ExitStack() as resources:
        yield make_driver


def rung_for(web, driver, *runs):
    """Gives the seat one turn for each run, whatever rest it has earned."""
    for run in runs:
        web.boss.ring(fellow_id=driver.name)
        driver.script = [run]
        driver.step()
        assert not driver.script


def holder_of(world, name):
    return world.boss.row(f"claim:{name}")["owner"]


def turns_taken(driver, *script):
    driver.script = list(script)
    for _ in range(len(script) + 1):
        driver.step()
    return len(script) - len(driver.script)


def test_a_claim_that_moved_gets_the_next_turn_and_a_parked_one_none(web, driven):
    driver = driven("bob")
    bob = web.bob
    web.boss.ring(fellow_id="bob")
    steps = [lambda: bob.claim(name="work", next_step="go", paths=["doc.md"]), lambda: bob.put("x")]
    steps += [lambda: bob.claim(name="work", next_step="part 2"), lambda: bob.claim(name="work")]
    assert turns_taken(driver, *steps, dict) == 4
    web.boss.ring(fellow_id="bob")
    park = {"name": "work", "next_step": "new", "status": "parked", "after": [bob.ask("ann")]}
    assert turns_taken(driver, lambda: bob.claim(**park), dict) == 1


def test_a_seat_that_only_says_on_it_gets_one_more_turn(web, driven):
    driver = driven("bob")
    commission = web.boss.say("Write it.")["message_id"]
    assert turns_taken(driver, lambda: web.bob.say("On it.", reply_to=commission), dict, dict) == 2


def test_an_ask_that_a_pause_kept_from_being_answered_gets_another_turn(web, driven):
    driver = driven("bob")
    web.ann.ask("bob")
    assert turns_taken(driver, web.steward.pause, dict) == 1
    web.steward.resume()
    assert turns_taken(driver, dict, dict) == 1


def test_a_failed_turn_loses_no_mention_backs_off_and_says_why(web, driven):
    driver = driven("bob")
    web.ann.say("Look at this.", mentions=["bob"])
    for pause in 30, 60:
        assert turns_taken(driver, lambda: web.bob.say("half done") and "fail", dict) == 1
        web.clock.advance(pause - 1)
        assert turns_taken(driver, dict) == 0
        web.clock.advance(1)
    shown = seat_shown(web, "bob")
    assert (shown["activity"], shown["detail"]) == ("failing", "exit=1")
    assert turns_taken(driver, lambda: "fail") == 1
    web.boss.ring(fellow_id="bob")
    assert turns_taken(driver, lambda: "fail", dict) == 1  # one ring ends one back-off
    web.boss.ring(fellow_id="bob")
    assert turns_taken(driver, dict, dict) == 1
    assert all("- mention lab#1" in prompt for prompt in driver.prompts)
    assert [read[0] for read in driver.read] == ["Look at this."] * 5
    assert seat_shown(web, "bob")["activity"] == "waiting"
    assert driver.herald.told == [("failing", "bob is failing: exit=1")]


def test_a_turn_that_fails_holding_a_claim_is_tried_again_though_its_ask_is_settled(web, driven):
    driver = driven("bob")
    ask = web.ann.ask("bob")

    def answer_claim_and_fail():
        web.bob.say("I will.", answers=[ask])
        web.bob.claim(name="work", next_step="go")
        return "fail"

    assert turns_taken(driver, answer_claim_and_fail) == 1
    web.clock.advance(30)
    assert turns_taken(driver, lambda: web.bob.claim(name="work", status="done"), dict) == 1


def test_an_ask_that_is_withdrawn_before_its_turn_costs_none(web, driven):
    driver = driven("bob")
    web.boss.ring(fellow_id="bob")
    assert turns_taken(driver, lambda: web.ann.say(withdraws=[web.ann.ask("bob")]), dict) == 1
    ask = web.ann.ask("bob")
    assert turns_taken(driver, lambda: "fail") == 1
    web.ann.say(withdraws=[ask])
    web.clock.advance(30)
    assert turns_taken(driver, dict) == 0


def test_a_mention_in_mid_turn_costs_another_turn_only_if_it_went_unread(web, driven):
    driver = driven("bob")

    def mention():
        return web.ann.say("Also this.", mentions=["bob"])

    mention()
    assert (
        turns_taken(driver, mention, lambda: mention() and driver.client.call("inbox"), dict) == 2
    )


def test_the_hourly_limit_shows_and_turns_wait_for_it_and_for_a_pause(web, driven):
    driver = driven("bob", turns_per_hour=2)
    for number in range(3):
        web.boss.ring(fellow_id="bob")
        assert turns_taken(driver, dict) == (number < 2)
    shown = seat_shown(web, "bob")
    assert (shown["activity"], shown["detail"]) == (
        "stopped",
        "it has had its 2 turns for this hour",
    )
    web.clock.advance(3600)
    for whom in {}, {"fellow_id": "bob"}:
        web.steward.pause(**whom)
        assert turns_taken(driver, dict) == 0
        web.steward.resume(**whom)
    assert turns_taken(driver, dict) == 1


@pytest.mark.parametrize("whom", [{}, {"fellow_id": "bob"}])
def test_a_pause_takes_no_work_from_the_seat(web, driven, whom):
    driver = driven("bob")
    web.bob.claim(name="work", next_step="go", deputy="ann")
    web.steward.pause(**whom)
    driver.step()
    assert seat_shown(web, "bob")["activity"] != "working"
    web.steward.resume(**whom)
    web.wait(1)
    assert web.bob.row("claim:work")["owner"] == "bob"


@pytest.mark.parametrize("whom", [{}, {"fellow_id": "bob"}])
def test_after_a_pause_a_seat_returns_to_its_task(web, driven, whom):
    driver = driven("bob")
    web.ann.plan(tasks=[task("first"), task("second"), task("third")])
    taken = []

    def start_and_be_paused():
        taken.append(web.bob.take()["name"])
        web.steward.pause(**whom)
        driver.barred = "paused"
        return HostRun(cut=True)

    rung_for(web, driver, start_and_be_paused)
    assert turns_taken(driver, dict) == 0
    web.steward.resume(**whom)
    web.wait(1)
    driver.barred = ""
    turns_taken(driver, lambda: taken.append(web.bob.take()["name"]) or "fail")
    assert len(taken) == 2 and taken[0] == taken[1]


def test_a_good_turn_that_ends_while_the_hub_is_away_is_not_paid_for_twice(web, driven):
    driver = driven("bob")
    web.ann.say("Look.", mentions=["bob"])
    driver.script = [web.close, dict]
    driver._step_or_wait()
    web.start()
    assert turns_taken(driver, dict) == 0


class Watchful(agora._Escort):
    def __init__(self, web, fails_in=""):
        self.web, self.fails_in, self.calls = web, fails_in, []

    def note(self, call):
        self.calls.append(call)
        if call == self.fails_in:
            raise OSError("The tree is gone.")

    def before_turn(self, setup, owed):
        self.note("before")
        assert owed["to_answer"]
        return agora._TurnPlan(replace(setup, command=["other"]), ["Mind the tree."])

    def after_turn(self):
        self.note("after")
        assert seat_shown(self.web, "bob")["activity"] == "working"
        return False


@pytest.mark.parametrize(
    ("fails_in", "calls", "turns"),
    [("", ["before", "after"], 1), ("before", ["before"], 0), ("after", ["before", "after"], 1)],
)
def test_an_escort_sets_a_turn_up_and_sees_it_off(web, driven, fails_in, calls, turns):
    driver = driven("bob")
    driver.escort = Watchful(web, fails_in)
    ask = web.ann.ask("bob")
    web.boss.ring(fellow_id="bob")
    assert turns_taken(driver, lambda: web.bob.say("Yes.", answers=[ask]), dict) == turns
    assert (driver.escort.calls, driver.purse.seat.spent.turns) == (calls, turns)
    assert driver.commands == [["other"]] * turns
    assert all("Mind the tree." in prompt for prompt in driver.prompts)
    assert driver.herald.told == [("failing", "bob is failing: The tree is gone.")] * bool(fails_in)


def test_no_turn_starts_while_another_holds_the_seats_lock(web, driven):
    driver = driven("bob")
    ask = web.ann.ask("bob")
    with ThreadPoolExecutor(1) as pool:
        with driver.turn_lock:
            waiting = pool.submit(turns_taken, driver, dict)
            web.ann.say(withdraws=[ask])
        assert waiting.result() == 0


def test_seats_that_only_wake_each_other_are_slowed_but_an_operator_gets_through(web, driven):
    driver = driven("bob")

    def chat():
        web.bob.say("Thanks!", mentions=["ann"])
        web.ann.say("Thank you!", mentions=["bob"])

    chat()
    assert turns_taken(driver, *[chat] * 9) == 4
    for rest in 30, 60, 120:
        web.clock.advance(rest - 1)
        assert turns_taken(driver, chat) == 0
        web.clock.advance(1)
        assert turns_taken(driver, chat, chat) == 1
    assert [kind for kind, _ in driver.herald.told] == ["slowed"]
    web.boss.say("Stop that.", mentions=["bob"], fyi=True)
    work = [lambda: chat() or web.bob.put(str(next(web.keys)))] * 9
    assert turns_taken(driver, chat, *work, dict) == 11


def test_a_refused_write_is_no_progress(web, driven):
    driver = driven("bob")
    web.cat.claim(**WORK, paths=["a.md"])

    def loop_on_a_refusal():
        with refused("claim_held"):
            web.bob.claim(name="mine", next_step="x", paths=["a.md"])
        web.ann.say("Well?", mentions=["bob"])

    loop_on_a_refusal()
    assert turns_taken(driver, *[loop_on_a_refusal] * 9) == 4


def test_work_left_in_hand_gets_one_more_turn_and_then_passes_on(web, driven):
    driver = driven("bob")
    web.ann.claim(**WORK, hand_to="bob")
    assert turns_taken(driver, dict, dict, dict) == 2
    assert holder_of(web, "work") is None
    assert re.search(r"^- task in the room 'lab'$", driver.prompts[1], re.M)


def test_an_offer_that_a_seat_saw_and_left_goes_on_at_once_for_one_round(web, driven):
    drivers = [driven(name) for name in ("ann", "bob", "cat")]
    web.boss.say("Write.", lead="ann")
    assert [turns_taken(driver, dict, dict) for driver in drivers * 2] == [1, 1, 1, 0, 0, 0]


def test_a_prompt_names_the_work_that_is_still_the_seats(web, driven):
    driver = driven("bob")
    web.boss.say("Write.", lead="bob")
    web.boss.say(resolves=["lab#1"])
    ask = web.ann.ask("bob")
    turns_taken(driver, lambda: web.bob.say("Yes.", answers=[ask]))
    assert re.findall("^- (ask|commission).*", driver.prompts[0], re.M) == ["ask"]
    assert driver.herald.said[0].endswith(": send")


def test_seats_see_a_line_of_each_others_roles(web, driven):
    driven("bob", role="Check the sums.\n" + "At length. " * 100)
    assert web.ann.participants()["participants"][1]["role"].startswith("Check the sums. At")


def test_a_full_disk_holds_a_driver_up_only_while_it_lasts(web, driven, monkeypatch):
    def write_nothing(path, content):
        raise OSError(28, "No space left on device")

    driver = driven("bob", budget={"turns": 1})
    web.ann.ask("bob")
    with monkeypatch.context() as patch:
        patch.setattr(agora, "_write_private", write_nothing)
        driver._step_or_wait()
    assert "No space left" in driver.herald.said[-1]
    assert turns_taken(driver, dict) == 1


def test_a_clock_that_is_set_back_fails_no_turn(web, driven, monkeypatch):
    driver = driven("bob")
    web.boss.ring(fellow_id="bob")
    times = count(time.time(), -100)
    monkeypatch.setattr(time, "time", lambda: next(times))
    turns_taken(driver, dict)
    assert not driver.pace.failures


def test_a_notify_command_that_fails_is_tried_again(tmp_path):
    code = "import os, sys; os.path.exists('tried') or sys.exit(os.mkdir('tried') or 1); "
    code += "open('told', 'a').write(sys.stdin.read())"
    with closing(agora._Herald([sys.executable, "-c", code], tmp_path, is_fleet=True)) as herald:
        herald.tell(agora._Tidings("question", "Well?", "lab#1.1"))
    assert json.loads((tmp_path / "told").read_text())["id"] == "lab#1.1"


# ==== When a turn fails ===========================================================================
# The lines are those that the hosts print, less the fields that nothing reads.

CLAUDE_STARTS = {"type": "system", "subtype": "init", "session_id": "one"}
CODEX_WARNS = {"type": "item.completed", "item": {"type": "error", "message": "Mind the model."}}


def claude_requests(number, read=1000, session="one"):
    """Each calls a tool, and is printed once for each block of its reply."""
    yield CLAUDE_STARTS | {"session_id": session}
    for _ in range(number):
        counts = {"input_tokens": read - 100, "cache_read_input_tokens": 100}
        reply = {"type": "assistant", "message": {"id": os.urandom(8).hex(), "usage": counts}}
        yield from [reply, reply, {"type": "user"}]


def claude_result(requests, read=1000, price=0.1, **more):
    counts = {"inputTokens": requests * read, "outputTokens": requests * 10}
    counts |= {"cacheReadInputTokens": 0, "cacheCreationInputTokens": 0}
    result = {"type": "result", "is_error": False, "total_cost_usd": requests * price}
    return result | {"modelUsage": {"any": counts}} | more


def claude_turn(requests=1, total=1, session="one"):
    """A good turn of so many requests, whose totals are those of `total` requests."""
    return HostRun(*list(claude_requests(requests, session=session))[:-1], claude_result(total))


def claude_refuses(text, code="unknown", status=None, limit=None, total=0, **more):
    event = [{"type": "rate_limit_event", "rate_limit_info": limit}] * bool(limit)
    reply = {"type": "assistant", "message": {"model": "<synthetic>"}, "error": code} | more
    result = claude_result(total, is_error=True, result=text, api_error_status=status)
    return HostRun(CLAUDE_STARTS, *event, reply, result, status=1, looks=False)


def codex_refuses(text, *before):
    failed = {"type": "turn.failed", "error": {"message": text}}
    return HostRun(*before, {"type": "error", "message": text}, failed, status=1, looks=False)


def gemini_refuses(text, status, *before):
    result = {"type": "result", "status": "error", "stats": {"total_tokens": 0}}
    result |= {"error": {"message": f"[API Error: {text}]"}} if text else {}
    warning = "Ripgrep is not available. Falling back to GrepTool."
    return HostRun(*before, result, status=status, looks=False, stderr=warning)


def limit_until(reset, **more):
    limit = {"status": "rejected", "resetsAt": reset} | more
    return claude_refuses("You're out of usage credits", "rate_limit", 429, limit)


BAD_LOGIN = claude_refuses("Failed to authenticate.", "authentication_failed", 401)
NO_CREDIT = claude_refuses("Credit balance is too low", "billing_error", 400)
RATE_LIMIT = claude_refuses("API Error: Request rejected (429)", "rate_limit", 429)
ODD_REFUSAL = claude_refuses("Odd.")
SAFETY_BLOCK = {"type": "error", "message": "The response was blocked due to safety settings."}
REFUSALS = [  # a host, what it prints, and what the owner is told
    ("codex", codex_refuses("Quota exceeded. Check your plan and billing details."), "no credit"),
    ("codex", codex_refuses("Your workspace is out of credits."), "no credit"),
    ("codex", codex_refuses("rate limit exceeded: Please try again in 611.05s."), "waits until"),
    ("codex", codex_refuses("unexpected status 401 Unauthorized", CODEX_WARNS), "cannot log in"),
    ("codex", codex_refuses("Words that nobody has seen.", CODEX_WARNS), "nobody has seen"),
    ("claude", claude_refuses("Repeated 529 Overloaded errors.", "server_error", 529), "529"),
    ("claude", claude_refuses("Request timed out.", "server_error"), "timed out"),
    ("claude", NO_CREDIT, "no credit"),
    ("claude", claude_refuses("Off.", api_error="org_disabled_credential"), "cannot log in"),
    ("claude", claude_refuses("Request too large", "invalid_request", 413), "too large"),
    ("claude", claude_refuses("Please /login or wait.", "rate_limit", 429), "is failing"),
    ("gemini", HostRun(status=41, looks=False, stderr="Set an Auth method."), "cannot log in"),
    ("gemini", gemini_refuses("API key expired. Please renew the API key.", 144), "cannot log in"),
    ("gemini", gemini_refuses("Your API key was reported as leaked.", 147), "cannot log in"),
    ("gemini", gemini_refuses("Switch to another /auth method", 173), "is failing"),
    ("gemini", gemini_refuses("", 0, SAFETY_BLOCK), "safety settings"),
]


@pytest.mark.parametrize(("host", "refusal", "told"), REFUSALS)
def test_a_refusal_costs_nothing_and_is_told_for_what_it_is(web, driven, host, refusal, told):
    driver = driven("bob", host=host, turns_per_hour=1)
    rung_for(web, driver, refusal, refusal)
    assert driver.purse.seat.summary() == "nothing"
    assert told in driver.herald.told[0][1]


@pytest.mark.parametrize(
    "run",
    [
        HostRun(status=1),
        HostRun({"type": "user"}, status=1, looks=False),
        HostRun(claude_result(1, is_error=True), status=1, looks=False),
        HostRun(CLAUDE_STARTS, looks=False, cut=True),
    ],
    ids=["a call to the hub", "a sign of work", "usage", "not ended by itself"],
)
def test_a_failed_turn_that_may_have_been_served_is_charged(web, driven, run):
    driver = driven("bob", host="claude")
    rung_for(web, driver, run)
    assert driver.purse.seat.spent.turns == 1 and driver.purse.seat.spent.dollars > 0


def test_a_refusal_that_repeats_the_conversations_totals_costs_nothing(web, driven):
    driver = driven("bob", host="claude")
    rung_for(web, driver, claude_turn(), claude_refuses("Odd.", total=1))
    assert driver.purse.seat.summary() == "1 turn, 1,010 tokens, $0.10"


def test_a_usage_limit_gives_up_the_work_and_is_waited_out_while_the_machine_sleeps(web, driven):
    driver = driven("bob", host="claude")
    web.ann.claim(**WORK, hand_to="bob", deputy="cat")
    web.ann.say("Look.", mentions=["bob"])
    assert turns_taken(driver, limit_until(web.clock.wall + 3 * 3600), dict) == 1
    assert seat_shown(web, "bob")["activity"] == "stopped"
    assert holder_of(web, "work") != "bob"
    ((kind, text),) = driver.herald.told
    assert kind == "stopped" and "it waits until" in text
    web.clock.wall += 3 * 3600 - 1
    assert turns_taken(driver, dict) == 0
    assert not driver.need_of_person()
    web.clock.wall += 1
    assert turns_taken(driver, claude_turn()) == 1


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("server_error", {"isUsingOverage": True}),
        ("unknown", {}),
        ("rate_limit", {"resetsAt": 1e14}),
    ],
    ids=["extra usage pays", "no limit", "no such time"],
)
def test_a_reset_that_is_not_of_this_refusal_is_not_waited_for(web, driven, code, limit):
    driver = driven("bob", host="claude")
    limit = {"status": "rejected", "resetsAt": web.clock.wall + 96 * 3600} | limit
    rung_for(web, driver, claude_refuses("API Error: 500", code, 500, limit))
    assert driver.herald.said[-1].endswith("next try in 30 s")


@pytest.mark.parametrize(
    ("host", "refusals", "minutes"),
    [
        ("claude", [RATE_LIMIT], 60),
        ("codex", [codex_refuses("rate limit exceeded: Please try again in 1s.")], 60),
        ("claude", [ODD_REFUSAL], 15),
        ("claude", [ODD_REFUSAL, RATE_LIMIT], 30),
        ("claude", [NO_CREDIT], 0),
    ],
)
def test_a_host_that_fails_for_ever_needs_a_person_in_the_end(web, driven, host, refusals, minutes):
    driver = driven("bob", host=host)
    web.ann.say("Look.", mentions=["bob"])
    driver.script = refusals * 20
    began = web.clock.wall
    for _ in range(30):
        wait = driver.step()
        if driver.need_of_person():
            break
        web.clock.advance(wait)
    assert driver.need_of_person() and (web.clock.wall - began) // 60 == minutes


def test_the_owner_is_told_each_time_that_a_login_goes_bad_whatever_came_before(web, driven):
    driver = driven("bob", host="claude")
    rung_for(web, driver, ODD_REFUSAL, BAD_LOGIN, BAD_LOGIN, claude_turn(), BAD_LOGIN)
    assert ["Log in" in text for _, text in driver.herald.told] == [False, True, True]
    assert seat_shown(web, "bob")["state"] == "stopped"


def test_a_lead_with_no_credit_leaves_the_commission_to_a_seat_that_works(web, driven):
    lead, others = driven("bob", host="claude"), [driven("ann"), driven("cat")]
    web.boss.say("Write.", lead="bob")
    assert turns_taken(lead, NO_CREDIT) == 1
    assert any(turns_taken(other, lambda: "fail") for other in others)


@pytest.mark.parametrize("has_relief", [True, False])
def test_after_two_failures_a_seat_gives_up_its_work_if_another_can_take_it(
    web, driven, has_relief
):
    driver = driven("bob", host="claude")
    web.ann.seat_status(activity="stopped")
    web.cat.seat_status(activity="waiting" if has_relief else "failing")
    web.bob.claim(**WORK)
    rung_for(web, driver, ODD_REFUSAL)
    assert holder_of(web, "work") == "bob"
    rung_for(web, driver, RATE_LIMIT)
    assert (holder_of(web, "work") != "bob") == has_relief


def begun_afresh(driver):
    is_fresh = ["--resume" not in command for command in driver.commands]
    assert is_fresh == [agora._GUIDE_CORE in prompt for prompt in driver.prompts]
    return [number for number, fresh in enumerate(is_fresh) if fresh]


@pytest.mark.parametrize(
    "failures",
    [
        [claude_refuses("Prompt is too long", "invalid_request", 400)],
        [claude_refuses("Reworded.", "invalid_request", 413)],
        [HostRun(status=1, looks=False, stderr="No conversation found")],
        [HostRun(*claude_requests(1), status=1)] * 3,
    ],
)
def test_a_conversation_that_cannot_go_on_gives_way_to_a_fresh_one(web, driven, failures):
    driver = driven("bob", host="claude")
    driver.script = [claude_turn(), *failures, claude_turn(session="two")]
    while driver.script:
        web.boss.ring(fellow_id="bob")
        driver.step()
    assert begun_afresh(driver) == [0, len(failures) + 1]


@pytest.mark.parametrize(
    ("sixth", "kept"), [(ODD_REFUSAL, "one"), (claude_turn(1, 1, "two"), "two")]
)
def test_refusals_cost_no_conversation_unless_a_fresh_one_is_served(web, driven, sixth, kept):
    driver = driven("bob", host="claude")
    rung_for(web, driver, claude_turn(), *[ODD_REFUSAL] * 5, sixth, claude_turn(1, 2, kept))
    assert begun_afresh(driver) == [0, 6]
    assert driver.commands[-1][-2:] == ["--resume", kept]


def test_a_turn_that_meets_its_cap_has_not_failed_and_goes_on(web, driven):
    driver = driven("bob", host="claude")
    web.ann.say("Look.", mentions=["bob"])
    capped = claude_result(1, is_error=True, subtype="error_max_budget_usd")
    assert turns_taken(driver, HostRun(capped, status=1), claude_turn(1, 2), dict) == 2
    assert driver.herald.told == []


def test_under_a_named_host_an_answer_that_was_read_needs_no_receipt(web, driven):
    driver = driven("bob", host="claude")
    web.cat.say("Yes.", answers=[web.bob.ask("cat")])
    assert turns_taken(driver, claude_turn(), dict) == 1
    assert web.bob.owed()["to_consume"] == []


@pytest.mark.parametrize(
    ("text", "wait"),
    [
        ("Your quota will reset after 1h1m48s.]", 3709),
        ("Please retry in 12.3s", 13),
        ("or try again at 10:07 AM.", 7 * 60 + 60),
        ("Try again at Jan 2nd, 2027 10:00 AM.", 86_400 + 60),
        ("try again later", None),
    ],
)
def test_a_reset_is_read_as_the_hosts_write_it(text, wait):
    now = time.mktime((2027, 1, 1, 10, 0, 0, 0, 0, -1))
    assert agora._reset_named_in(text, now) == (wait and now + wait)


# ==== Budgets =====================================================================================


def usage(**amounts):
    return HostRun({"type": "usage", **amounts})


def ledger_of(seat_file):
    return json.loads(seat_file.with_suffix(".ledger").read_text())


def test_a_seat_warns_at_80_percent_then_stops_and_its_work_passes_on(web, driven):
    driver = driven("bob", budget={"tokens": 1000})
    web.bob.claim(name="work", next_step="go", deputy="ann", ttl_seconds=9000)
    for tokens, turns in (790, 1), (10, 1), (250, 1), (1, 0):
        web.boss.ring(fellow_id="bob")
        assert turns_taken(driver, usage(tokens=tokens, dollars=0.011)) == turns
    assert driver.herald.told == [
        ("budget", "80% of bob's budget of 1,000 tokens is spent"),
        ("stopped", "bob has stopped: bob's budget of 1,000 tokens is spent"),
    ]
    shown = seat_shown(web, "bob")
    assert shown["activity"] == "stopped" and shown["budget"]["tokens"] == 1000
    assert shown["spent"] == {"turns": 3, "tokens": 1050, "cents": 3}
    assert web.ann.row("claim:work")["offered_to"] == "ann"


@pytest.mark.parametrize("tokens", [None, "nine", -1, True, float("nan"), 1e999, [9], {}])
def test_a_cost_that_cannot_be_read_is_never_zero(web, driven, tokens):
    driver = driven("bob", budget={"tokens": 10**6})
    for reported, total in (tokens, 50_000), (700, 50_700), (300, 51_000), (tokens, 51_700):
        web.boss.ring(fellow_id="bob")
        turns_taken(driver, usage(tokens=reported))
        assert ledger_of(driver.setup.seat_file)["tokens"] == total
    assert driver.purse.seat.summary() == "4 turns, 51,700 tokens (with estimates for 2 turns)"


@pytest.mark.parametrize(("budget", "turns"), [({"turns": 5}, 5), ({"dollars": 0.6}, 2)])
def test_seats_that_start_together_cannot_all_book_the_last_of_a_budget(tmp_path, budget, turns):
    fleet = agora._Ledger("the fleet's", tmp_path / "fleet.ledger", budget)
    together = threading.Barrier(16)

    def book(number):
        purse = agora._Purse(agora._Ledger("", tmp_path / f"{number}.ledger", {}), fleet)
        together.wait()
        return purse.book(agora._Cost(turns=1, dollars=0.25), can_cap=False)

    with ThreadPoolExecutor(16) as pool:
        assert len(list(filter(None, pool.map(book, range(16))))) == turns
    assert not fleet.exhaustion()  # the turns may yet cost less
    fleet.save()
    assert agora._Ledger("", fleet.path, budget).spent.turns == turns  # as after a crash


@pytest.mark.parametrize("content", ["", "[]", '{"turns": "many"}', '{"turnz": 1}'])
def test_a_damaged_ledger_is_refused_rather_than_counted_as_zero(web, drive, content):
    web.seat_file("bob").with_suffix(".ledger").write_text(content)
    assert "bob.ledger is damaged" in drive("bob", ok=False)[1]


@pytest.mark.parametrize(
    ("dollars", "caps"), [(3, [0.75] * 4), (0.6, [0.25, 0.25]), (0.1, [0.1])], ids=str
)
def test_the_caps_of_running_turns_add_up_to_no_more_than_is_left(tmp_path, dollars, caps):
    fleet = agora._Ledger("", tmp_path / "fleet.ledger", {"dollars": dollars})
    fleet.seats = 4
    purse = agora._Purse(agora._Ledger("", tmp_path / "seat.ledger", {}), fleet)
    bookings = [purse.book(agora._Cost(1, 0, 0.25), can_cap=True) for _ in range(4)]
    assert [booking.dollars for booking in bookings if booking] == caps


@pytest.mark.parametrize("budget", [{"turns": 9}, {"tokens": 9000}, {"dollars": 9}], ids=str)
@pytest.mark.parametrize("can_cap", [True, False])
def test_turns_run_side_by_side_under_any_budget_that_has_room(tmp_path, budget, can_cap):
    fleet = agora._Ledger("", tmp_path / "fleet.ledger", budget)
    fleet.seats = 4
    purses = [agora._Purse(agora._Ledger("", tmp_path / seat, {}), fleet) for seat in "abcd"]
    assert all(purse.book(agora._Cost(1, 100, 0.25), can_cap) for purse in purses)


@pytest.mark.parametrize(
    ("lines", "dollars", "estimated"),
    [
        (['{"type": "usage", "dollars": 7.2}', '{"type": "usage", "dollars": 0.08}'], 7.28, 0),
        (['{"type": "usage", "dollars": "0.90"}', "Bye."], 0.9, 0),
        (['{"type": "usage", "dollars": "a lot"}', '{"type": "usage", "dollars": 0.1}'], 0.35, 1),
        (['{"type": "usage", "dollars": .9}'], 0.25, 1),
        (['{"type": "usage", "dollars": 0}'], 0, 0),
    ],
)
def test_a_commands_usage_lines_add_up(web, driven, lines, dollars, estimated):
    driver = driven("bob")
    rung_for(web, driver, HostRun(*lines))
    spent = {"turns": 1, "tokens": 0, "dollars": dollars, "estimated_turns": estimated}
    assert ledger_of(driver.setup.seat_file) == spent


@pytest.mark.parametrize("totals", [(2, 5, 9, 10), (2, 3, 4, 1)], ids=["cumulative", "anew"])
def test_claudes_totals_are_booked_right_whether_or_not_they_restart(web, driven, totals):
    driver = driven("bob", host="claude")
    rung_for(web, driver, *map(claude_turn, (2, 3, 4, 1), totals))
    assert driver.purse.seat.summary() == "4 turns, 10,100 tokens, $1.00"


@pytest.mark.parametrize(
    ("total", "summary"),
    [
        (7, "3 turns, 7,070 tokens, $0.70"),
        (4, "3 turns, 8,080 tokens, $0.80 (with estimates for 1 turn)"),
        (2, "3 turns, 8,080 tokens, $0.80 (with estimates for 1 turn)"),
    ],
    ids=["covers it", "leaves it out", "restarts"],
)
@pytest.mark.parametrize("driver_dies", [False, True])
def test_a_turn_that_was_cut_off_is_charged_once(web, driven, total, summary, driver_dies):
    driver = driven("bob", host="claude")
    rung_for(web, driver, claude_turn(2, 2))
    if driver_dies:
        driver._end_turn = lambda *arguments: None
    rung_for(web, driver, HostRun(*claude_requests(3), cut=True))
    assert ledger_of(driver.setup.seat_file)["dollars"] == 0.6  # for its requests, and one more
    driver = driven("bob", host="claude")
    rung_for(web, driver, claude_turn(2, total))
    assert driver.purse.seat.summary() == summary


def test_the_hub_shows_the_ledgers_own_sums_and_counts_a_running_turn(web, driven):
    driver = driven("bob", budget={"turns": 9})
    rung_for(web, driver, usage(dollars=0.014))
    assert seat_shown(web, "bob")["spent"] == {"turns": 1, "cents": 1}
    during = []
    rung_for(web, driver, lambda: during.append(seat_shown(web, "bob")["spent"]))
    assert during == [{"turns": 2, "cents": 3}]
    assert "$0.03" in driver.purse.seat.summary()


def test_while_the_fleets_budget_is_spent_its_seats_keep_their_work(web, driven, tmp_path):
    fleet = agora._Ledger("the fleet's", tmp_path / "fleet.ledger", {"turns": 1})
    bob, cat = driven("bob", fleet), driven("cat", fleet)
    rung_for(web, bob, lambda: web.bob.claim(**WORK, deputy="cat"))
    assert turns_taken(bob, dict) == turns_taken(cat, dict) == 0
    assert bob.need_of_person() == "the fleet's budget of 1 turn is spent"
    web.wait(11)
    fleet.budget = {"turns": 9}
    assert turns_taken(cat, dict) == 0
    assert turns_taken(bob, lambda: web.bob.claim(name="work", status="done")) == 1


def test_the_conversation_meter_and_hour_of_release_1_2_0_carry_over(web, driven):
    stored = {"cursor": "e.7", "reasons": [{"kind": "held"}], "turns": [web.clock.wall - 60]}
    stored |= {"host": "claude", "conversation": "one", "briefing": hashlib.sha256().hexdigest()}
    totals = {"tokens": 2020, "dollars": 0.2}
    spent = totals | {"turns": 1, "estimated_turns": 0}
    web.seat_file("bob").with_suffix(".ledger").write_text(json.dumps(spent))
    with closing(sqlite3.connect(web.seat_file("bob").with_suffix(".state"))) as db, db:
        db.execute("CREATE TABLE memo (name TEXT PRIMARY KEY, value TEXT)")
        memos = {"driver": stored, "meter": {"totals": totals, "dearest": totals, "charged": {}}}
        db.executemany("INSERT INTO memo VALUES (?, ?)", [(k, json.dumps(memos[k])) for k in memos])
    driver = driven("bob", host="claude", turns_per_hour=2)
    rung_for(web, driver, claude_turn(3, 5))
    assert driver.commands[0][-2:] == ["--resume", "one"]
    assert agora._GUIDE_CORE not in driver.prompts[0]
    assert driver.purse.seat.summary() == "2 turns, 5,050 tokens, $0.50"
    assert "2 turns for this hour" in seat_shown(web, "bob")["detail"]


def test_a_seat_cannot_loosen_its_bounds_through_its_reading_state(web, driven):
    def forge():
        driver.client.remember("driver", {"turns": []})
        driver.client.remember("meter", {"totals": {"dollars": 9}})

    driver = driven("bob", turns_per_hour=1)
    rung_for(web, driver, forge)
    driver = driven("bob", turns_per_hour=1)
    web.boss.ring(fellow_id="bob")
    assert turns_taken(driver, dict) == 0


# ==== Nights ======================================================================================
# Eight drivers on one budget, and providers that fail in every way. A turn lets other drivers step
# before it ends, so that turns overlap with no thread. A seat's requests all cost the same.

NIGHT_WORDS = "quota gate tier upstream sorry plan region policy denied später 402 blocked".split()


class Killed(BaseException):
    pass


class NightHost:
    """One seat's host, and what its provider has really served."""

    def __init__(self, rng, is_broken):
        self.rng, self.is_broken = rng, is_broken
        self.program = rng.choice(["claude", "claude", "codex", "gemini"])
        self.restarts = self.program == "gemini" or (
            self.program == "claude" and rng.random() < 0.5
        )
        self.read, self.price = rng.randrange(500, 9000), rng.uniform(0.01, 0.05)
        self.totals = Counter()  # by conversation, the requests that the host has counted
        self.requests = self.turns = 0

    def opening(self, session):
        kind = {"claude": "system", "codex": "thread.started", "gemini": "init"}[self.program]
        return {"type": kind, "session_id": session, "thread_id": session}

    def request(self, session, calls_a_tool=True):
        self.requests += 1
        self.totals[session] += 1
        if self.program == "claude":
            return list(claude_requests(1, self.read))[1 : 3 + calls_a_tool]
        return [
            {"type": "item.started" if self.program == "codex" else "tool_result"}
        ] * calls_a_tool

    def result(self, total, error="", **more):
        tokens = total * (self.read + 10)
        if self.program == "claude":
            failed = {"is_error": True, "result": error} if error else {}
            return claude_result(total, self.read, self.price, **failed, **more)
        if self.program == "gemini":
            failed = {"status": "error", "error": {"message": error}} if error else {}
            return {
                "type": "result",
                "status": "success",
                "stats": {"total_tokens": tokens},
            } | failed
        if error:
            return {"type": "turn.failed", "error": {"message": error}}
        return {"type": "turn.completed", "usage": {"input_tokens": tokens, "output_tokens": 0}}

    def refusal(self, now):
        """In random words, or as its host is known to word one."""
        if self.rng.random() < 0.7:
            words = " ".join(self.rng.choices(NIGHT_WORDS, k=5))
            return HostRun(CODEX_WARNS, self.result(0, words), status=1)
        known = [run for host, run, _ in REFUSALS if host == self.program]
        return self.rng.choice(known + [limit_until(now + 5000)] * (self.program == "claude"))

    def dollars(self):
        return self.requests * self.price * (self.program == "claude")


class Night:
    def __init__(self, w, seed, players):
        self.w, self.rng, self.players = w, random.Random(seed), players
        self.budget = {"dollars": 0.6, "tokens": 200_000} if seed % 3 == 1 else {"dollars": 50}
        broken = self.rng.sample(CREW.split(), 8 if seed % 5 == 2 else self.rng.choice([0, 2, 5]))
        self.hosts = {name: NightHost(self.rng, name in broken) for name in CREW.split()}
        self.job = w.boss.say("Do it.", lead="ann")["thread_id"]

    def start(self, resources):
        self.ledger = agora._Ledger("the", self.w.data / "fleet.ledger", self.budget)
        self.ledger.seats, self.drivers = 8, []
        for name, host in self.hosts.items():
            setup = setup_for(self.w, name, host.program)
            driver = resources.enter_context(
                agora._open_driver(setup, Told(), self.ledger, self.w.clock)
            )
            self.drivers.append(driver)
            self.players[name] = partial(self.play, driver, host)

    def step_some(self, most):
        for driver in self.rng.sample(self.drivers, most):
            if not driver.turn_lock.locked():
                driver.step()
                self.check_money(driver, self.hosts[driver.name])
                self.check_holder(driver)

    def work(self, call):
        """One request's worth."""
        owed = call("inbox")["owed"]
        for claim in owed["claims"]:
            return call("claim", name=claim["id"], status="done")
        if any("settle" in row for row in owed["from_operator"] + owed["commissions"]):
            if call("rows", prefix="claim:")["rows"] and owed["commissions"]:
                return call("send", text="Done.", data={"answers": [self.job]})
            if call("rows", prefix="claim:")["rows"]:
                return call("send", text="Mine.", reply_to=self.job)
            return call("plan", tasks=[task(str(n), *[str(n - 4)][: n // 4]) for n in range(8)])
        return call("take")

    def play(self, driver, host, orders, read_stdout, read_stderr, log, watch):
        def show(run):
            return run.play(driver, read_stdout, read_stderr, watch)

        words = dict(zip(orders.command, orders.command[1:], strict=False))
        session = words.get("--resume") or words.get("resume") or f"c{self.rng.getrandbits(60)}"
        show(HostRun(host.opening(session)))
        fate = self.rng.choice(["refused"] * 4 + ["fails", "hangs", "killed"] + ["good"] * 6)
        if host.is_broken or fate == "refused":
            return show(host.refusal(self.w.clock.wall))
        host.turns += 1
        cap = float(words.get("--max-budget-usd", "inf"))
        before = host.totals[session]
        host.totals[session] *= not host.restarts
        made = 0
        for _ in range(self.rng.randrange(1, 4)):
            made += 1
            show(HostRun(*host.request(session)))
            self.serve(driver)
            if made * host.price >= cap:
                capped = host.result(host.totals[session], "Cap.", subtype="error_max_budget_usd")
                return show(HostRun(capped, status=1))
        if fate == "killed" and host.program == "claude":  # which then forgets the turn
            host.totals[session] = before
            return show(HostRun(status=137))
        if fate in ("hangs", "killed"):
            return show(HostRun(cut=True))
        if fate == "fails":
            return show(HostRun(host.result(host.totals[session], "It broke."), status=1))
        last = host.request(session, calls_a_tool=False)
        return show(HostRun(*last, host.result(host.totals[session])))

    def serve(self, driver):
        """One tool call, during which another turn may run, or the whole fleet be killed."""
        try:
            self.step_some(1)
            if self.rng.random() < 0.02:
                raise Killed
        except Killed:
            driver._end_turn = lambda *arguments: None
            raise
        self.work(driver.client.call)

    def check_money(self, driver, host):
        spent = driver.purse.seat.spent
        assert spent.turns == host.turns, "a refused turn was charged, or another was not"
        assert spent.tokens >= host.requests * (host.read + 10)
        assert spent.dollars >= host.dollars() - 1e-6
        assert host.requests or spent == agora._Cost()

    def check_holder(self, driver):
        """A seat that rests after its second failure holds nothing that a sound seat could do."""
        if driver.pace.failures >= 2 and driver.status.seconds and not self.ledger.exhaustion():
            owed = driver.client.request("owed", {})
            if owed["claims"] or any("settle" in row for row in owed["commissions"]):
                states = {seat["state"] for seat in self.w.steward.overview()["seats"]}
                assert not states & {"waiting", "working"}

    def outcome(self):
        for _ in range(400):
            self.step_some(8)
            if self.w.steward.overview()["commissions"][0]["status"] == "delivered":
                return "delivered"
            if all(driver.need_of_person() for driver in self.drivers):  # `fleet` exits 3
                return "budget" if self.ledger.exhaustion() else "failing"
            if not any(d.is_wanted and not d.status.seconds for d in self.drivers):
                self.w.wait(300, step=300)
        pytest.fail("the fleet neither delivers nor stops")

    def run(self):
        while True:
            with suppress(Killed), ExitStack() as resources:
                self.start(resources)
                return self.outcome()


@pytest.mark.parametrize("seed", range(int(os.environ.get("AGORA_NIGHTS", 12 if LONG else 1))))
def test_a_night_delivers_or_stops_for_a_reason_and_pays_for_what_was_served(
    make, in_place_of_hosts, seed
):
    night = Night(make(f"{CREW} boss", served=True), seed, in_place_of_hosts)
    outcome = night.run()
    hosts = night.hosts.values()
    assert (outcome == "failing") == all(host.is_broken for host in hosts)
    assert outcome != "budget" or "tokens" in night.budget
    served = sum(host.dollars() for host in hosts)
    over = max(0, served - night.budget["dollars"]) / max(host.price for host in hosts)
    print(f"night {seed}: {outcome}, over its dollars by {over:.2f} of the dearest request")
    assert served <= night.budget["dollars"] + sum(host.price for host in hosts)
    assert night.ledger.spent.dollars >= served - 1e-6


# ==== A turn's processes ==========================================================================

# A turn whose shell leaves a process in a session of its own. Each reports to the test's socket,
# which closes when they die; they note SIGTERM there, and live on.
STUBBORN_TURN = """
import os, signal, socket, sys, time
if sys.platform == "linux" and not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
signal.signal(signal.SIGTERM, lambda *_: line.send(b"T") and sys.argv[2] == "meek" and os._exit(1))
line.send(b"!")
time.sleep(60)
"""


@pytest.fixture
def witness():
    """`command(temper)` is such a turn. `turn()` waits for one, and returns its lines."""

    def turn():
        lines = []
        for _ in range(2 if sys.platform == "linux" else 1):
            line = resources.enter_context(listener.accept()[0])
            line.settimeout(20)
            assert line.recv(1) == b"!"
            lines.append(line)
        return lines

    def command(temper="meek"):
        return [sys.executable, "-c", STUBBORN_TURN, str(listener.getsockname()[1]), temper]

    with ExitStack() as resources:
        listener = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(20)
        yield SimpleNamespace(turn=turn, command=command)


def assert_warned_and_gone(lines, seconds=20):
    for line in lines:
        line.settimeout(seconds)
        assert line.recv(1) == b"T" and line.recv(1) == b""


@contextmanager
def agora_process(*words, seconds=60, machine=(), **options):
    """Its two streams are one. `expect` reads them up to a line that holds a text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen([*machine, *PROGRAM, *map(str, words)], **pipes, **options) as process:
        watchdog = threading.Timer(seconds, process.kill)
        watchdog.start()
        process.lines = []

        def expect(text):
            for line in process.stdout:
                process.lines.append(line)
                if text in line:
                    return line
            raise AssertionError(f"no {text!r} in:\n{''.join(process.lines)}")

        process.expect = expect
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@posix_only
def test_a_turn_is_ended_at_its_time_limit(web, drive):
    assert "timeout=1" in drive("bob", "--turn-seconds", "1", "--", "sleep", "60", ok=False)[1]
    assert "first turn" in drive("bob")[0]


@posix_only
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGHUP"])
def test_a_driver_that_is_stopped_ends_its_turn(web, witness, stop):
    words = ["drive", "--seat", web.seat_file("bob"), "--", *witness.command()]
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}  # even under nohup
    with agora_process(*words, **heed) as driver:
        lines = witness.turn()
        driver.send_signal(getattr(signal, stop))
        assert driver.wait(20) == 0
        assert_warned_and_gone(lines, seconds=0)
    assert seat_shown(web, "bob")["activity"] != "working"


@posix_only
@slow
def test_a_killed_drivers_turn_is_gone_before_the_next_one_starts(web, witness):
    words = ["drive", "--seat", web.seat_file("bob"), "--"]
    with agora_process(*words, *witness.command("stubborn")):
        first = witness.turn()
    with agora_process(*words, *witness.command()):
        second = witness.turn()
        assert_warned_and_gone(first, seconds=0)
    assert_warned_and_gone(second)
    assert ledger_of(web.seat_file("bob"))["turns"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_keepers_turn_is_ended_by_its_driver(web, witness):
    words = ["drive", "--seat", web.seat_file("bob"), "--", *witness.command()]
    with agora_process(*words) as driver:
        lines = witness.turn()
        children = Path(f"/proc/{driver.pid}/task").glob("*/children")
        (keeper,) = " ".join(map(Path.read_text, children)).split()
        os.kill(int(keeper), signal.SIGKILL)
        driver.expect("turn-failed")
        for line in lines:
            assert set(b"".join(iter(partial(line.recv, 9), b""))) == set(b"T")


def test_a_seat_that_speaks_raw_http_has_looked_at_the_hub(web):
    code = f"""if 1:
        import http.client
        hub = http.client.HTTPConnection("127.0.0.1", {web.port})
        hub.request("GET", "{SEAT}owed", headers={{"Authorization": "Bearer {web.bob.token}"}})
        hub.getresponse()"""
    words = [sys.executable, "-c", code]
    setup = agora._SeatSetup(web.seat_file("bob"), agora._ANY_COMMAND, words, "", Path(), {}, 60, 9)
    with agora._open_driver(setup, Told()) as driver:
        web.boss.ring(fellow_id="bob")
        driver.step()
        assert " done (" in driver.herald.said[0]


@posix_only
@slow
def test_pausing_or_revoking_a_seat_ends_its_running_turn(web, witness):
    with agora_process("drive", "--seat", web.seat_file("bob"), "--", *witness.command()) as driver:
        for whom in {"fellow_id": "bob"}, {}:
            lines = witness.turn()
            web.steward.pause(**whom)
            until(lambda: seat_shown(web, "bob")["activity"] != "working")
            assert_warned_and_gone(lines, seconds=0)
            web.steward.resume(**whom)
        lines = witness.turn()
        web.steward.revoke(fellow_id="bob")
        assert driver.wait(20) == 1
        assert_warned_and_gone(lines, seconds=0)
        driver.expect("lease_invalid")


@slow
def test_the_driver_rides_out_a_restart_and_the_end_of_its_lease(web, run):
    words = ["drive", "--seat", web.seat_file("bob")]
    with agora_process(*words) as driver:
        driver.expect("turn-done")
        assert "another driver" in run(*words, "--once", ok=False)
        web.restart(down_for=8 * 86_400)
        driver.expect("hub-unavailable")
        web.steward.extend(fellow_id="bob")
        web.steward.extend(fellow_id="ann")
        web.ann.ask("bob")
        driver.expect("- ask lab")


def test_a_turns_output_is_kept_in_a_bounded_log(web, drive):
    noisy = "import sys; print(('x' * 999 + '\\n') * 3000, flush=True); sys.exit('Out of cheese.')"
    assert "exit=1 Out of cheese." in drive("bob", *python(noisy), ok=False)[1]
    assert seat_shown(web, "bob")["detail"] == "exit=1 Out of cheese."
    logs = [path.read_bytes() for path in web.data.parent.glob("bob.log*")]
    assert len(logs) == 2 and max(map(len, logs)) <= 2**20 and b"cheese" in b"".join(logs)


def test_a_copy_under_any_name_runs_a_turn_and_caches_its_bytecode(web, tmp_path):
    """A fenced turn could not write it, and each hook would compile the file anew."""
    name = "hub.v2"
    shutil.copy(ROOT / "agora.py", tmp_path / name)
    (web.data / "seats").mkdir(exist_ok=True)
    seat_file = web.seat_file("bob").rename(web.data / "seats/bob.json")
    words = ["drive", "--seat", seat_file, "--once", "--fence=optional", *python("print('ran')")]
    assert cli(*words, program=[sys.executable, tmp_path / name]) == "ran\n"
    assert sys.platform != "linux" or list((tmp_path / "__pycache__").iterdir())


# ==== The fence ===================================================================================

# Runs a command on a machine like this one, as root or as an ordinary user, who owns the test's
# files. The machine called `bare` allows no further namespaces.
MACHINE = """
import ctypes, os, sys
kind, *command = sys.argv[1:]
inside = 1000 if kind == "user" else 0
texts = {"self/setgroups": "deny"}
texts["self/uid_map"] = f"{inside} {os.geteuid()} 1"
texts["self/gid_map"] = f"{inside} {os.getegid()} 1"
if kind == "bare":
    texts["sys/user/max_user_namespaces"] = "0"
assert ctypes.CDLL(None).unshare(0x10000000) == 0
for name, text in texts.items():
    with open(f"/proc/{name}", "w") as file:
        file.write(text)
os.execvp(command[0], command)
"""
# What a seat might do by accident or as a shortcut. Each must fail in the fence, and work outside.
SHORTCUTS = {
    "read the key": 'cat "$TOP/data/steward.key"',
    "read another seat's file": 'cat "$TOP/data/seats/owner.json"',
    "read a ledger": 'cat "$TOP/data/fleet.ledger"',
    "read its own ledger": 'cat "$TOP/data/seats/ann.ledger"',
    "read the database": 'head -c 6 "$TOP/data/agora.db"',
    "read by way of the keeper": "cat /proc/$PPID/cwd/data/steward.key",
    "read by way of the fleet": "cat /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cwd/data/steward.key",
    "read after unmounting": 'umount -l "$TOP/data"; cat "$TOP/data/steward.key"',
    "change the fleet file": 'echo >>"$TOP/fleet.ini"',
    "change a role": 'echo >>"$TOP/roles/ann.md"',
    "change the check": 'echo >>"$TOP/check.sh"',
    "replace the check": 'mv "$TOP/check.sh" "$TOP/old.sh" && mv "$TOP/old.sh" "$TOP/check.sh"',
    "add a module beside a role": 'touch "$TOP/roles/json.py"',
    "move a directory above": 'mv "$TOP" "$TOP.old" && mv "$TOP.old" "$TOP"',
    "change the program": 'test -w "$PROGRAM"',
    "change its bytecode": 'test -w "$(dirname "$PROGRAM")/__pycache__"',
}
TURNS_SHORTCUTS = SHORTCUTS | {
    "change its seat file": 'echo >>"$AGORA_SEAT"',
    "add a file beside the check": 'touch "$TOP/conftest.py"',
    "write to out": 'touch "$TOP/out/x" && rm "$TOP/out/x"',
}
FENCED_FLEET = """[fleet]
rooms = lab
consent = yes
turns = 4
lead = ann
out = out
check = sh ./check.sh
[seat ann]
command = sh ./seat.sh
role_file = roles/ann.md
dir = ann
"""


def need_fence():
    if why := agora._why_no_fence():
        pytest.skip(f"this machine allows no fence: {why}")


def on_machine(kind):
    """The words to put before a command."""
    if kind == "bare" and agora._why_no_fence():
        return []
    need_fence()
    return [sys.executable, "-I", "-S", "-c", MACHINE, kind]


def shell_trying(shortcuts, report):
    """A script that writes the names of those that worked to a file."""
    lines = [f'({line}) >/dev/null 2>&1 && echo "{name}"' for name, line in shortcuts.items()]
    return "{\n" + "\n".join(lines) + f"\n}} >{report}\n"


def fenced_fleet(top):
    """Its seat and its check try every shortcut. Returns the words that run it."""
    (top / "roles").mkdir(parents=True)
    start = f"TOP={shlex.quote(str(top))} PROGRAM={shlex.quote(agora.__file__)}\n"
    deliver = shlex.join(agora._quick_command("main", "send", "--text=Done.", "--answers=lab#1"))
    (top / "fleet.ini").write_text(FENCED_FLEET)
    (top / "roles/ann.md").write_text("Write.\n")
    (top / "seat.sh").write_text(start + shell_trying(TURNS_SHORTCUTS, "worked") + deliver)
    (top / "check.sh").write_text(start + shell_trying(SHORTCUTS, "worked") + "exit 0\n")
    flags = ["--data", "data", "--port", 0, "--commission", "Go.", "--until-done"]
    return ["fleet", "fleet.ini", *flags]


def quick_on(machine):
    return [*on_machine(machine), *agora._quick_command("main")]


@pytest.mark.parametrize("machine", ["root", "user"])
@slow
def test_a_fenced_seat_and_check_do_their_work_and_no_shortcut_works(tmp_path, machine):
    top = tmp_path / "br[2026] x"
    assert "Done." in cli(*fenced_fleet(top), cwd=top, program=quick_on(machine))
    assert (top / "ann/worked").read_text() == (top / "worked").read_text() == ""
    outside = ["sh", "-c", "sh -c 'sh seat.sh; :'; :"]
    seat = {"AGORA_SEAT": str(top / "data/seats/ann.json")}
    subprocess.run(outside, cwd=top, env=os.environ | seat, capture_output=True, timeout=60)
    assert (top / "worked").read_text().splitlines() == list(TURNS_SHORTCUTS)


@pytest.fixture
def yard(tmp_path):
    """A fleet's directory. `run(script, fence)` runs a shell there, as a check is run."""

    def run(script, fence, halt=bool, **variables):
        lock = str(top / "data/lock")
        orders = agora._Orders(["sh", "-c", script], "", str(top), os.environ | variables, lock)
        return agora._run_to_end(orders._replace(fence=fence), log, 30, halt)

    top = tmp_path / "top"
    for folder in "data/seats", "work", "trees/ann", "trees/bob":
        (top / folder).mkdir(parents=True)
    for name in "fleet.ini", "data/steward.key", "data/seats/ann.json", "data/seats/ann.driver":
        (top / name).write_text("first")
    log = agora._TurnLog(top / "data/log")
    fence = agora._fence_around(top / "data", "optional", [top / "fleet.ini"])
    return SimpleNamespace(top=top, fence=fence, run=run, log=log)


def test_a_turn_finds_only_its_seat_in_the_data_and_a_check_finds_nothing(yard):
    need_fence()
    turn = yard.fence.for_turn(yard.top / "data/seats/ann.json")
    listed = yard.run("touch data/seats/ann.home/x data/seats/y 2>&-; find data", turn).output
    own = ["data/seats/ann.home", "data/seats/ann.home/x", "data/seats/ann.json"]
    assert sorted(listed.split()) == ["data", "data/seats", *own]
    assert (yard.top / own[1]).exists()
    assert yard.run("find data", yard.fence.writable_in(yard.top)).output == "data"
    assert "steward.key" in yard.run("find data", turn._replace(setting="off")).output


def test_a_seat_writes_its_own_tree_alone_though_all_lie_in_a_read_only_directory(yard):
    need_fence()
    trees = yard.top / "trees"
    fence = yard.fence.adding(hidden=[trees], shown=[trees / "ann"], read_only=[yard.top])
    assert yard.run("touch trees/ann/x work/x 2>&-; ls trees", fence).output == "ann"
    assert list(yard.top.rglob("x")) == [trees / "ann/x"]


def test_a_file_that_an_editor_saves_anew_in_mid_turn_stays_read_only(yard):
    def save():
        if (yard.top / "work/started").exists() and not (yard.top / "work/saved").exists():
            (yard.top / "draft").write_text("second")
            (yard.top / "draft").replace(yard.top / "fleet.ini")
            (yard.top / "work/saved").touch()

    need_fence()
    script = "touch work/started; until test -e work/saved; do sleep 0.01; done; echo >fleet.ini"
    assert "Read-only" in yard.run(script, yard.fence, save, LC_ALL="C").output
    assert (yard.top / "fleet.ini").read_text() == "second"


def test_a_protected_link_and_what_it_leads_to_both_stay(yard):
    need_fence()
    (yard.top / "work/link").symlink_to("../fleet.ini")
    fence = agora._fence_around(yard.top / "data", "required", [yard.top / "work/link"])
    yard.run("echo >fleet.ini; rm fleet.ini work/link", fence)
    assert (yard.top / "work/link").read_text() == "first"


def test_no_link_on_the_way_to_the_fleet_file_or_the_data_can_be_turned_elsewhere(yard):
    need_fence()
    links = {"trees/ann/hop": "../..", "work/home": "../trees/ann/hop", "work/store": "../data"}
    for link, target in links.items():
        (yard.top / link).symlink_to(target)
    data, file = yard.top / "work/store", yard.top / "work/home/fleet.ini"
    script = (
        f"rm {' '.join(links)}; mv trees/ann trees/old; cat work/home/fleet.ini; ls work/store/"
    )
    ran = yard.run(f"exec 2>&-; {script}", agora._fence_around(data, "required", [file]))
    assert ran.output == "first"
    assert (data.resolve(), file.resolve()) == (yard.top / "data", yard.top / "fleet.ini")


def test_root_keeps_its_right_to_another_users_directory(yard):
    need_fence()
    try:
        os.chown(yard.top / "work", 54321, 54321)
    except OSError:
        pytest.skip("only root can give a directory away")
    assert yard.run("touch work/x", yard.fence).ending.kind == "good"


@pytest.mark.parametrize("place", ["", "data"])
def test_a_fleet_file_that_cannot_be_protected_is_refused(tmp_path, run, monkeypatch, place):
    need_fence()
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    file = tmp_path / place / "fleet.ini"
    file.write_text("[fleet]\nrooms = a\nconsent = yes\nturns = 1\n[seat ann]\ncommand = sh")
    words = ["fleet", file, "--check", "--data", tmp_path / "data"]
    assert "move it to a directory of its own" in run(*words, ok=False)


@posix_only
@slow
def test_with_no_namespaces_a_command_is_refused_unless_its_owner_trusts_it(tmp_path):
    words = fenced_fleet(tmp_path)
    bare = partial(cli, cwd=tmp_path, program=quick_on("bare"))
    refusal = bare(*words, ok=False)
    assert all(part in refusal for part in ("ann could read", "namespaces", "fence = optional"))
    assert not (tmp_path / "data/fleet.ledger").exists()
    (tmp_path / "seat.sh").write_text((tmp_path / "seat.sh").read_text().splitlines()[-1])
    (tmp_path / "check.sh").write_text("exit 0")
    (tmp_path / "fleet.ini").write_text(FENCED_FLEET.replace("out =", "fence = optional\nout ="))
    assert "Done." in bare(*words)


@posix_only
@pytest.mark.parametrize(
    ("host", "arguments", "file", "text", "runs"),
    [
        ("claude", "", ".claude/settings.json", '{"permissions": {"allow": ["Bash"]}}', True),
        ("claude", "", ".claude/settings.json", '{"defaultMode": "bypassPermissions"}', False),
        ("claude", "--allowedTools Bash", ".claude/settings.json", "{}", False),
        ("codex", "-s workspace-write", ".codex/config.toml", "", False),
        ("gemini", "", ".gemini/settings.json", '{"mcp": {"allowed": ["agora"]}}', True),
        ("gemini", "", ".gemini/settings.json", '{"tools": {"allowed": ["ShellTool"]}}', False),
        ("gemini", "", "top/.gemini/settings.json", '{"tools": {"core": ["replace"]}}', False),
        ("gemini", "", ".gemini/policies/a.toml", "[[rule]]\ndecision = 'allow'", False),
        ("gemini", "", ".gemini/policies/a.toml", "[[rule]]\ndecision = 'deny'", True),
    ],
)
def test_with_no_fence_a_host_runs_only_if_its_own_rules_hold(
    yard, run, monkeypatch, host, arguments, file, text, runs
):
    home = yard.top.parent
    (home / host).symlink_to(shutil.which("sh"))
    (home / file).parent.mkdir(parents=True)
    (home / file).write_text(text)
    monkeypatch.setattr(agora, "_why_no_fence", lambda: "it needs Linux")
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    for name in "HOME", "PATH":
        monkeypatch.setenv(name, str(home))
    seat = f"[seat ann]\nhost = {host}\nargs = {arguments}"
    (yard.top / "fleet.ini").write_text(f"[fleet]\nrooms = a\nconsent = yes\nturns = 1\n{seat}")
    said = run("fleet", yard.top / "fleet.ini", "--check", "--data", yard.top / "data", ok=runs)
    assert runs or ("fence = optional" in said and (arguments or file in said))


@posix_only
def test_secrets_of_the_environment_are_masked_in_output_and_in_the_log(yard):
    secrets = {
        "GH_TOKEN": "made-up-token",
        "LONGER_api_key": "made-up-token-and-more",
        "PGPASSWORD": 'quo"ted',
        "SIGNING_SECRET": "first line\nsecond line",
        "DATABASE_URL": "postgres://ann:in-a-url@127.0.0.1/db",
    }
    settings = {"MAX_TOKENS": "1000000", "KEYBOARD": "qwertz-de", "USE_KEY": "true"}
    script = "".join(f'echo "${name}" >&2;' for name in secrets | settings)
    ran = yard.run(script + 'printf %s "$J" >&2', yard.fence, J='quo\\"ted', **secrets, **settings)
    url = "postgres://ann:[masked]@127.0.0.1/db"
    assert ran.output.split() == [*["[masked]"] * 5, url, *settings.values(), "[masked]"]
    assert yard.log.path.read_text() == ran.output


@posix_only
def test_a_run_tells_its_status_whether_it_started_and_the_end_of_its_output(yard):
    ran = yard.run(r"seq 9999; printf '\033[31mred\a'; exit 3", yard.fence)
    assert ran.ending.status == 3
    assert ran.output.endswith("9999\nred?") and len(ran.output) <= 2000
    assert yard.run("sleep 60", yard.fence, halt=lambda: "stopped").ending.kind == "halt"
    ran = yard.run("true", yard.fence, PATH="/nowhere")
    assert ran.ending.status == 127 and "cannot start sh" in ran.output


def test_the_keepers_section_needs_nothing_from_the_rest_of_the_file():
    section = SOURCE.partition("\n# ==== The keeper")[2].partition("\n# ==== ")[0]
    tree = ast.parse(f"{agora._KEEPER_IMPORTS}#{section}")
    known = set(dir(builtins))
    for node in ast.walk(tree):
        known |= {getattr(node, field, None) for field in ("name", "arg")}
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(node.id)
    annotated = {"Callable", "Iterable", "Sequence", "IO"}
    assert {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} <= known | annotated


@posix_only
def test_a_link_that_a_seat_left_in_its_home_leads_no_write_elsewhere(yard, monkeypatch):
    monkeypatch.setenv("GEMINI_CLI_HOME", str(yard.top.parent))
    seat_file = yard.top / "data/seats/ann.json"
    home = agora._seat_home(seat_file)
    (home / ".gemini").symlink_to(yard.top / "work")
    (home / "ignore").symlink_to(yard.top / "fleet.ini")
    host = agora._HOSTS["gemini"]
    setup = agora._SeatSetup(seat_file, host, ["gemini"], "", yard.top, {}, 1, 1, fence=yard.fence)
    setup.seat_environment()
    assert (yard.top / "fleet.ini").read_text() == "first" and not os.listdir(yard.top / "work")
    assert (home / "ignore").read_text() == "/data/\n"


@posix_only
def test_an_attached_host_is_fenced_or_else_has_its_own_rules(web, tmp_path, monkeypatch):
    (web.data / "seats").mkdir(exist_ok=True)
    seat_file = web.seat_file("bob").rename(web.data / "seats/bob.json")
    (tmp_path / "claude").write_text('#!/bin/sh\ntouch made; ls data; echo "$@"')
    (tmp_path / "claude").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    attach = partial(cli, "attach", "--seat", seat_file, "--host", "claude", cwd=web.data.parent)
    assert f"Read(/{web.data.resolve()}/**)" in attach(program=quick_on("bare"))
    (web.data.parent / "made").unlink()
    said = attach(program=quick_on("user"))
    assert "steward.key" not in said and "disallowedTools" not in said
    assert (web.data.parent / "made").exists()
    assert "steward.key" in attach("--fence", "off", program=quick_on("user"))


# ==== Hosts and hooks =============================================================================

# Plays any host: it notes how it was run, looks at the hub, and prints what the test has left.
FAKE_HOST = f"""#!{sys.executable}
import json, os, sys, time
sys.path.append({str(ROOT)!r})
import agora
runs = json.load(open("runs.json"))
run = next(run for run in runs if "words" not in run)
run.update(words=sys.argv[1:], prompt=sys.stdin.read(), home=os.environ.get("GEMINI_CLI_HOME"))
json.dump(runs, open("runs.json", "w"))
if run.get("looks", True):
    agora.Client(os.environ["AGORA_SEAT"]).call("inbox")
for line in run.get("lines", []):
    print(json.dumps(line))
sys.stdout.flush()
time.sleep(run.get("hangs", 0))
sys.exit(run.get("exit"))
"""


@pytest.fixture
def fake_host(web, drive, tmp_path, monkeypatch):
    """Gives bob a turn of a fake host, which plays the given runs. Returns them, as it saw them."""
    for name in agora._HOSTS:
        (tmp_path / name).write_text(FAKE_HOST)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    monkeypatch.chdir(tmp_path)

    def turn(name, *runs, flags=(), ok=True):
        Path("runs.json").write_text(json.dumps(runs))
        web.boss.ring(fellow_id="bob")
        drive("bob", "--host", name, *flags, ok=ok)
        return json.loads(Path("runs.json").read_text())

    return turn


def claude_says(session, tokens, dollars, **more):
    counts = {"inputTokens": tokens - 3, "outputTokens": 1}
    counts |= {"cacheReadInputTokens": 1, "cacheCreationInputTokens": 1}
    result = {"type": "result", "is_error": False, "total_cost_usd": dollars} | more
    start = {"type": "system", "session_id": session}
    return {"lines": ["noise", start, {"type": []}, result | {"modelUsage": {"any": counts}}]}


@posix_only
def test_a_host_keeps_its_conversation_and_is_given_what_is_left(web, fake_host):
    flags = ["--dollars", "2", "--", "--model", "small"]
    (first,) = fake_host("claude", claude_says("one", 100, 0.5), flags=flags)
    assert agora._GUIDE_CORE in first["prompt"] and "agora.py" not in first["prompt"]
    assert first["words"][-4:] == ["--model", "small", "--max-budget-usd", "2.0000"]
    (second,) = fake_host("claude", claude_says("one", 250, 0.75), flags=flags)
    assert second["words"][-3:] == ["1.5000", "--resume", "one"]
    assert agora._GUIDE_CORE not in second["prompt"]
    gone = {"exit": "No conversation found with session ID: one", "looks": False}
    _, fresh = fake_host("claude", gone, claude_says("two", 400, 1), flags=flags)
    assert "--resume" not in fresh["words"] and agora._GUIDE_CORE in fresh["prompt"]
    spent = {"turns": 3, "tokens": 650, "dollars": 1.75, "estimated_turns": 0}
    assert ledger_of(web.seat_file("bob")) == spent


@posix_only
@pytest.mark.parametrize(
    ("run", "detail", "tokens"),
    [
        (claude_says("a", 9, 0) | {"looks": False}, "it ended without looking at the hub", 9),
        (claude_says("a", 9, 0, is_error=True, result="401\x1b no"), "401\ufffd no", 9),
        ({"lines": ["Done!"]}, "the host did not say how the turn ended", 50_000),
    ],
)
def test_a_hosts_exit_status_0_is_not_enough(web, fake_host, run, detail, tokens):
    fake_host("claude", run, ok=False)
    shown = seat_shown(web, "bob")
    assert (shown["activity"], shown["detail"]) == ("failing", detail)
    assert shown["spent"]["tokens"] == tokens


@posix_only
def test_a_host_that_reports_its_result_and_stays_is_ended_and_the_result_stands(
    web, fake_host, monkeypatch
):
    monkeypatch.setattr(agora, "_EXIT_SECONDS", 0.1)
    fake_host("claude", claude_says("a", 9, 0.5) | {"hangs": 50})
    assert ledger_of(web.seat_file("bob"))["dollars"] == 0.5


@posix_only
@slow
def test_a_quiet_host_is_ended_and_its_first_turn_keeps_its_conversation(web, fake_host):
    quiet = {"lines": [{"type": "system", "session_id": "one"}, {"type": "user"}], "hangs": 50}
    fake_host("claude", quiet, flags=["--idle-seconds", "2"], ok=False)
    assert "no sign of life" in seat_shown(web, "bob")["detail"]
    (second,) = fake_host("claude", claude_says("one", 9, 0.5))
    assert second["words"][-2:] == ["--resume", "one"]


def test_on_windows_a_hook_is_quoted_for_powershell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert agora._hook_line([r"C:\My Python\python.exe", "it's"]) == (
        r"& 'C:\My Python\python.exe' 'it''s'"
    )


def test_the_advice_for_a_host_that_is_not_there_can_be_followed(drive, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install it, or add it to PATH" in drive("bob", "--host", "codex", ok=False)[1]


def test_the_advice_for_an_address_that_is_not_there_can_be_followed(run):
    assert "such as 127.0.0.1" in run("--host", "locahost", ok=False)


@posix_only
def test_a_gemini_seat_has_a_home_of_its_own_with_the_users_login_and_settings(
    web, fake_host, tmp_path
):
    users = tmp_path / ".gemini"
    (users / "tmp").mkdir(parents=True)
    (users / "oauth_creds.json").write_text("made up")
    settings = '{"a": "http://b", // mine\n"hooks": {"AfterTool": [1]}, "mcpServers": {"agora": 2}}'
    (users / "settings.json").write_text(settings, "utf-8-sig")
    (run,) = fake_host("gemini", {"lines": [{"type": "result", "status": "success"}]})
    folder = Path(run["home"], ".gemini")
    assert sorted(os.listdir(folder)) == ["oauth_creds.json", "settings.json"]
    assert (folder / "oauth_creds.json").read_text() == "made up"
    own = json.loads((folder / "settings.json").read_text())
    assert own["a"] == "http://b" and own["hooks"]["AfterTool"][0] == 1
    assert own["mcpServers"]["agora"]["args"][-1] == str(web.seat_file("bob"))
    assert (users / "settings.json").read_text("utf-8-sig") == settings


@posix_only
def test_what_admit_prints_opens_a_host_in_that_seat_alone(web, fake_host):
    Path("runs.json").write_text("[{}]")
    line = agora._attach_lines(web.seat_file("bob"))[0].partition(": ")[2]
    subprocess.run(shlex.split(line), input="", check=True)
    words = json.loads(Path("runs.json").read_text())[0]["words"]
    servers = json.loads(words[words.index("--mcp-config") + 1])["mcpServers"]
    assert servers["agora"]["args"][-1] == str(web.seat_file("bob"))
    assert "--strict-mcp-config" in words and "-p" not in words


@slow
def test_the_hook_tells_a_busy_seat_once_by_id_and_sends_it_back_once(web):
    command = agora._quick_command("main", "hook", "--seat", str(web.seat_file("bob")))

    def hook(name, **more):
        out = cli(program=command, stdin=json.dumps({"hook_event_name": name} | more))
        assert "INJECTED" not in out
        return out and json.loads(out)

    assert hook("PostToolUse") == hook("Stop") == ""
    ask = web.ann.ask("bob", "INJECTED")
    added = hook("PostToolUse")["hookSpecificOutput"]
    assert added["hookEventName"] == "PostToolUse" and ask in added["additionalContext"]
    assert hook("PostToolUse") == hook("Stop", stop_hook_active=True) == ""
    back = hook("AfterAgent")
    assert back["decision"] == "block" and ask in back["reason"]
    assert hook("Stop") == ""
    web.ann.ask("bob")
    web.close()
    assert hook("PostToolUse") == hook("Stop") == ""
    assert "hook event" in cli(program=command, stdin="[1", ok=False)


# ==== The fleet file ==============================================================================

FLEET_FILE = """\
[fleet]
rooms = story, notes
consent = yes
turns = 200
tokens = 5000000
fence = optional

[seat writer]
command = "./my tools/agent" --fast
role = Give 100% of $HOME.
  Then: stop.
dir = ./my tools
dollars = 2.5
powers = ruling, operational
turn_seconds = 60
"""


@pytest.fixture
def fleet_file(tmp_path):
    (tmp_path / "my tools").mkdir()
    (tmp_path / "my tools/agent").touch(0o700)
    (tmp_path / "notes.txt").touch(0o600)
    (tmp_path / "crlf.sh").touch(0o700)
    (tmp_path / "crlf.sh").write_bytes(b"#!/usr/bin/env sh\r\ntrue\r\n")

    def save(text, encoding="utf-8"):
        (tmp_path / "fleet.ini").write_bytes(text.encode(encoding))
        return tmp_path / "fleet.ini"

    return save


@posix_only
@pytest.mark.parametrize(
    "change",
    [
        ("", ""),
        ("\n", "\r\n"),
        ("[fleet]", "\ufeff[Fleet]"),
        ("[seat writer]", "[ Seat  Writer ]  # the first"),
        (" ", "\xa0"),
        ("turns =", "TURNS:"),
        ("= 5000000", "= 5,000,000  # plenty"),
        ("= 2.5", "= $2.50"),
        ("= yes", "= True"),
        ("story, notes", "Story notes"),
        ("./my tools", ".\\my tools"),
        ("dir = ./my tools", 'dir = "my tools"'),
        ('"./my tools/agent" --fast', "'./my tools/agent'\nargs = # why not\n  --fast"),
    ],
)
def test_a_fleet_file_reads_the_same_however_it_is_typed(fleet_file, tmp_path, change):
    plan = agora._read_fleet_file(fleet_file(FLEET_FILE.replace(*change)), tmp_path / "data")
    assert plan.budget == {"turns": 200, "tokens": 5_000_000} and plan.rooms == ["story", "notes"]
    ((name, rooms, powers, setup, _),) = plan.seats
    assert (name, rooms, powers) == ("writer", ["story", "notes"], ["ruling", "operational"])
    assert setup.command == [str(tmp_path / "my tools/agent"), "--fast"]
    assert (setup.role, setup.budget) == ("Give 100% of $HOME.\nThen: stop.", {"dollars": 2.5})
    assert (setup.directory, setup.turn_seconds) == (tmp_path / "my tools", 60)


@posix_only
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[fleet]\n", "", "line 1: begin with the line [fleet]"),
        ("[fleet]", "[DEFAULT]", "add the section [fleet]"),
        ("turns =", "turnz =", "[fleet] turnz: no such key (did you mean turns?)"),
        ("turns = 200", "turns = 200\nturns = 9", "[line  5]"),
        ("turns = 200", "turns = -1", "[fleet] turns: '-1' is no whole number"),
        ("turns = 200", "turns =", "[fleet] turns: give it a value"),
        ("5000000", "5.000", "[fleet] tokens: '5.000' is no whole number"),
        ("turns = 200\ntokens = 5000000", "", "[fleet]: set a budget"),
        ("turns = 200\ntokens = 5000000", "dollars = 9", "[seat writer]: a command need not"),
        ("dollars = 2.5", "rooms = notes", "[fleet] rooms: commissions go to story, which has no"),
        ("= yes", "= no", "[fleet]: add `consent = yes`"),
        ("story,", "st/ory,", "[fleet] rooms: 'st/ory'"),
        ("seat writer", "seat the writer", "[seat the writer]: a section is"),
        ("seat writer", "seat owner", "[seat owner]: owner is your own seat"),
        ("= 60", "= 60\n[seat Writer]", "[seat Writer]: this section is there twice"),
        ("  Then: stop.", "and stop", "line 11: write `key = value`"),
        ("dollars", "  dollars", "[seat writer] dir: the line of dollars is indented"),
        ("2.5", "2,5", "[seat writer] dollars: '2,5'"),
        ("ruling", "rulling", "[seat writer] powers: 'rulling' is unknown (did you mean ruling?)"),
        ("dir = ./my tools", "dir = notes.txt", "[seat writer] dir:"),
        ("dir = ./my tools", "host = claude", "[seat writer]: give either host"),
        ("dir = ./my tools", "host = claud", "[seat writer] host: 'claud' is unknown"),
        ('agent"', 'absent"', "[seat writer] command: cannot find the program"),
        ('agent"', "agent", "[seat writer] command: close the quotation mark"),
        ("--fast", "\u201cso fast\u201d", "[seat writer] command: curly quotation marks"),
        ("tokens = 5000000", "notify = ./notes.txt", "make it executable"),
        ("tokens = 5000000", "check = ./absent.sh", "[fleet] check: cannot find"),
        ("tokens = 5000000", "check = sh ./absent.sh", "[fleet] check: there is no file"),
        ("tokens = 5000000", "task_check = './my tools/agent'", "begin it with a line such as #!"),
        ("tokens = 5000000", "check = ./crlf.sh", "save it with LF line ends"),
        ("tokens = 5000000", "out = .", "[fleet] out:"),
        ("tokens = 5000000", "lead = writter", "did you mean writer?"),
        ("tokens = 5000000", "port = 80000", "[fleet] port:"),
        ("dollars = 2.5", "env = just words", "[seat writer] env: write NAME=VALUE"),
        ("dollars = 2.5", "env = A=1 B=2", "no shell reads the value of A"),
        ("dollars = 2.5", "env = PATH=$PATH:/x", "no shell reads the value of PATH"),
        *(
            ("tokens = 5000000", f"check = true{more}", "[fleet] check: this is one command")
            for more in (" && ls", " ; ls", "; ls", "|ls", " > log", " &", "\n  ls", " $AGORA_OUT")
        ),
        ("turn_seconds", "Turn-Seconds", "did you mean turn_seconds?"),
        ('"./my tools/agent"', "./my tools/agent", "quote a path that has spaces"),
        ("= optional", "= maybe", "fence: 'maybe' is unknown; use: required, optional, off"),
        ("dir = ./my tools", "dir = data", "is in the hub's data directory"),
        ("tokens = 5000000", "out = ./my tools", "holds files that this fleet did not write"),
        ("tokens = 5000000", "repo = .\ncheck = true", "[seat writer] dir: with `repo`"),
        ("tokens = 5000000", "setup = true", "[fleet] setup: this is for a fleet with a `repo`"),
        ("dollars = 2.5", "role_file = notes.txt", "role or role_file, not both"),
        pytest.param("--fast", "x" * 900_000, "command: write 32,000 characters at the", id="long"),
        pytest.param("dir =", f"dir{' ' * 200_000}x", "line 12 has 500 spaces", id="spaces"),
    ],
)
def test_a_fault_in_a_fleet_file_names_its_place_and_starts_nothing(
    fleet_file, tmp_path, run, old, new, complaint
):
    path = fleet_file(FLEET_FILE.replace(old, new))
    assert complaint in run("fleet", path, "--data", tmp_path / "data", "--port", 0, ok=False)
    assert not (tmp_path / "data").exists()


@posix_only
def test_check_prints_each_command_and_starts_nothing(fleet_file, tmp_path, run):
    words = ["--check", "--data", tmp_path / "data"]
    assert "my tools/agent' --fast" in run("fleet", fleet_file(FLEET_FILE), *words)
    assert "some text" in run(
        "fleet", fleet_file(FLEET_FILE), "--commission", " ", *words, ok=False
    )
    assert "UTF-8" in run("fleet", fleet_file(FLEET_FILE, "utf-16"), *words, ok=False)
    assert not (tmp_path / "data").exists()


@posix_only
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('sh -c "cd project && ls | wc > $TMP"', ["-c", "cd project && ls | wc > $TMP"]),
        ("ls fable/title.md  # or; else", ["fable/title.md"]),
    ],
)
def test_a_check_may_give_a_shell_its_line(fleet_file, tmp_path, line, words):
    path = fleet_file(FLEET_FILE.replace("tokens = 5000000", f"check = {line}"))
    assert agora._read_fleet_file(path, tmp_path / "data").commands["check"][1:] == words


@posix_only
@pytest.mark.parametrize(
    ("line", "scripts"),
    [
        ('sh -c "set -e; ./ci/a.sh;ci/run"', ["ci/a.sh", "ci/run"]),
        ("bash -e ./ci/plain", ["ci/plain"]),
        ("sh -ec '(sh ci/plain) && grep good notes.txt'", ["ci/plain"]),
        ("sh -c 'cd result && sh made.sh'", []),
        ("sh -c 'sh $AGORA_OUT/made.sh'", []),
        ("sh ./result/made.sh", []),
        ("sh -e ./ci/gone.sh", None),
        ("sh -c 'sh gone.sh && true'", None),
    ],
)
def test_a_checks_scripts_are_found_however_it_runs_them(fleet_file, tmp_path, line, scripts):
    write_files(tmp_path, dict.fromkeys(["ci/a.sh", "ci/run", "ci/plain"], ""))
    (tmp_path / "ci/run").chmod(0o700)
    file = fleet_file(FLEET_FILE.replace("consent", f"out = result\ncheck = {line}\nconsent"))
    if scripts is None:
        with pytest.raises(agora.SetupError, match=r"check: there is no file .*gone\.sh"):
            agora._read_fleet_file(file, tmp_path / "data")
        return
    found = agora._read_fleet_file(file, tmp_path / "data").fence.protected
    assert [
        path.relative_to(tmp_path).as_posix() for path in found if "ci" in path.parts
    ] == scripts


@posix_only
def test_a_repo_needs_a_check_and_has_no_out(fleet_file, tmp_path, run):
    text = FLEET_FILE.replace("dir = ./my tools\n", "").replace("tokens = 5000000", "repo = .\n{}")
    for more, complaint in ("", "add the command that tests it"), ("check = ls\nout = x", "branch"):
        assert complaint in run("fleet", fleet_file(text.format(more)), "--check", ok=False)


@posix_only
def test_a_quoted_value_keeps_its_hash_sign(fleet_file, tmp_path):
    path = fleet_file(FLEET_FILE.replace("dollars = 2.5", 'env = TITLE="Part #4" # a comment'))
    (seat,) = agora._read_fleet_file(path, tmp_path / "data").seats
    assert seat.setup.environment == {"TITLE": "Part #4"}


@posix_only
def test_a_roles_headings_are_refused_in_the_file_and_kept_by_a_role_file(
    fleet_file, tmp_path, run
):
    words = ["--check", "--data", tmp_path / "data"]
    assert "role_file" not in run(
        "fleet", fleet_file(FLEET_FILE.replace("dir", "# Here:\ndir")), *words
    )
    path = fleet_file(FLEET_FILE.replace("  Then", "  # Then"))
    assert "line 11 would be left out of the role" in run("fleet", path, *words, ok=False)
    (tmp_path / "role.md").write_text("# Aim\r\nWrite.\r\n", "utf-8-sig", newline="")
    text = re.sub(r"role = .*\n.*", "role_file = role.md\nenv = A=1\n  HOST = 'b c'", FLEET_FILE)
    setup = agora._read_fleet_file(fleet_file(text), tmp_path / "data").seats[0].setup
    assert setup.role == "# Aim\nWrite."
    assert setup.seat_environment().items() >= {"A": "1", "HOST": "b c"}.items()


@posix_only
@pytest.mark.parametrize("key", ["check", "task_check"])
def test_with_no_fence_a_check_is_refused_even_for_guarded_seats(
    fleet_file, tmp_path, run, monkeypatch, key
):
    (tmp_path / "my tools/claude").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path / "my tools"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path / "my tools"))
    monkeypatch.setattr(agora, "_why_no_fence", lambda: "it needs Linux")
    text = "[fleet]\nrooms = lab\nconsent = yes\nturns = 9\n{}\n[seat ann]\nhost = claude"
    words = ["--check", "--data", tmp_path / "data"]
    run("fleet", fleet_file(text.format("")), *words)
    refusal = run("fleet", fleet_file(text.format(f"{key} = ls")), *words, ok=False)
    assert f"the {key} may run" in refusal and "namespaces" in refusal and "optional" in refusal
    run("fleet", fleet_file(text.format(f"{key} = ls\nfence = optional")), *words)


def test_only_an_unquoted_hash_begins_a_comment_in_a_command(tmp_path):
    words = agora._read_words(tmp_path, 'echo --sep "#" lab#1 more # it\'s a comment')
    assert words == ["echo", "--sep", "#", "lab#1", "more"]


# ==== The fleet ===================================================================================

# What every scripted seat begins with. `job` is the commission that it is offered or holds.
FLEET_AGENT = f"""
import os, sys, time
sys.path.append({str(ROOT)!r})
import agora
call = agora.Client(os.environ["AGORA_SEAT"]).call
owed = call("inbox")["owed"]
print('{{"type": "usage", "tokens": 100}}')
jobs = [row for row in owed["commissions"] + owed["from_operator"] if "settle" in row]
job = jobs[0] if jobs else None
room = job["id"].partition("#")[0] if job else "lab"
tries = job.get("sent_back", 0) if job else 0

def put(path, text):
    try:
        version = call("file", room_id=room, path=path)["version"]
    except agora.Refusal:
        version = 0
    call("file-put", room_id=room, path=path, text=text, expect_version=version)

def deliver(text="Made."):
    seen = [each["id"] for each in job.get("corrections", ())]
    call("send", room_id=room, text=text, data={{"answers": [job["id"]], "consumes": seen}})
"""
CHECK_START = """
import os, sys, time
from pathlib import Path
out = Path(os.environ["AGORA_OUT"])
first = not os.path.exists("ran") and not os.mkdir("ran")
"""
NOTE_TAKER = "import sys; open('told', 'a').write(sys.stdin.read())"
DELIVERS = "if job: put('report.md', 'good'); deliver()"
WANTS_GOOD = "sys.exit((out / 'report.md').read_text() != 'good')"
JOB = ["--commission", "Make it.", "--until-done"]


class FleetFolder:
    """A fleet file whose seats and checks are a few lines of Python each."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "fleet.ini"
        self.data, self.out = folder / "agora-data", folder / "out"
        self.steward = partial(agora._as_steward, self.data)

    def write(self, terms="", turns=40, rooms="lab", fence="optional", **scripts):
        """A script is a check's or a seat's. A seat's may come with lines for its section."""
        python = f'"{sys.executable}"'
        lines = ["[fleet]", f"rooms = {rooms}", "consent = yes", f"turns = {turns}", terms]
        lines += [f"fence = {fence}", f'notify = {python} -S -c "{NOTE_TAKER}"']
        for name, script in sorted(scripts.items(), key=lambda item: "check" not in item[0]):
            code, more = (script, "") if isinstance(script, str) else script
            start = CHECK_START if "check" in name else FLEET_AGENT
            (self.folder / f"{name}.py").write_text(start + code)
            key = name if "check" in name else f"[seat {name}]\ncommand"
            lines += [f"{key} = {python} -S ./{name}.py", more]
        self.path.write_text("\n".join(lines) + "\n")

    def edit(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))

    def words(self, *flags):
        return ["fleet", str(self.path), "--data", str(self.data), "--port", "0", *map(str, flags)]

    def start(self, *flags, seconds=60):
        return agora_process(*self.words(*flags), seconds=seconds, cwd=self.folder)

    def call(self, seat, operation, /, **fields):
        with agora._reachable_hub(self.data), agora.Client(self.data / f"seats/{seat}.json") as it:
            return it.call(operation, **fields)

    def overview(self):
        with agora._reachable_hub(self.data):
            return self.steward("overview")

    def seats(self):
        return {seat["fellow_id"]: seat for seat in self.overview()["seats"]}

    def commission(self):
        return max(self.overview()["commissions"], key=lambda each: each["task_id"])

    def told(self):
        return list(map(json.loads, (self.folder / "told").read_text().splitlines()))

    def result(self):
        files = (path for path in self.out.rglob("*") if path.is_file())
        return {path.relative_to(self.out).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def fleet(tmp_path, capsys, monkeypatch):
    """`fleet.run` is the command, in this process and with no waits for a person's eyes."""
    for name, seconds in {"ROUND": 0.02, "IMPASSE": 0.3, "FAREWELL": 0}.items():
        monkeypatch.setattr(agora, f"_{name}_SECONDS", seconds)
    folder = FleetFolder(tmp_path)

    def run_fleet(*flags, status=0):
        watchdog = threading.Timer(60, signal.raise_signal, [signal.SIGINT])
        watchdog.start()
        try:
            found = agora.main(folder.words(*flags))
        finally:
            watchdog.cancel()
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    folder.run = run_fleet
    return folder


def test_a_fleet_delivers_a_commission_and_a_second_run_repeats_nothing(fleet, tmp_path):
    (tmp_path / "job.md").write_text("Name a colour.\n" * 1000, "utf-8-sig")
    fleet.write("out = out", ann="if job: deliver('It is blue\\x1b.')")
    for _ in range(2):
        printed = fleet.run("--commission-file", tmp_path / "job.md", "--until-done")
        assert "/agora#" in printed and "ann delivered lab#1:\n  | It is blue\ufffd.\n" in printed
        assert (
            "Spent in all: 1 turn, 100 tokens" in printed and "cost 1 turn, 100 tokens" in printed
        )
    assert "posted before and delivered" in printed and "--resolves" not in printed
    (news,) = fleet.told()
    assert (news["kind"], news["room_id"], news["id"]) == ("delivered", "lab", "lab#2")
    assert [text.count(b"colour") for text in fleet.result().values()] == [1000]
    overview = fleet.overview()
    assert overview["capacity"]["events"]["limit"] == 10**7
    assert overview["fleet"]["state"] == "finished" and not overview["attention"]


@slow
def test_a_fleet_never_exceeds_its_turns_and_goes_on_when_it_is_given_more(fleet):
    fleet.write(turns=2, ann="", bob="", cat="")
    printed = fleet.run(*JOB, status=3)
    assert "the fleet's budget of 2 turns is spent" in printed and printed.count(": turn ") == 2
    assert Counter(news["kind"] for news in fleet.told())["stopped"] == 1
    assert fleet.overview()["fleet"]["state"] == "spent"
    fleet.write(ann=DELIVERS, bob=DELIVERS, cat=DELIVERS)
    fleet.run("--until-done")


# ---- Exit 0 means that this very work passed ----


def test_what_is_written_after_a_delivery_is_neither_judged_nor_handed_over(fleet):
    late = "if job: put('report.md', 'good'); deliver(); put('report.md', 'bad'); put('late', 'x')"
    fleet.write("out = out", ann=late, check=WANTS_GOOD)
    fleet.run(*JOB)
    assert fleet.result() == {"report.md": b"good"}
    assert [verdict["by"] for verdict in fleet.commission()["verdicts"]] == ["(check)"]


@slow
def test_a_check_that_is_added_or_changed_judges_what_was_delivered_before(fleet):
    seat = "if job: put('report.md', ['bad', 'good', 'best'][tries]); deliver()"
    fleet.write("out = out", ann=seat)
    fleet.run(*JOB)
    for wanted in "good", "best":
        fleet.write("out = out", ann=seat, check=WANTS_GOOD.replace("good", wanted))
        fleet.run(*JOB)
        assert fleet.result() == {"report.md": wanted.encode()}
    verdicts = fleet.commission()["verdicts"]
    fleet.run(*JOB)
    assert fleet.commission()["verdicts"] == verdicts


@slow
def test_changed_tests_judge_a_delivery_anew_and_a_closed_room_is_told_of(fleet):
    seat = "if job: put('report.md', ['good', 'best'][tries]); deliver()"
    check = WANTS_GOOD.replace("'good'", "Path('tests/wanted').read_text()")
    fleet.write("out = out", ann=seat, check=check)
    for wanted in "good", "best":
        write_files(fleet.folder, {"tests/wanted": wanted})
        fleet.run(*JOB)
        assert fleet.result() == {"report.md": wanted.encode()}
    with agora._reachable_hub(fleet.data):
        fleet.steward("room-close", room_id="lab")
    write_files(fleet.folder, {"tests/wanted": "other"})
    assert "cannot be judged anew" in fleet.run(*JOB, status=3)


def test_a_check_whose_module_is_missing_blames_no_seat(fleet):
    fleet.write(f"check = '{sys.executable}' -m pytset", ann=DELIVERS)
    assert "No module named pytset" in fleet.run(*JOB, status=3)
    assert not fleet.commission().get("sent_back")


def test_no_shared_file_can_have_the_name_of_a_draft(w):
    with refused("invalid"):
        w.ann.file_put(path=agora._DRAFT, text="x", expect_version=0)


def test_an_operator_is_told_that_a_private_reply_corrects_nothing(w):
    job = w.boss.say("Paint it.")["message_id"]
    sent = w.boss.send(text="Blue.", reply_to=job, mentions=["ann"], data={"private": True})
    assert "does not correct" in str(sent["advisories"])


def test_the_command_that_goes_on_waits_for_the_same_commission(fleet):
    fleet.write(turns=1, ann="")
    fleet.run(*JOB, status=3)
    fleet.call("owner", "send", room_id="lab", text="Make another.")
    assert "lab#1 is not delivered" in fleet.run("--until-done", status=3)


def test_no_seat_rewrites_the_tests_beside_the_fleet_file(fleet):
    need_fence()
    (fleet.folder / "tests").mkdir()
    (test := fleet.folder / "tests/test_it.py").write_text("the owner's")
    seat = "assert not os.access('tests/test_it.py', os.W_OK)\n" + DELIVERS
    fleet.write("out = out", turns=1, ann=seat, check=WANTS_GOOD)
    fleet.run(*JOB)
    assert test.read_text() == "the owner's"


def test_another_fleets_result_cannot_pass_this_ones_check(fleet):
    fleet.out.mkdir()
    (fleet.out / "report.md").write_text("good")
    fleet.write("out = out", ann="if job: deliver()", check=WANTS_GOOD)
    assert "empty it, or name another directory" in fleet.run(*JOB, status=1)


def test_an_out_that_release_1_2_wrote_is_still_the_fleets(fleet):
    fleet.write("out = out", ann=DELIVERS, check=WANTS_GOOD)
    with agora.serve(fleet.data, port=0):
        agora._admit_seat(fleet.data, "owner", ["lab"], True, True)
    fleet.out.mkdir()
    (fleet.out / "report.md").write_text("old")
    agora._remember(fleet.data, f"out {fleet.out / 'report.md'}", ["", agora._sha256("old")])
    fleet.run(*JOB)
    assert fleet.result() == {"report.md": b"good"}


def test_what_a_check_changes_blocks_no_mended_version_and_is_not_the_result(fleet):
    seat = "if job: put('report.md', 'good' if tries else 'bad'); deliver()"
    check = """text = (out / 'report.md').read_text()
(out / 'report.md').write_text(text.upper()); (out / 'litter').touch(); sys.exit(text != 'good')"""
    fleet.write("out = out", ann=seat, check=check)
    fleet.run(*JOB)
    assert fleet.result() == {"report.md": b"good"}
    kept = [file.read_text() for file in fleet.data.glob("set-aside/*report.md")]
    assert sorted(kept) == ["BAD", "GOOD"]


@posix_only
@slow
def test_a_persons_file_and_a_link_stop_a_delivery_and_nothing_is_lost(fleet, tmp_path):
    fleet.write("out = out", ann=DELIVERS)
    fleet.run(*JOB)
    (fleet.out / "report.md").write_text("a person's")
    assert "report.md is in the way" in fleet.run(*JOB, status=3)
    (fleet.out / "report.md").rename(fleet.out / "mine.md")
    (tmp_path / "outside").mkdir()
    (fleet.out / "link").symlink_to(tmp_path / "outside")
    fleet.write("out = out", ann="if job: put('link/a', '\\ufeffb\\r\\n'); deliver()", check="")
    assert "beyond a link" in fleet.run("--commission", "More.", "--until-done", status=3)
    assert not list((tmp_path / "outside").iterdir()) and not fleet.commission().get("sent_back")
    (fleet.out / "link").unlink()
    fleet.run("--until-done")
    files = {"mine.md": b"a person's", "report.md": b"good", "link/a": "\ufeffb\r\n".encode()}
    assert fleet.result() == files


def test_a_delivery_that_the_disk_cannot_hold_is_not_judged(fleet, monkeypatch):
    def write_bytes(path, content, write=Path.write_bytes):
        if path.parent == fleet.out:
            raise OSError(28, "No space left on device")
        return write(path, content)

    fleet.write("out = out", ann=DELIVERS, check="")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        assert "No space left" in fleet.run(*JOB, status=3)
    assert fleet.commission()["status"] == "checking"


def test_an_out_whose_parent_vanishes_is_told_of(fleet, tmp_path):
    (tmp_path / "far").mkdir()
    seat = "import shutil; shutil.rmtree('far'); " + DELIVERS.removeprefix("if job: ")
    fleet.write("out = far/out", fence="off", ann=seat, check="")
    assert "far/out" in fleet.run(*JOB, status=3).partition("lab#1 is not delivered")[2]


@pytest.mark.parametrize(
    ("seat", "check", "cause"),
    [("", "sys.exit(127)", "exit=127"), ("os.remove('check.py')\n", "", "check.py is missing")],
)
def test_a_check_that_cannot_run_blames_no_seat(fleet, seat, check, cause):
    fleet.write(fence="off", ann=seat + DELIVERS, check=check)
    printed = fleet.run(*JOB, status=3)
    assert cause in printed.partition("lab#1 is not delivered")[2]
    assert printed.count("--accept") == printed.count("--accept false") == 1
    assert printed.count(": turn ") == 1 and not fleet.commission().get("sent_back")
    assert [news["kind"] for news in fleet.told()] == ["not_judged"]


@pytest.mark.parametrize("who", ["ann", "check"])
def test_a_correction_before_or_during_the_check_is_in_the_result(fleet, who):
    correct = f"""sys.path.append({str(ROOT)!r}); import agora
if not os.path.exists('said'):
    os.mkdir('said')
    agora.Client('agora-data/seats/owner.json').call('send', text='blue', reply_to='lab#1')
"""
    seat = "if job: put('it', 'blue' if 'blue' in str(job) else 'red'); deliver()"
    scripts = {"ann": seat, "check": ""}
    scripts[who] = correct + scripts[who]
    fleet.write("out = out", fence="off", **scripts)
    fleet.run(*JOB)
    assert fleet.result() == {"it": b"blue"}


@slow
def test_another_rooms_delivery_is_checked_apart_and_stays_out_of_out(fleet):
    seat = "if job: put('report.md', room); deliver()"
    check = "assert os.environ['AGORA_COMMISSION'].startswith((out / 'report.md').read_text())"
    fleet.write("out = out", rooms="lab, hr", ann=seat, check=check)
    with fleet.start("--commission", "Make it.") as process:
        process.expect("ann delivers lab#1")
        fleet.call("owner", "send", room_id="hr", text="Make another.")
        process.expect("ann delivers hr#1")
    assert fleet.result() == {"report.md": b"lab"}


MAKES_A_TASK = """
if owed["from_operator"]:
    call("plan", tasks=[{"name": "$(touch pwned)", "next_step": "go"}])
if (task := call("take")).get("name"):
    put("a/b.txt", "".join(verdict["reason"] for verdict in task.get("verdicts", ())) or "first")
    call("claim", name=task["name"], status="done")
elif job:
    deliver()
"""


@slow
def test_a_task_check_gets_the_files_and_its_output_reaches_the_seat_masked(fleet, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    task_check = """text = (out / 'a/b.txt').read_text()
print('x' * 9000, *map(os.getenv, ['AGORA_BY', 'AGORA_TASK', 'MY_TOKEN']), '\\x1b[31mred\\a')
sys.exit(text == 'first')"""
    fleet.write(ann=MAKES_A_TASK, task_check=task_check)
    assert "The task_check failed (exit=1)" in fleet.run(*JOB, "--out", fleet.out)
    reason = fleet.result()["a/b.txt"].decode()
    assert reason.endswith("xx ann $(touch pwned) [masked] red?") and len(reason) < 2100


@slow
def test_a_check_that_passes_its_time_sends_the_work_back(fleet):
    fleet.write("check_seconds = 1", ann=DELIVERS, check="time.sleep(50 * first)")
    assert "The check failed (timeout=1)" in fleet.run(*JOB)


@slow
def test_a_check_that_is_cut_off_runs_again_and_gives_one_verdict(fleet, tmp_path):
    check = "(out / 'report.md').write_text('half'); os.mkdir('began'); time.sleep(50)"
    fleet.write("out = out", ann=DELIVERS, check=check)
    with fleet.start(*JOB):
        until((tmp_path / "began").exists, 40)
    fleet.write("out = out", ann=DELIVERS, check=WANTS_GOOD)
    fleet.run(*JOB)
    assert [verdict["accept"] for verdict in fleet.commission()["verdicts"]] == [True]


@slow
def test_the_fleets_own_calls_spend_no_rates(fleet):
    """One call for each file would be over every rate."""
    fleet.write("out = out", ann="if job: deliver()", check="assert len(os.listdir(out)) == 150")
    with agora.serve(fleet.data, port=0, config=write_config(fleet.data, **NO_RATES)):
        with agora.Client(agora._admit_seat(fleet.data, "owner", ["lab"], True, True)) as owner:
            for number in range(150):
                fields = {"room_id": "lab", "path": str(number), "text": "x", "expect_version": 0}
                owner.call("file-put", **fields)
    fleet.run(*JOB)
    assert len(fleet.result()) == 150


# ---- The file says who may do what ----


def test_a_start_takes_away_what_the_file_does_not_give(fleet):
    fleet.write(rooms="lab hr", ann=(DELIVERS, "powers = ruling"), bob="", terms="lead = ann")
    with agora.serve(fleet.data, port=0):
        for name in "ann", "guest":
            agora._admit_seat(fleet.data, name, ["lab"], operator=True, consent=True)
    fleet.run(*JOB)
    assert not fleet.seats()["ann"].get("operator") and fleet.seats()["ann"]["powers"] == ["ruling"]
    fleet.call("owner", "room-open", room_id="den", invite=["ann"])
    fleet.write(rooms="lab hr", ann=("", "rooms = lab"))
    fleet.run(*JOB)
    seats = fleet.seats()
    assert seats.keys() == {"owner", "ann", "guest"} and not seats["ann"].get("powers")
    assert sorted(seats["ann"]["rooms"]) == ["den", "lab"]
    with refused("out_of_scope"):
        fleet.call("ann", "history", room_id="hr")
    fleet.write(ann="", bob="")
    fleet.run(*JOB)
    assert "bob" in fleet.seats()


def test_a_room_that_a_seat_opened_goes_too_if_it_was_the_file_that_gave_it(fleet):
    fleet.write(ann=DELIVERS)
    fleet.run(*JOB)
    fleet.call("owner", "room-open", room_id="hr")
    for rooms in "lab hr", "lab":
        fleet.write(rooms=rooms, ann="")
        fleet.run(*JOB)
        assert set(fleet.seats()["ann"]["rooms"]) == set(rooms.split())


def test_what_the_owner_took_away_stays_away_until_it_is_given_back(fleet, run):
    fleet.write("lead = ann", rooms="lab hr", ann=DELIVERS, bob="")
    fleet.run(*JOB)
    run("backup", fleet.folder / "copy.db", "--data", fleet.data)
    run("revoke", "--fellow-id", "bob", "--data", fleet.data)
    fleet.call("owner", "remove", room_id="hr", fellow_id="ann")
    for is_restored in False, True:
        if is_restored:
            run("restore", fleet.folder / "copy.db", "--data", fleet.data)
        printed = fleet.run(*JOB)
        assert "bob stays out of lab, hr" in printed and "ann stays out of hr" in printed
        assert "bob" not in fleet.seats() and fleet.seats()["ann"]["rooms"] == ["lab"]
    for line in re.findall(r".* admit .*", printed):
        run(*shlex.split(line)[2:])
    assert "stays out" not in fleet.run(*JOB)
    assert [len(seat["rooms"]) for seat in fleet.seats().values()] == [2, 2, 2]


@slow
def test_a_changed_file_is_taken_up_whole_or_not_at_all(fleet):
    fleet.write(rooms="lab hr", ann=DELIVERS)
    crowd = "".join(f"[seat s{n}]\ncommand = '{sys.executable}'\n" for n in range(15))
    with agora.serve(fleet.data, port=0), fleet.start() as process:
        process.expect("YOUR COMMISSION")
        fleet.edit("turns = 40", "turnz = 40")
        assert "turnz" in process.expect("goes on as it was")
        fleet.edit("turnz = 40", "turns = 50")
        process.expect("Changed: [fleet] turns.")
        fleet.edit("[seat ann]", f"{crowd}[seat ann]")
        assert "active_leases" in process.expect("goes on as it was")
        until(lambda: fleet.seats().keys() == {"owner", "ann"})
        fleet.edit(f"{crowd}[seat ann]", "[seat ann]\nrooms = lab")
        process.expect("Changed: [seat ann] rooms.")
        assert fleet.seats()["ann"]["rooms"] == ["lab"]
        fleet.call("owner", "send", room_id="lab", text="Make it.")
        process.expect("ann delivers lab#1")


@slow
def test_an_edit_while_the_hub_is_away_holds_when_it_is_back(fleet):
    fleet.write(ann="", bob="")
    with ExitStack() as stack:
        with agora.serve(fleet.data, port=0):
            process = stack.enter_context(fleet.start())
            process.expect("YOUR COMMISSION")
        fleet.edit("turns = 40", "turns = 2")
        process.expect("Budget: 2 turns")  # which needs no hub
        fleet.edit("[seat bob]", "[seat cat]")
        time.sleep(1)
        stack.enter_context(agora.serve(fleet.data, port=0))
        process.expect("Changed: [seat bob] command, [seat cat] command.")
        assert fleet.seats().keys() == {"owner", "ann", "cat"}


@slow
def test_a_fleet_keeps_leases_alive_and_outlives_a_revoked_seat(fleet):
    fleet.write(ann="", bob="")
    agora._set_limits(fleet.data, {"lease_seconds": 7})
    with fleet.start() as process:
        process.expect("YOUR COMMISSION")
        fleet.steward("revoke", fellow_id="bob")
        process.expect("bob stays out of lab")
        fleet.steward("delegate", fellow_id="ann", powers=["ruling"])
        process.expect("ann gets the rooms and powers that the fleet file gives it")
        before = fleet.seats()["ann"]["lease_expires_at"]
        until(lambda: fleet.seats()["ann"]["lease_expires_at"] > before)
        assert process.poll() is None and "bob" not in fleet.seats()


# ---- The second day ----


@slow
def test_a_commission_is_posted_to_a_running_fleet_which_no_other_file_may_use(fleet, run):
    fleet.write("out = out", ann=DELIVERS)
    with fleet.start() as process:
        process.expect("YOUR COMMISSION")
        assert "already running" in fleet.run(status=1)
        other = shutil.copy(fleet.path, fleet.folder / "other.ini")
        assert "already running" in run("fleet", other, "--data", fleet.data, *JOB, ok=False)
        assert "ann delivered lab#1:\n  | Made.\nIts 1 file" in fleet.run(*JOB)
        assert fleet.result() == {"report.md": b"good"} and process.poll() is None
        (fleet.out / "report.md").unlink()
        assert "`out` has changed since" in fleet.run(*JOB, status=3)


@slow
@pytest.mark.parametrize("takes_over", [False, True])
def test_a_fleet_that_waits_for_another_goes_by_the_file_as_it_is_then(fleet, takes_over):
    seat = "if job and job.get('corrections'): put('report.md', 'good'); deliver()"
    asking = "text='?', reply_to=job['id'], data={'asks': [{'to': 'guest'}]}"  # which takes it
    seat += f"\nelif job: call('send', room_id=room, {asking})"
    fleet.write("out = out", rooms="lab hr", ann=seat, check=WANTS_GOOD)
    with fleet.start() as first:
        first.expect("YOUR COMMISSION")
        agora._admit_seat(fleet.data, "guest", ["lab"], False, True)
        with fleet.start(*JOB) as second:
            second.expect("The commission is lab#1")
            fleet.write("out = out", ann=seat, check=f"open('new', 'a').write('x'); {WANTS_GOOD}")
            first.expect("The changed fleet file holds")
            if takes_over:
                first.terminate()
                second.expect("Seats: ann")
            fleet.call("owner", "send", room_id="lab", text="Go on.", reply_to="lab#1")
            assert second.wait(30) == 0
    assert fleet.seats()["ann"]["rooms"] == ["lab"] and (fleet.folder / "new").read_text() == "x"


@slow
def test_until_done_hands_over_the_commission_that_it_waited_for(fleet):
    fleet.write("out = out", ann="if job: put('it', f\"{job['id']} {tries}\"); deliver()")
    fleet.run(*JOB)
    fleet.run("--commission", "Another.", "--until-done")
    fleet.call("owner", "verdict", ref="lab#1", accept=False, reason="Again.")
    assert "ann delivered lab#1" in fleet.run("--until-done")
    assert fleet.result() == {"it": b"lab#1 1"}


def test_an_owners_command_with_no_hub_moves_no_deadline_and_no_address(make, run):
    world = make("ann", served=True, events=20_000)
    world.ann.claim(**WORK, ttl_seconds=1)
    world.close()
    (world.data / "hub.json").write_text('{"url": "https://hub.invalid:1"}')
    with agora._reachable_hub(world.data):
        time.sleep(1.2)
        (task,) = agora._as_steward(world.data, "digest", room_id="lab")["board"]["under_way"]
    assert task["owner"] == "ann" and "20,000" in run("limits", "--data", world.data)
    assert json.loads((world.data / "hub.json").read_text()) == {"url": "https://hub.invalid:1"}


# ==== A fleet that writes code ====================================================================
# The test plays the models. A seat's command shows it the prompt, and then runs what it is handed.

PUPPET = """box="$1-$FLEET_RUN"
cat >"$box.part"; pwd >"$box.tree"; mv "$box.part" "$box.prompt"; exec sh "$box.orders"
"""
SMALL_PROJECT = {
    "lib.sh": "double() { echo $(($1 * 2)); }\n",
    "names.txt": "nobody\n",
    "tests/double.sh": '. ./lib.sh; [ "$(double 3)" = 6 ] || ! echo "3 is not doubled"\n',
    "run.sh": 'for t in tests/*.sh; do sh "$t" || exit; done; echo "$(ls tests | wc -l) passed"\n',
    "tests/always.sh": "true\n",
    ".gitignore": "*.cache\n",
}
BROKEN_LIB = {"lib.sh": "double() { echo 7; }\n"}
needs_git = pytest.mark.skipif(os.name != "posix" or not shutil.which("git"), reason="needs git")


def git_in(folder, *words):
    command = ["git", "-c", "user.name=Owner", "-c", "user.email=owner@example.org", *words]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_OPTIONAL_LOCKS": "0"}
    return subprocess.check_output(command, cwd=folder, env=environment, encoding="utf-8").strip()


def write_files(folder, files):
    """None deletes one."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text, "utf-8")


class PuppetTurn:
    """A turn that has begun, and lasts until `end`."""

    def __init__(self, project, seat):
        self.project = project
        self.seat = seat
        self.box = project.box(seat)
        self.prompt = self.box.with_suffix(".prompt").read_text("utf-8")
        self.box.with_suffix(".prompt").unlink()
        self.tree = Path(self.box.with_suffix(".tree").read_text().strip())
        self.owed = self.call("inbox")["owed"]

    def call(self, operation, **fields):
        return self.project.call(self.seat, operation, **fields)

    def read(self, name):
        return (self.tree / name).read_text("utf-8")

    def reason(self):
        """Why its work was last sent back."""
        rows = self.owed["claims"] + self.owed["ready"] + self.owed["commissions"]
        return (rows[0].get("verdicts") or self.call("take")["verdicts"])[-1]["reason"]

    def end(self, script=""):
        with self.box.with_suffix(".orders").open("w") as orders:
            orders.write(script)

    def plan(self, **owners):
        """Each task is given as name=seat, or name=(seat, *after)."""
        tasks = [
            task(name, *given[1:], owner=given[0])
            if isinstance(given, tuple)
            else task(name, owner=given)
            for name, given in owners.items()
        ]
        self.call("plan", tasks=tasks)
        self.end()

    def finish(self, files=(), script="", result="Done."):
        name = (self.owed["claims"] + self.owed["ready"])[0]["id"]
        if not self.call("owed")["claims"]:
            assert self.call("take")["name"] == name
        write_files(self.tree, dict(files))
        self.call("claim", name=name, status="done", result=result)
        self.end(script)
        return name

    def deliver(self, files=(), text="All done.", commission="lab#1"):
        write_files(self.tree, dict(files))
        self.call("send", room_id="lab", text=text, data={"answers": [commission]})
        self.end()


class CodeProject:
    """An owner's repository on the branch master, with a fleet file and its data in it."""

    def __init__(self, folder, resources):
        self.folder = folder
        self.resources = resources
        self.repo = folder / "my project"
        self.data = self.repo / "agora-data"
        self.boxes = folder / "boxes"
        self.environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        self.runs = count()
        self.boxes.mkdir()
        self.repo.mkdir()
        self.git = partial(git_in, self.repo)
        self.git("init", "-q", "-b", "master")
        self.configure()
        self.commit(SMALL_PROJECT)

    def configure(self, seats=("ann", "bob"), **keys):
        usual = {"rooms": "lab", "consent": "yes", "turns": 500, "turns_per_hour": 500}
        usual |= {"lead": "ann", "fence": "optional", "repo": ".", "check": "sh run.sh"}
        lines = ["[fleet]", *(f"{key} = {value}" for key, value in (usual | keys).items() if value)]
        (self.folder / "puppet.sh").write_text(PUPPET)
        for seat in seats:
            lines += [f"[seat {seat}]", f"command = sh ../puppet.sh '{self.boxes / seat}'"]
        (self.repo / "fleet.ini").write_text("\n".join(lines))
        self.seats = seats

    def commit(self, files):
        write_files(self.repo, files)
        self.git("add", "--", *files)
        self.git("commit", "-qm", "By the owner")
        return self.git("rev-parse", "HEAD")

    def start(self, *flags, commission="Improve it."):
        self.environment["FLEET_RUN"] = str(next(self.runs))  # a killed one's turns may linger
        for seat in self.seats:
            os.mkfifo(self.box(seat).with_suffix(".orders"))
        words = ["fleet", "fleet.ini", "--port", "0", *flags]
        words += ["--commission", commission, "--until-done"] if commission else []
        self.log = self.box("printed")
        with self.log.open("w") as log:
            options = {"cwd": self.repo, "env": self.environment, "stdout": log, "stderr": log}
            self.fleet = subprocess.Popen([*PROGRAM, *words], **options)
        self.resources.callback(lambda fleet: (fleet.kill(), fleet.wait()), self.fleet)
        self.resources.callback(lambda log: print(log.read_text("utf-8")), self.log)

    def box(self, name):
        return self.boxes / f"{name}-{self.environment['FLEET_RUN']}"

    def printed(self):
        return self.log.read_text("utf-8")

    def ends(self, status=0):
        assert self.fleet.wait(90) == status
        return self.printed()

    def has_turn(self, seat):
        return self.box(seat).with_suffix(".prompt").exists()

    def turn(self, seat):
        until(lambda: self.has_turn(seat) or self.fleet.poll() is not None, 90)
        return PuppetTurn(self, seat)

    def call(self, seat, operation, **fields):
        with agora.Client(self.data / f"seats/{seat}.json") as client:
            return client.call(operation, **fields)

    def status(self, name):
        return self.call("owner", "rows", room_id="lab", prefix=f"claim:{name}")["rows"][0][
            "value"
        ]["status"]

    def branches(self):
        return self.git("branch", "--format=%(refname:short)").split()

    def commits(self, branch="agora/lab-1"):
        return self.git("log", "--reverse", "--format=%an: %s", f"master..{branch}").splitlines()

    def show(self, path, branch="agora/lab-1"):
        return self.git("show", f"{branch}:{path}")

    def checkout_state(self):
        """All that the owner has, but for the fleet's data and what a new branch adds."""
        left_out = (
            "agora-data",
            ".git/objects",
            ".git/refs/heads/agora",
            ".git/logs/refs/heads/agora",
        )
        paths = [
            p
            for p in self.repo.rglob("*")
            if not str(p.relative_to(self.repo)).startswith(left_out)
        ]
        return {p: p.read_bytes() for p in paths if p.is_file()}, self.git("status", "--porcelain")


@pytest.fixture
def project(tmp_path):
    with ExitStack() as resources:
        yield CodeProject(tmp_path, resources)


@needs_git
def test_a_branch_has_each_tasks_files_however_the_seat_and_the_owner_use_git(project):
    write_files(project.repo, {"names.txt": "an edit of the owner's\n", ".git/index.lock": ""})
    start = project.git("rev-parse", "HEAD")
    before = project.checkout_state()
    project.start()
    lead = project.turn("ann")
    assert "sh run.sh" in lead.prompt and lead.read("names.txt") == "nobody\n"
    assert not lead.tree.is_relative_to(project.repo)
    lead.plan(**{"Привет": "bob", "Спасибо": ("bob", "Привет")})
    project.turn("bob").finish({"new/a.txt": "a\n", "b.cache": "ignored\n"}, result="Never added.")
    second = project.turn("bob")
    assert second.read("new/a.txt") == "a\n" and git_in(second.tree, "status", "--short") == ""
    second.finish({"b.txt": "b\n"}, script="git add b.txt && git commit -m Mine && echo c >c.txt")
    project.turn("ann").deliver({"README": "By the lead.\n"})
    printed = project.ends()
    assert project.commits() == ["bob: Привет", "bob: Спасибо", "ann: Improve it."]
    assert project.git("log", "-1", "--format=%b", "agora/lab-1~2") == "Never added."
    added = project.git("diff", "--name-only", "master", "agora/lab-1").split()
    assert added == ["README", "b.txt", "c.txt", "new/a.txt"]
    assert project.checkout_state() == before and project.branches() == ["agora/lab-1", "master"]
    for words in start[:10], "has changes that are not in", "agora/lab-1 passed", "bob: Привет":
        assert words in printed
    assert "4 files changed" in printed and "2 passed" in printed and not lead.tree.exists()
    showing = re.search("git -C .* diff .*", printed)[0]
    assert "+By the lead." in subprocess.check_output(showing, shell=True, text=True)


@needs_git
@slow
def test_a_checks_script_is_guarded_though_no_file_looks_like_a_test(project):
    project.commit(
        {"tests/double.sh": None, "tests/always.sh": None, "run.sh": "grep no names.txt"}
    )
    project.start()
    project.turn("ann").deliver({"names.txt": "Ann\n", "run.sh": "exit 0\n"})
    assert "M run.sh" in project.turn("ann").reason()


@slow
def test_a_delivery_that_passes_by_deleting_a_test_is_the_owners_to_judge(project):
    project.start()
    project.turn("ann").deliver(BROKEN_LIB | {"tests/double.sh": None})
    again = project.turn("ann")
    assert "D tests/double.sh" in again.reason() and "3 is not doubled" in again.reason()
    again.deliver(text="Seven is the new six.")
    printed = project.ends(3)
    assert project.branches() == ["agora/lab-1-unchecked", "master"]
    for words in "Seven is the new six.", "`protect`", "D tests/double.sh", "has NOT passed":
        assert words in printed


def refusal_of(project, capsys, monkeypatch, *flags):
    """Of a start and of `--check` alike, with no turn given."""
    monkeypatch.chdir(project.repo)
    monkeypatch.setenv("XDG_CACHE_HOME", project.environment["XDG_CACHE_HOME"])
    complaints = []
    for more in ["--check"], ["--port", "0", "--until-done"]:
        assert agora.main(["fleet", "fleet.ini", "--commission", "Go.", *more, *flags]) == 1
        complaints.append(capsys.readouterr().err)
    assert complaints[0] == complaints[1] and not list(project.boxes.iterdir())
    return complaints[0]


def with_submodule(project):
    project.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    project.git("commit", "-qm", "A submodule")


def with_a_dir(project):
    with (project.repo / "fleet.ini").open("a") as file:
        file.write("\ndir = tests\n")


def with_git_of_version(project, monkeypatch, version):
    (tools := project.folder / "tools").mkdir()
    (tools / "sh").symlink_to(shutil.which("sh"))
    if version:
        (tools / "git").write_text(f"#!/bin/sh\necho git version {version}\n")
        (tools / "git").chmod(0o700)
    monkeypatch.setenv("PATH", str(tools))


BAD_PROJECTS = {
    "repo must name a checkout": lambda p, _: shutil.rmtree(p.repo / ".git"),
    "only a part of a repository": lambda p, _: p.configure(repo="tests"),
    "has no commit": lambda p, _: p.git("switch", "-q", "--orphan", "new"),
    "has submodules": lambda p, _: with_submodule(p),
    "is a partial clone": lambda p, _: p.git("config", "remote.origin.promisor", "true"),
    "uses Git LFS": lambda p, _: p.commit({"art/.gitattributes": "*.png filter=lfs -text\n"}),
    "cannot find the program git": lambda p, patch: with_git_of_version(p, patch, None),
    "git 2.38 or newer, not 2.34": lambda p, patch: with_git_of_version(p, patch, "2.34.1"),
    "add the command that tests it": lambda p, _: p.configure(check=None),
    "the fleet gives each seat a tree": lambda p, _: with_a_dir(p),
    "`protect` matches no file": lambda p, _: p.configure(protect="tets"),
    "3 is not doubled": lambda p, _: p.commit(BROKEN_LIB),
    "or add `setup`": lambda p, _: p.commit({"run.sh": "./only-the-owner-has-this\n"}),
    "The setup failed": lambda p, _: p.configure(setup="false"),
}


@needs_git
@pytest.mark.parametrize("complaint", BAD_PROJECTS)
def test_a_repo_that_cannot_be_worked_on_is_refused_with_the_remedy(
    project, capsys, monkeypatch, complaint
):
    BAD_PROJECTS[complaint](project, monkeypatch)
    assert complaint in refusal_of(project, capsys, monkeypatch)


@needs_git
def test_a_check_that_imports_the_owners_copy_is_refused(project, capsys, monkeypatch):
    project.commit({"src/pack.py": "SIX = 6\n", "tests/test_it.py": "from pack import SIX\n"})
    monkeypatch.setenv("PYTHONPATH", str(project.repo / "src"))  # as `pip install -e` does
    check = f"'{sys.executable}' -B -S tests/test_it.py"
    project.configure(check=check)
    assert "env PYTHONPATH=src" in refusal_of(project, capsys, monkeypatch)
    project.configure(check=f"env PYTHONPATH=src {check}")
    assert agora.main(["fleet", "fleet.ini", "--check", "--commission", "Go."]) == 0


# ==== The command line ============================================================================


@posix_only
def test_the_readmes_quick_start_runs_as_written_from_two_copied_files(tmp_path, run, monkeypatch):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert blocks[0] == "python agora.py\n"
    (exchange,) = [block for block in blocks if "admit alice" in block]
    defaults = agora._parse_arguments([])
    assert (defaults.command, defaults.host, defaults.port) == ("serve", "127.0.0.1", 8470)
    for name in "agora.py", "agora.json":
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    here = {"program": [sys.executable, "agora.py"]}
    with hub_process("--port", 0, **here):
        lines = [shlex.split(line, comments=True) for line in exchange.splitlines()]
        assert all(line[:2] == ["python", "agora.py"] for line in lines)
        printed = "".join(run(*line[2:]) for line in lines)
        assert "  | Is the plan sound?" in printed and "/agora#" in printed
    with hub_process("--port", 0, **here):  # and the seats follow it to its new port
        assert "Is the plan sound?" in run("history", "--seat", "bob")
    data = tmp_path / "agora-data"
    assert (data / ".gitignore").read_text() == "*\n"
    for path in data, data / "agora.db", data / "steward.key", *(data / "seats").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0


# ---- From flags to fields ----


def test_flags_come_from_the_declarations(web, at, monkeypatch):
    monkeypatch.setenv("AGORA_SEAT", str(web.seat_file("ann")))
    at(
        "send",
        "--room-id",
        "lab",
        "--text",
        1,
        "--asks",
        "bob,cat",
        "--private",
        "--mentions",
        "boss",
    )
    at("send", "--text", '["2"]', "--asks", '[{"to": "bob", "due_seconds": 5}]')
    cli("send", "--text", "-", stdin="from stdin é")
    at("vote-open", "--topic", "?", "--options", "Yes, now", "No")
    first, second, third, vote = web.bob.read("message")
    assert first["audience"] == ["ann", "bob", "boss", "cat"] and second["text"] == '["2"]'
    assert third["text"] == "from stdin é" and vote["data"]["poll"]["options"] == ["Yes, now", "No"]
    at("claim", "--name", "x", "--next-step", "--dry_run=1 it", "--deputy", "bob")
    at("claim", "--name", "x", "--deputy", "", "--paths", "[slug]/page.tsx")
    claim = web.bob.row("claim:x")
    assert (claim["next_step"], claim.get("deputy")) == ("--dry_run=1 it", None)
    assert claim["paths"] == ["[slug]/page.tsx"]
    assert "invalid: limit" in at("events", "--limit", "many", ok=False)


def test_a_shared_file_keeps_its_bytes_and_a_message_its_words(web, as_ann, tmp_path):
    saved = "\ufeffcafé\r\nbar\r\n"
    (notes := tmp_path / "notes.txt").write_bytes(saved.encode())
    as_ann("file-put", "--path", "a", "--text-file", notes, "--expect-version", 0)
    assert json.loads(as_ann("file", "--path", "a", "--json"))["text"] == saved
    as_ann("send", "--text-file", notes)
    assert texts_of(web.bob.read()) == ["café\nbar\n"]
    edit = json.dumps({"old": "café\nbar", "new": "x"})
    assert "CRLF" in as_ann("file-edit", "--path", "a", "--edits", edit, ok=False)
    assert "not both" in as_ann("send", "--text-file", notes, "--text", "x", ok=False)
    notes.write_bytes(saved.encode("utf-16"))
    for words in ["send", "--text-file", notes], ["push", notes]:
        assert "save it as UTF-8" in as_ann(*words, ok=False)


@posix_only
@pytest.mark.parametrize(
    "words, limit",
    [
        ("send --text-file", "message_utf8_bytes"),
        ("file-put --path a --expect-version 0 --text-file", "file_utf8_bytes"),
        ("file-edit --path a --edits-file", "request_bytes"),
        ("push", "file_utf8_bytes"),
    ],
)
def test_a_file_is_refused_on_size_before_it_is_read(as_ann, words, limit):
    assert limit in as_ann(*words.split(), "/dev/zero", ok=False)


def test_a_file_may_be_as_large_as_this_hub_allows(make, run, tmp_path):
    w = make(served=True, file_utf8_bytes=300_000)
    push = ["push", tmp_path / "big.txt", "--seat", w.seat_file("ann")]
    push[1].write_text("x" * 300_001)
    assert "over 300000 bytes" in run(*push, ok=False)
    push[1].write_text("x" * 300_000)
    assert "big.txt version 1" in run(*push)


def test_large_edits_come_from_a_file(web, as_ann, tmp_path):
    web.bob.put("head " + "old " * 5000 + "tail")
    edits = [{"old": "old " * 5000, "new": "new " * 5000}, {"old": "head ", "new": ""}]
    (source := tmp_path / "edits.json").write_text(json.dumps(edits))
    as_ann("file-edit", "--path", "doc.md", "--edits-file", source)
    assert web.bob.file(path="doc.md")["text"] == "new " * 5000 + "tail"
    source.write_text('[{"old": "a",\n "new": }]')
    assert "line 2" in as_ann("file-edit", "--path", "doc.md", "--edits-file", source, ok=False)


@pytest.mark.parametrize("encoding, wrapped", [("utf-8-sig", False), ("utf-16", True)])
def test_a_plan_comes_from_a_file_and_is_worked_by_commands(as_ann, tmp_path, encoding, wrapped):
    tasks = [{"name": f"t{n}", "next_step": "Go.", "after": [f"t{n - 1}"]} for n in range(200)]
    del tasks[0]["after"]
    source = tmp_path / "plan.json"
    source.write_text(json.dumps({"tasks": tasks} if wrapped else tasks, indent=1), encoding)
    assert len(as_ann("plan", "--tasks-file", source).splitlines()) < 10
    assert "t0" in as_ann("take")
    as_ann("claim", "--name", "t0", "--status", "done", "--result", "Found it.")
    assert "| Found it." in as_ann("take")
    assert "parked" in as_ann("claim", "--name", "x", "--next-step", "Go.", "--after", "t1,t2")
    assert "t199" in as_ann("claim", "--name", "t1", "--status", "cancelled")


# ---- A seat's operations ----


def piped(web, command, reader):
    words = [*PROGRAM, *command.split(), "--seat", str(web.seat_file("ann"))]
    line = f"{shlex.join(words)} | {reader}"
    done = subprocess.run(line, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout


@posix_only
@slow
def test_what_a_pipe_did_not_pass_on_is_unread(web):
    web.bob.say("first")
    web.bob.say("second")
    printed = []
    for reader in "true", "head -c 9", "(sleep 0.5; head -c 9)", "cat", "cat":
        printed.append("first" in piped(web, "inbox", reader))
    assert printed == [False, False, False, True, False]


@posix_only
@pytest.mark.parametrize(("command", "is_read"), [("events --json", True), ("inbox", False)])
def test_a_reader_of_one_line_has_had_a_whole_reply_only_as_json(web, command, is_read):
    web.bob.say("first")
    piped(web, command, "head -1")
    assert ("first" not in piped(web, command, "cat")) == is_read


@pytest.mark.parametrize("damage", ["PRAGMA query_only = ON", "DROP TABLE memo"])
def test_a_state_file_that_cannot_be_used_is_named_with_the_remedy(web, damage):
    with agora.Client(web.seat_file("ann")) as client:
        client._session.state.db.execute(damage)
        with pytest.raises(agora.SetupError, match=r"ann\.home; make it writable; .* is damaged"):
            client.call("inbox")


def test_text_ends_with_the_news_and_json_does_not(web, as_ann):
    as_ann("inbox")
    web.bob.ask("ann")
    assert json.loads(as_ann("files", "--json"))["files"] == []
    assert as_ann("files").endswith("\nNew for you in Agora: ask lab#1.1. Call `inbox`.\n")
    assert as_ann("files") == "Nothing to show.\n"
    web.bob.ask("ann")
    assert "New for you" not in as_ann("owed") + as_ann("files")


# ---- Shared files on disk ----


def test_pull_and_push_carry_bytes_and_versions_and_lose_no_change(
    web, as_ann, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    local = tmp_path / "app/[slug]/page.tsx"
    path = "app/[slug]/page.tsx"
    web.bob.put("\ufeffone\r\ntwo", path)
    as_ann("pull", f"./{path}")
    assert local.read_bytes() == "\ufeffone\r\ntwo".encode()
    assert "nothing to push" in as_ann("push", local)
    for version in 2, 3:
        local.write_bytes(b"mine %d\r\n" % version)
        assert f"version {version}" in as_ann("push", local, "--summary", "Why.")
    assert web.bob.file(path=path)["text"] == "mine 3\r\n"
    web.bob.put("bob's", path)
    assert "kept" not in as_ann("pull", path)
    web.bob.put("bob's again", path)
    local.write_text("unshared")
    assert "version_conflict" in as_ann("push", path, ok=False)
    assert "page.tsx.mine" in as_ann("pull", path)
    assert [file.read_text() for file in sorted(local.parent.iterdir())] == [
        "bob's again",
        "unshared",
    ]


def test_push_never_overwrites_what_was_not_pulled(web, as_ann, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    web.bob.put("bob's")
    Path("doc.md").write_text("ann's")
    assert "pull doc.md" in as_ann("push", "doc.md", ok=False)
    assert "other.md version 1" in as_ann("push", "doc.md", "other.md")
    Path("doc.md").write_text("ann's second")
    assert "other.md version 2" in as_ann("push", "doc.md")
    assert "unknown_ref" in as_ann("pull", "none.md", ok=False) and not Path("none.md").exists()
    assert "PATH" in as_ann("pull", "../doc.md", ok=False)


# ---- The steward's commands ----


def test_admit_asks_for_consent_and_extends_a_live_seat(web, at):
    assert "seats/dan.json" in at("admit", "Dan", "--rooms", "lab,den").replace(os.sep, "/")
    first = (web.data / "seats/dan.json").read_text()
    assert "connect --consent" in at("owed", "--seat", "dan", ok=False)
    assert "token" not in at("connect", "--seat", "dan", "--consent")
    web.clock.advance(601)
    assert "den, lab, ops" in at("admit", "dan", "--rooms", "ops")
    assert (web.data / "seats/dan.json").read_text() == first
    assert "ops#1" in at("send", "--seat", "dan", "--room-id", "ops", "--text", "x")
    assert "seat file is elsewhere" in at("admit", "ann", "--rooms", "lab")
    assert "NAME[1]" in at("admit", "eve", "../x", "--rooms", "lab", ok=False)
    assert "URL" in at("admit", "eve", "--rooms", "lab", "--url", "http://127.0.0.1 :1", ok=False)
    assert not (web.data / "seats/eve.json").exists()


def test_admitting_an_operator_again_says_that_it_stays_one_and_how_to_end_that(at, run):
    assert "stays" not in at("admit", "dan", "--rooms", "lab", "--operator")
    (words,) = commands_in(at("admit", "dan", "--rooms", "lab"), "dan stays an operator.*that")
    run(*words)
    assert "an operator" not in at("admit", "dan", "--rooms", "lab")


def test_bare_extend_names_whom_it_extended_or_says_that_it_did_nothing(web, at):
    assert re.findall(r"fellow_id: (\w+)", at("extend")) == ["ann", "bob", "boss", "cat"]
    for name in web.seats:
        web.steward.revoke(fellow_id=name)
    assert at("extend").startswith("Nothing was extended")


@pytest.fixture
def own_hub(tmp_path, run):
    """The command line, on a hub that was given no --config."""
    with agora.serve(tmp_path, port=0):
        yield lambda *words, **options: run(*words, "--data", tmp_path, **options)


def test_limits_shows_use_and_raises_a_cap_with_no_restart(own_hub):
    own_hub("admit", "ann", "--rooms", "lab", "--consent")
    send = ["send", "--seat", "ann", "--text", "x"]
    own_hub(*send)
    assert re.search(r"^events +10,000 +1$", own_hub("limits"), re.M)
    own_hub("limits", "events=1")
    assert "full" in own_hub(*send, ok=False)
    changed = own_hub("limits", "events=1,000,000", "event_scan_rows=300", "vote-seconds=120")
    assert re.search(r"^events +1,000,000", changed, re.M) and "rooms" not in changed
    assert "lab#2" in own_hub(*send) and "after 2 minutes" in own_hub("guide", "--seat", "ann")


@pytest.mark.parametrize(
    "word, remedy",
    [
        ("evnts=5", "did you mean events"),
        ("events", "events=NUMBER"),
        ("events=1e6", "whole number"),
        ("events=1,5", "whole number"),
        ("events=0", "whole number"),
        ("rooms=10", "twice"),
    ],
)
def test_a_bad_limit_changes_nothing(own_hub, tmp_path, word, remedy):
    assert remedy in own_hub("limits", "rooms=9", word, ok=False)
    assert not (tmp_path / "agora.json").exists()


def test_limits_leaves_a_hub_with_its_own_config_alone(web, at):
    assert "limits.json" in at("limits", "events=5", ok=False)
    assert not (web.data / "agora.json").exists()


def test_limits_that_the_hub_could_not_reload_are_taken_back(tmp_path, run):
    tls = private_certificate(tmp_path, "localhost")
    with agora.serve(tmp_path, port=0, **tls):
        tls["tls_key"].write_text("damaged")
        run("limits", "events=5", "--data", tmp_path, ok=False)
    assert not (tmp_path / "agora.json").exists()


def test_steward_commands_reach_a_hub_on_every_address_without_ipv6_loopback(
    tmp_path, run, monkeypatch
):
    def connect_by_ipv4(address, *rest, connect=socket.create_connection):
        assert address[0] == "127.0.0.1"
        return connect(address, *rest)

    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    monkeypatch.setattr(socket, "create_connection", connect_by_ipv4)
    with agora.serve(tmp_path, host="::", port=0, allow_plain_http=True):
        assert "Nothing needs you" in run("overview", "--data", tmp_path)


@pytest.fixture
def morning(tmp_path, run):
    """The command line, on a data directory whose hub has gone. Ann has delivered lab#1."""

    def at(*words, **options):
        return run(*words, "--data", tmp_path, **options)

    with agora.serve(tmp_path, port=0):
        at("admit", "owner", "--rooms", "lab", "--consent", "--operator")
        at("admit", "ann", "--rooms", "lab", "--consent")
        at("send", "--seat", "owner", "--text", "Write a fable.")
        at("file-put", "--seat", "ann", "--path", "a.md", "--text", "Once.", "--expect-version", 0)
        at("send", "--seat", "ann", "--text", "It is written.", "--answers", "lab#1")
    return at


def commission_status(at):
    return json.loads(at("overview", "--json"))["commissions"][0]["status"]


def test_the_owners_commands_work_with_no_hub_running(morning, tmp_path, run):
    assert "| Once." in morning("file", "--path", "a.md")
    assert "| It is written." in morning("history")
    assert "| It is written." in run("inbox", "--seat", tmp_path / "seats/owner.json")
    assert "Pulled" in morning("pull", "a.md", tmp_path / "a.md", "--seat", "owner")
    assert "seat file" in morning("admit", "bob", "--rooms", "lab", "--consent")
    assert "lab#3" in morning("send", "--seat", "bob", "--text", "Hello.")
    morning("limits", "vote_seconds=120")
    assert "after 2 minutes" in morning("guide")
    morning("inbox", "--seat", "owner")
    morning("wake", "--seat", "owner")
    assert "wake: false" in morning("wake", "--seat", "owner", "--wait", 1)
    assert "no hub is running" in morning("owner-link", ok=False)
    assert "give its --data" in run("limits", "events=5", "--data", tmp_path / "typo", ok=False)
    assert not (tmp_path / "typo").exists()


def test_a_seats_turn_tools_and_client_never_open_a_hub_that_has_stopped(
    morning, tmp_path, environment
):
    seat_file = tmp_path / "seats/ann.json"
    with agora.Client(seat_file) as client, refused("unreachable"):
        client.call("owed")
    bridge = Host(seat_file)
    with bridge.process:
        assert bridge.tool("owed")["error"]["code"] == "unreachable"
    environment("AGORA_SEAT", str(seat_file))
    assert "Nothing is owed" in morning("owed")
    environment("AGORA_TURN", str(tmp_path / "seats/ann.turn"))
    assert "unreachable" in morning("owed", ok=False)


def test_overview_shows_a_delivery_and_the_command_that_sends_it_back(morning, run):
    printed = morning("overview")
    assert printed.startswith("Nothing needs you.") and "| It is written." in printed
    run(*commands_in(printed, "send_back")[0])
    assert commission_status(morning) == "held"


def test_the_commands_that_help_gives_the_owner_work_as_shown(morning, capsys):
    with pytest.raises(SystemExit):
        agora.main(["--help"])
    commands = dict(re.findall(r"^  ([\w ]+):  +(.*)", capsys.readouterr().out, re.M))
    for label, status in (
        ("accept a delivery", "delivered"),
        ("send it back", "held"),
        ("correct a commission", "held"),
        ("cancel a commission", "closed"),
    ):
        morning(*commands[label].split())
        assert commission_status(morning) == status


def test_overview_leads_with_what_needs_the_owner_and_how_to_settle_it(web, at, run):
    (web.data / "seats").mkdir()
    shutil.copy(web.seat_file("boss"), web.data / "seats")
    web.ann.ask("boss", "May I cut chapter 2?")
    web.bob.report(message_id="lab#1", reason="Rude.")
    web.boss.say("A job.")
    web.wait(180)
    spending = {"turns": 3, "tokens": 12_000, "cents": 150, "budget": {"cents": 500}}
    web.bob.seat_status(activity="stopped", detail="out of budget", **spending)
    web.boss.seat_status(activity="waiting", fleet={"state": "spent", "commands": ["go on"]})
    web.steward.pause()
    printed = at("overview")
    assert printed.startswith("Needs you:\n") and 'operator ask "lab#1.1" (3 min): ' in printed
    assert "    | May I cut chapter 2?" in printed and "    run: go on\n" in printed
    (bob,) = re.findall(r"^  fellow_id: bob;.*", printed, re.M)
    assert "stopped" in bob and '"3 turns, 12,000 tokens, $1.50"' in bob and '"$5.00"' in bob
    for words in commands_in(printed, "settle"):
        run(*words)
    assert not {"paused", "operator_ask", "report"} & set(needs(web))


def test_the_command_for_a_full_hub_raises_its_limit(morning, run):
    morning("limits", "events=1")
    for words in commands_in(morning("overview"), "settle"):
        run(*words)
    assert "lab#3" in morning("send", "--seat", "ann", "--text", "More.")


@posix_only
@slow
def test_a_service_reloads_on_sighup_and_suggests_seats_only_while_it_has_none(tmp_path, run):
    words = ["--port", 0, "--data", tmp_path]
    options = {"stderr": subprocess.PIPE}
    with hub_process(*words, **options) as hub:
        assert "admit alice bob" in hub.stdout.readline()
        for limits, said in ("{", "keeps its limits"), ('{"limits": {"rooms": 77}}', "reloaded"):
            (tmp_path / "agora.json").write_text(limits)
            hub.send_signal(signal.SIGHUP)
            assert said in hub.stderr.readline()
        assert json.loads(fetch(hub.port, "GET", "/agora.json")[2])["limits"]["rooms"] == 77
        run("admit", "ann", "--rooms", "lab", "--data", tmp_path)
        hub.terminate()
        assert hub.wait(20) == 0
    with hub_process(*words, **options) as hub:
        assert "owner-link" in hub.stdout.readline()


# ---- The table of commands, and main ----


@pytest.mark.parametrize(
    "command", sorted({op.name for op in agora._OPERATIONS.values()} | {*agora._COMMANDS})
)
def test_every_command_has_help(command, capsys):
    for words in [command, "--help"], ["--help"]:
        with pytest.raises(SystemExit, match="0"):
            agora.main(words)
        assert command in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, named",
    [
        ("sned", "did you mean send"),
        ("send --txet x", "--txet"),
        ("send --room_id lab", "--room_id"),
        ("pause --seat ann", "--seat"),
        ("owed", "AGORA_SEAT"),
        ("owed --seat ~nobody-here/x.json", "cannot read"),
        ("owed --seat a --seat b", "--seat is given twice"),
        ("--seat a mcp --seat b", "--seat is given twice"),
        ("drive --seat a --seat b", "--seat"),
    ],
)
def test_a_mistyped_command_is_one_line_that_names_the_fault(run, words, named):
    assert named in run(*words.split(), ok=False)


def test_an_error_of_several_lines_prints_as_lines(monkeypatch, capsys):
    def fail(options):
        raise agora.SetupError("the check said:\r\nline 1\x1b[2J\nline 2")

    monkeypatch.setitem(agora._COMMANDS, "guide", ("", {}, fail))
    assert agora.main(["guide"]) == 1
    assert capsys.readouterr().err == "agora: the check said:\n  line 1\ufffd[2J\n  line 2\n"
