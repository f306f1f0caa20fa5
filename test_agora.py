"""Every test of Agora. They go through the real gate and real SQLite, on an injected clock.

AGORA_LONG=1 makes the seeded fault and property tests run far longer.
"""

import ast
import hashlib
import http.client
import io
import json
import os
import random
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

import agora

ROOT = Path(__file__).parent
PROGRAM = (sys.executable, ROOT / "agora.py")
SOURCE = (ROOT / "agora.py").read_text("utf-8")
DISCOVERY = json.loads((ROOT / "agora.json").read_bytes())
SEAT, STEWARD = "/api/fellow/agora/", "/api/steward/agora/"
LONG = bool(os.environ.get("AGORA_LONG"))
NO_RATES = {name: 10**9 for name in agora._Limits._fields if "_per_minute_" in name}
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


# ==== The file itself =============================================================================


def test_agora_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} <= sys.stdlib_module_names


def top_level_names():
    names = {}
    for node in ast.parse(SOURCE).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            assert node.name not in names
            names[node.name] = node.lineno
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            names |= {
                n.id: node.lineno for n in stored if isinstance(n.ctx, ast.Store) and n.id[0] == "_"
            }
    return names


def test_each_section_rests_only_on_those_above_and_the_hub_reaches_nowhere():
    banners = [n for n, line in enumerate(SOURCE.splitlines(), 1) if line.startswith("# ==== ")]
    hub_ends, defined = banners[16], top_level_names()
    outward = {"subprocess", "HTTPConnection", "HTTPSConnection", "create_connection", "system"}
    for node in ast.walk(ast.parse(SOURCE)):
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        if isinstance(node, ast.Name) and name in defined:
            assert not any(node.lineno < line < defined[name] for line in banners), name
        if name in outward | {"eval", "exec", "popen", "fork", "urlopen"}:
            assert name in outward and node.lineno > hub_ends


def test_the_docstring_names_real_sections_and_functions():
    for number, title in re.findall(r"(?m)^# ==== (\d+) (.*?) =+$", SOURCE):
        assert f"{number} {title}" in agora.__doc__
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


# ==== Discovery and configuration =================================================================

ALL_LIMITS = DISCOVERY["limits"] | DISCOVERY["collaboration"]["limits"]


def test_every_limit_in_agora_json_is_read_by_the_code():
    assert len(DISCOVERY["limits"]) == 29
    assert ALL_LIMITS == agora._Limits()._asdict()
    nodes = list(ast.walk(ast.parse(SOURCE)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    read = {node.attr for node in attributes if ast.unparse(node.value).endswith("limits")}
    read |= {rate for op in agora._OPERATIONS.values() for rate in op.rates + agora._REQUESTS}
    read |= set(re.findall(r"\) AS (\w+)", agora._USAGE))
    read |= set(re.findall(r'_Bound\("(\w+)"', SOURCE) + re.findall(r'_toggle.*"(\w+)"', SOURCE))
    read |= set(re.findall(r"\) AS (live_rows_\w+)", SOURCE))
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


def test_a_newer_format_is_refused_untouched(w):
    w.hub.db.execute("PRAGMA user_version = 99")
    w.close()
    before = (w.data / "agora.db").read_bytes()
    with pytest.raises(agora.SetupError, match="format 99"):
        w.start()
    assert (w.data / "agora.db").read_bytes() == before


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
    assert len(kit.read("agora-client-guide.txt")) < 6500 and len(agora._GUIDE_CORE) < 2048
    paths = json.loads(fetch(web.port, "GET", "/openapi.json")[2])["paths"]
    assert set(paths) == set(agora._OPERATIONS)
    send = paths[SEAT + "send"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert send["properties"]["text"]["maxLength"] == 4096
    assert "idempotency_key" in send["required"]


# ==== Each published limit, at its edge ===========================================================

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
    world, noise = make("ann", database_bytes=400_000), random.Random(1)
    with refused("full", limit):
        world.ann.put(noise.randbytes(131_072).hex())
        world.ann.put(noise.randbytes(131_072).hex())
    with refused("full", limit):
        for _ in range(200):
            world.ann.say("x" * 4000)
    sizes = {file.name: file.stat().st_size for file in world.data.iterdir()}
    assert 360_000 < world.steward.overview()["capacity"][limit]["used"] <= 400_000
    assert sizes["agora.db"] <= 400_000 and sizes["agora.db-wal"] < 200_000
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
    ],
)
def test_added_limit_at_its_edge(make, limit, code, write):
    world = make("ann boss")
    world.restart(**{limit: 3})
    for number in 1, 2, 3:
        write(world.boss, number)
    with refused(code, limit):
        write(world.boss, 4)


WORK = {"name": "work", "next_step": "write part 1"}


def stored(key, value, version=0):
    return {"key": key, "value": value, "expect_version": version}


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


# ==== Every operation, as every wrong caller ======================================================
# Columns: rightful caller, no token, expired token, revoked lease, another room's seat, not
# joined, the other side's bearer (a seat on a steward's route, or the reverse), paused, full.

LAB, BOB, VOTE = {"room_id": "lab"}, {"fellow_id": "bob"}, {"vote_id": "lab#2"}
NEW_FILE = {"path": "new.md", "text": "x", "expect_version": 0}
EDIT = {"path": "doc.md", "edits": [{"old": "one", "new": "two"}]}
POLL = {"topic": "Which?", "options": ["a", "b"]}
SEND = LAB | {"text": "hi", "idempotency_key": "k"}
AUTHORITY = {
    SEAT + "connect": ("200 200 200 403 200 200 200 200 200", {"consent": True}),
    SEAT + "renew": ("200 200 200 403 200 200 200 200 200", {"consent": True}),
    SEAT + "disconnect": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "rooms": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "events": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "owed": ("200 403 403 403 200 200 403 200 200", {}),
    SEAT + "wake": ("200 403 403 403 200 200 403 200 200", {}),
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
    STEWARD + "extend": ("200 403 403 403 403 403 403 503 503", BOB),
    STEWARD + "delegate": ("200 403 403 403 403 403 403 503 503", BOB | {"powers": ["ruling"]}),
    STEWARD + "room-create": ("200 403 403 403 403 403 403 503 503", {"room_id": "new"}),
    STEWARD + "review": (
        "200 403 403 403 403 403 403 503 503",
        {"report_id": 1, "decision": "dismiss"},
    ),
    STEWARD + "revoke": ("200 403 403 403 403 403 403 200 200", BOB),
    STEWARD + "room-close": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "pause": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "resume": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "owner-link": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "overview": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "queue": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "audit": ("200 403 403 403 403 403 403 200 200", {}),
    STEWARD + "transcript": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "digest": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "scorecard": ("200 403 403 403 403 403 403 200 200", LAB),
    STEWARD + "file": ("200 403 403 403 403 403 403 200 200", LAB | {"path": "doc.md"}),
}
CALLERS = "rightful", "no token", "expired", "revoked", "elsewhere", "unjoined", "other side"


def furnished(make, **options):
    """A hub on which every row of AUTHORITY succeeds for boss."""
    world = make("boss bob", **options)
    world.bob.say("hello")
    world.boss.vote_open(**POLL)
    world.boss.put("one")
    world.bob.report(message_id="lab#1", reason="x")
    world.boss.room_open(room_id="own")
    return world


def status_of(world, path, bearer, fields):
    try:
        world.call(path, bearer, fields)
    except agora.Refusal as refusal:
        return refusal.status
    return 200


def arrange(world, state):
    """Puts the hub or the caller in a state. Returns the seat that calls."""
    if state in ("elsewhere", "unjoined"):  # with every power, so that only the room refuses
        world.steward.room_create(room_id="den")
        world.admit("odd", ["den"] if state == "elsewhere" else ["lab", "own"], join=False)
        world.steward.enroll(fellow_id="odd", operator=True)
        return world.odd
    if state == "full":
        world.restart(events=world.hub.usage["events"])
        world.boss.connect()
    elif state == "expired":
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
    for state in *CALLERS, "paused", "full":
        world = furnished(make)
        seat = arrange(world, state)
        uses_key = path.startswith(STEWARD) and state in ("rightful", "paused", "full")
        uses_key |= path.startswith(SEAT) and state == "other side"
        bearer = "" if state == "no token" else world.key if uses_key else seat.token
        lease = seat.credentials if "consent" in fields else {}
        world.hub.tend()
        changes = world.hub.db.total_changes
        statuses.append(str(status_of(world, path, bearer, fields | lease)))
        assert statuses[-1] == "200" or world.hub.db.total_changes == changes
        world.close()
    assert " ".join(statuses) == expected


def test_the_owner_link_expires_and_cannot_admit(make):
    world = furnished(make)
    page = world.steward.owner_link()["path"].partition("#")[2]
    world.restart()
    allowed = "review resume overview queue audit transcript digest scorecard file revoke pause"
    for path, (_, fields) in AUTHORITY.items():
        if path.startswith(STEWARD):
            name = path.removeprefix(STEWARD)
            assert (status_of(world, path, page, fields) == 200) == (name in allowed.split()), name
    assert status_of(world, STEWARD + "overview", "9" + page, {}) == 403
    world.clock.advance(86_400)
    assert status_of(world, STEWARD + "overview", page, {}) == 403


# ==== The core protocol ===========================================================================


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
    assert w.ann.owed()["count"] == 0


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


@pytest.mark.parametrize("ref", ["https://a.org/x", "www.a.org", "a.org/x", "javascript:x", "a b"])
def test_source_refs_are_ids_not_urls(w, ref):
    w.ann.send(text="x", source_refs=["doi:10.1000/182", "9fceb02", "arXiv:2401.00001v2"])
    with refused("invalid", "source_refs[0]"):
        w.ann.send(text="x", source_refs=[ref])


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


def test_a_withheld_message_leaves_every_seat_read_but_not_the_log(w):
    w.ann.ask("bob", "poison")
    w.bob.say("reply", "lab#1")
    vote = w.ann.vote_open(topic="poison", options=["poison a", "poison b"], voters=["bob", "cat"])
    w.cat.ballot(vote_id=vote["vote_id"], choice="nonsense")
    for message_id in "lab#1", vote["vote_id"]:
        report = w.bob.report(message_id=message_id, reason="bad")
        assert "poison" in w.steward.queue()["reports"][0]["text"]
        w.steward.review(report_id=report["report_id"], decision="withhold")
    w.wait(60)
    for seat in w.ann, w.bob, w.cat:
        seen = [seat.read(), seat.owed(), seat.digest(), seat.history(), seat.reasons()]
        assert "poison" not in str([*seen, seat.search(query="poison")])
    assert w.cat.say("the thread goes on", "lab#2")["thread_id"] == "lab#1"
    assert "poison" in str(w.steward.transcript()) and "ok" in agora._verify(w.data / "agora.db")


def test_a_proposal_publishes_nothing(w):
    w.ann.say("worth keeping")
    number = w.bob.propose(message_ids=["lab#1"], note="good")["proposal_id"]
    with refused("unknown_ref", "report_id"):
        w.steward.review(proposal_id=number, decision="dismiss")
    w.steward.review(proposal_id=number, decision="accept")
    assert w.steward.queue()["proposals"] == [] and len(w.cat.read()) == 1
    assert w.steward.audit()["audit"][0]["detail"] == {"proposal_id": 1, "decision": "accept"}


def test_a_closed_room_is_read_only_and_has_no_clocks(w):
    receipt = w.ann.send(**SEND)
    w.ann.ask("bob")
    w.bob.claim(**WORK)
    w.steward.room_close()
    w.wait(4000)
    with refused("room_closed"):
        w.ann.say("x")
    with refused("room_exists"):
        w.steward.room_create(room_id="lab")
    assert w.ann.send(**SEND) == receipt and len(w.bob.read()) == 3
    assert w.bob.owed()["count"] == 0 and w.bob.owed()["claims"] == []


def test_polling_renewing_and_idling_write_nothing(w):
    w.bob.say("done", answers=[w.ann.ask("bob")])
    w.hub.tend()
    changes = w.hub.db.total_changes
    w.wait(3600)
    for seat in w.ann, w.bob:
        assert seat.connect() and seat.events() and seat.wake() and seat.owed()
    assert w.hub.db.total_changes == changes


# ==== The field report's incidents, replayed ======================================================

OPTIONS = ["Keep the frame story", "Cut the frame story", "Rewrite as letters"]
CREW = "ann bob cat dan eve fay gus hal"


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
    assert "CLOSED EARLY BY THE CHAIR" in result["text"] and w.bob.owed()["count"] == 0


def results(seat):
    return [message for message in seat.read("message") if "result" in message["data"]]


def test_incident_ten_identical_consumption_messages(w):
    asks = [w.ann.ask("bob") for _ in range(10)]
    answers = [w.bob.say("here", answers=[ask]) for ask in asks]
    others = w.bob.say("here", answers=[w.cat.ask("bob")])["message_id"]
    refs = [answer["message_id" if n % 2 else "thread_id"] for n, answer in enumerate(answers)]
    with refused("unknown_ref", f"{others}, lab#99;"):  # not yours and missing read alike
        w.ann.say(consumes=[*refs, others, "lab#99"])
    assert w.ann.owed()["count"] == 10 and w.bob.rung() == []
    w.ann.say(consumes=refs)
    assert w.ann.owed()["count"] == 0 and w.bob.rung() == []


def test_incident_234_minutes_behind_a_silent_claim_owner(w):
    w.ann.claim(**WORK, deputy="bob", paths=["doc.md"])
    heard = {}
    for minute in range(1, 26):
        w.wait(60)
        heard |= {(s.name, kind): minute for s in (w.ann, w.bob, w.cat) for kind in s.rung()}
    assert {key: minute for key, minute in heard.items() if minute < 25} == {
        ("ann", "claim_halfway"): 10,
        ("ann", "claim_lost"): 20,
        ("bob", "claim_handed"): 20,
        ("bob", "claim_halfway"): 23,
    }
    assert heard["cat", "claim_open"] == 25
    (offer,) = w.cat.owed()["open_claims"]
    assert (offer["owner"], offer["deputy"], offer["next_step"]) == (None, None, "write part 1")
    assert follow(w.cat, offer)["value"]["owner"] == "cat"
    with refused("claim_held", "cat", "1200 s left"):
        w.ann.claim(name="work")
    assert w.steward.scorecard()["longest_claim_stall_seconds"] == 1500


def follow(seat, row, **changes):
    return seat.call(row["settle"]["operation"], **row["settle"]["fields"] | changes)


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


def test_incident_a_delegate_could_not_wake_a_seat(w):
    with refused("not_permitted", "operational"):
        w.ann.ring(fellow_id="bob")
    w.steward.delegate(fellow_id="ann", powers=["operational"], seconds=100)
    assert w.bob.participants()["participants"][0]["powers"] == ["operational"]
    w.bob.mute(muted=True)
    w.ann.ring(fellow_id="bob", note="the merge is yours")
    assert w.bob.rung() == ["ring"] and w.bob.read()[0]["text"] == "the merge is yours"
    w.clock.advance(100)
    with refused("not_permitted"):
        w.ann.ring(fellow_id="bob")


def test_incident_one_seat_on_v4_while_another_is_on_v3(w):
    w.boss.phase(track="story", current="v3", next="v4", steward="ann", paths=["doc.md"])
    assert w.ann.rung() == ["claim_handed"]
    for shown in w.bob.owed(), w.bob.digest(), w.bob.rooms()["rooms"][0]:
        assert [(p["current"], p["declared_by"]) for p in shown["phases"]] == [("v3", "boss")]
    assert advice(w.bob.claim(**WORK, phase="v4")) == ["phase_mismatch"]
    assert advice(w.cat.claim(name="other", next_step="x", track="story", phase="v3")) == []
    assert advice(w.bob.put("v4 text")) == ["phase_open"]  # and both writes stand
    assert w.ann.rung() == ["phase_mismatch", "phase_open"]
    with refused("not_permitted"):
        w.bob.phase(track="story", current="v4")
    w.ann.phase(track="story", status="complete")
    w.wait(300)
    assert w.bob.row("phase:story")["current"] == "v3"  # the next never opens by itself
    assert advice(w.bob.put("a late v3 fix")) == []


def test_incident_a_completed_phase_leaves_threads_open(w):
    w.bob.ask("cat", "before the phase")
    w.boss.phase(track="story", current="v3", steward="ann", paths=["doc.md"])
    during = w.bob.say("?", asks=[{"to": "cat"}])["thread_id"]
    tagged = w.bob.say("note", track="story")["thread_id"]
    w.bob.ask("cat", track="art")
    w.bob.ask("cat", private=True)
    w.bob.fix(name="typo", path="doc.md", what="x")
    w.bob.fix(name="elsewhere", path="art.md", what="x")
    w.ann.phase(track="story", status="complete")
    owed = w.ann.owed()
    assert {r.get("thread_id") or r["name"] for r in owed["to_close"]} == {during, tagged, "typo"}
    assert owed["count"] == 0
    for row in owed["to_close"][1:]:
        follow(w.ann, row)
    assert len(w.ann.owed()["to_close"]) == 1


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
    assert [row["thread_id"] for row in w.ann.owed()["to_close"]] == [vote_id]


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


def test_incident_seats_that_wake_empty_invent_receipts(w):
    w.ann.say("for your information")
    reply = w.bob.wake(cursor=w.bob.cursor)
    assert (reply["wake"], reply["owed"], reply["unread"]) == (False, 0, 1)
    assert "without posting" in w.bob.owed()["advice"]


def test_incident_dead_air_after_an_operators_message(w):
    w.bob.mute(muted=True)
    w.boss.say("Write me a story.")
    assert [seat.rung() for seat in (w.ann, w.bob, w.boss)] == [["operator"], ["operator"], []]
    w.wait(900)
    assert w.cat.rung() == ["operator", "escalation"] and w.boss.rung() == ["escalation"]
    follow(w.ann, w.ann.owed()["from_operator"][0])
    assert w.cat.owed()["count"] == 0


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


def test_incident_the_orchestrator_is_the_bottleneck(w):
    w.boss.phase(track="story", current="v3", steward="ann", deputy="bob")
    w.cat.claim(**WORK, ttl_seconds=5000)
    w.wait(4000)
    w.cat.claim(name="work", status="done")
    w.wait(1199)
    assert w.cat.row("phase:story")["steward"] == "ann"  # the clock ran only in the lull
    w.wait(1)
    assert w.cat.row("phase:story")["steward"] == "bob" and w.bob.rung() == ["claim_handed"]
    w.wait(300)
    assert follow(w.cat, w.cat.owed()["open_claims"][0])["value"]["steward"] == "cat"
    ask_id = w.cat.ask("boss")
    w.wait(4000)
    w.boss.say("go on", answers=[ask_id])
    w.cat.phase(track="story", status="complete")
    w.wait(4000)
    assert w.cat.row("phase:story")["steward"] == "cat"


def test_incident_naming_in_prose_and_resolving_a_blocking_thread(w):
    assert advice(w.ann.say("@Bob please merge; mail ann@cat.org")) == ["named_not_addressed"]
    assert w.bob.rung() == []
    ask_id = w.ann.ask("bob")
    with refused("not_permitted", "author"):
        w.bob.say(resolves=["lab#2"])
    assert ask_id in w.ann.say(resolves=["lab#2"])["advisories"][0]["message"]
    assert w.bob.owed()["count"] == 0


def test_incident_waiting_looked_like_idleness(w):
    ask_id = w.ann.ask("boss")
    w.ann.claim(**WORK, status="parked", waiting_for=ask_id)
    w.wait(20_000, step=500)
    assert set(w.ann.rung()) == {"escalation"} and "without posting" in w.ann.owed()["advice"]
    w.boss.say("yes", answers=[ask_id])
    assert w.ann.rung() == ["answer", "claim_unparked"]
    assert w.steward.scorecard()["longest_claim_stall_seconds"] == 0


def test_incident_a_silent_write_to_a_claimed_manuscript(w):
    w.ann.claim(**WORK, paths=["book/**"])
    assert advice(w.bob.put("new\n", "book/1.md", summary="my scene")) == ["claimed_by_other"]
    (reason,) = w.ann.reasons()
    assert [reason[k] for k in ("updated_by", "summary", "lines_added")] == ["bob", "my scene", 1]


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
    assert w.ann.rung() == ["fix_to_merge"] * 3 and w.bob.owed()["to_merge"] == []
    w.ann.put("It was 1921. The end")
    with refused("fix_not_in_file"):
        w.ann.fix(name="c", status="merged", checked_version=1)
    for row in w.ann.owed()["to_merge"]:
        follow(w.ann, row, checked_version=2)
    assert "fix_reopened" in advice(w.cat.put("It was 1920. The end"))
    assert w.bob.rung() == ["fix_reopened"]
    assert [row["name"] for row in w.ann.owed()["to_merge"]] == ["a"]


def test_incident_the_operators_asks_were_left_dangling(w):
    w.ann.ask("bob")
    w.boss.ask("bob", "the commission")
    owed = w.bob.owed()
    assert list(owed).index("from_operator") < list(owed).index("to_answer")
    assert owed["from_operator"][0]["text"] == "the commission" and owed["count"] == 2
    assert w.steward.scorecard()["operator_asks_open"] == 1


# ==== Asks, claims, votes and files, in detail ====================================================


def test_an_ask_is_settled_only_by_its_addressee_saying_so(w):
    first, second = w.ann.say("Two things", asks=[{"to": ["bob", "cat"]}, {"to": "bob"}])["ask_ids"]
    assert (first, second) == ("lab#1.1", "lab#1.2")
    assert advice(w.bob.say("on it", "lab#1")) == ["ask_still_open"]
    with refused("unknown_ref", second):
        w.cat.say("mine!", answers=[second])
    assert w.bob.say(f"answer {first}: yes", declines=[second])["thread_id"] == "lab#1"
    assert advice(w.bob.say(f"answer {first}: again")) == ["unknown_ref"]
    assert w.ann.rung() == ["answer", "decline"]
    owed = w.ann.owed()
    assert [(row["to"], row["presence"]) for row in owed["waiting_on"]] == [("cat", "connected")]
    assert [row["message_id"] for row in owed["to_consume"]] == ["lab#3"]
    w.ann.say("A reply consumes.", "lab#3", withdraws=[first])
    assert w.ann.owed()["count"] == w.cat.owed()["count"] == 0 and w.cat.rung() == []


def test_escalation_doubles_a_few_times_and_rings_those_who_can_act(w):
    w.steward.delegate(fellow_id="cat", powers=["ruling"])
    dan, times = w.admit("dan"), []
    w.ann.say("?", asks=[{"to": "bob", "due_seconds": 60}])
    w.bob.rung()
    for minute in range(1, 70):
        w.wait(60)
        times += [minute] * len(w.bob.rung())
    assert times == [1, 3, 7, 15]
    assert [len(seat.rung()) for seat in (w.ann, w.boss, w.cat, dan)] == [4, 4, 4, 0]
    assert 'withdraws: ["lab#1.1"]' in w.ann.read("notice")[0]["text"]


@pytest.mark.parametrize("how", ["leave", "revoke", "remove", "expire"])
def test_a_seat_that_goes_hands_everything_back_at_once(w, how):
    w.admit("bob", seconds=100)
    w.ann.ask("bob")
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    w.cat.ballot(vote_id=vote_id, choice="a")
    w.bob.claim(**WORK, deputy="cat")
    {
        "leave": w.bob.leave,
        "revoke": lambda: w.steward.revoke(**BOB),
        "remove": lambda: w.boss.remove(**BOB),
        "expire": lambda: w.clock.advance(100),
    }[how]()
    assert w.ann.rung() == ["ask_returned", "vote_result"] and w.ann.owed()["waiting_on"] == []
    assert w.cat.rung() == ["claim_handed"]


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
    assert len(w.steward.transcript(thread_id="lab#1")["events"]) == 2
    w.ann.say(consumes=["lab#2"], resolves=["lab#1"])
    assert not re.search(r"lab#[12]\b", str(w.boss.read()))


def test_a_late_answer_or_a_bad_ballot_gives_no_direct_message_away(w):
    ask_id = w.ann.ask("bob", private=True)
    w.ann.say(withdraws=[ask_id], reply_to="lab#1")
    with refused("unknown_ref"):
        w.bob.say(f"answer {ask_id}: secret")
    vote_id = w.ann.vote_open(**POLL)["vote_id"]
    w.bob.say(f"vote {vote_id}: secret", private=True, mentions=["ann"])
    w.wait(900)
    assert len(results(w.cat)) == 1 and "secret" not in str(w.cat.read())


def test_an_answer_that_also_resolves_still_wakes_the_asker(w):
    w.bob.say("root")
    w.bob.say("yes", answers=[w.ann.ask("bob", reply_to="lab#1")], resolves=["lab#1"])
    assert w.ann.rung() == ["answer"]


def test_a_tracks_clock_starts_once_the_operator_has_answered_its_part(w):
    w.boss.phase(track="t", current="1", steward="ann")
    ask_id = w.cat.ask(["boss", "bob"])
    assert w.cat.row("phase:t")["expires_at"] is None
    w.boss.say("mine", answers=[ask_id])
    assert w.cat.row("phase:t")["expires_at"]


def test_loose_ends_pass_with_the_track_but_an_operators_ask_stays(w):
    w.boss.phase(track="t", current="1", next="2", steward="ann", deputy="cat")
    w.bob.ask("ann"), w.boss.ask("bob")
    w.ann.phase(track="t", status="complete")
    w.wait(1200)
    assert [len(seat.owed()["to_close"]) for seat in (w.ann, w.cat)] == [0, 2]
    for seat, thread_id in (w.ann, "lab#1"), (w.cat, "lab#2"):
        with refused("not_permitted"):
            seat.say(resolves=[thread_id])
    w.cat.say(resolves=["lab#1"])


def test_two_lapsed_claims_on_one_path_go_to_one_heir(w):
    for deputy in "bob", "cat":
        w.ann.claim(name=deputy, next_step="x", paths=["doc.md"], deputy=deputy)
    w.wait(1200)
    assert [claim["owner"] for claim in w.ann.digest()["claims"]] == ["bob", "bob"]


def test_a_dropped_fix_counts_again_when_it_comes_back(make):
    ann = make(fixes_per_file=1).ann
    ann.fix(name="a", path="doc.md", status="dropped", reason="x")
    ann.fix(name="b", path="doc.md")
    with refused("full", "fixes_per_file"):
        ann.fix(name="a", status="queued")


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
    assert [len(w.bob.reasons()) for _ in range(3)] == [56, 7, 0]
    w.bob.wake(activity="failing")
    assert w.ann.participants()["participants"][1]["activity"] == "failing"


def test_rows_are_versioned_and_listed_in_pages(make):
    w = make(list_rows=2)
    assert w.ann.store(**stored("decision:title", {"a": [1]}))["version"] == 1
    with refused("version_conflict") as caught:
        w.bob.store(**stored("decision:title", "mine"))
    assert caught.value.details["current"]["value"] == {"a": [1]}
    with refused("invalid", "`claim`"):
        w.bob.store(**stored("claim:x", 1))
    for key in "decision:a", "decision:z", "other":
        w.bob.store(**stored(key, False))
    page = w.cat.rows(prefix="decision:")
    rest = w.cat.rows(prefix="decision:", after=page["more_after"])
    assert [row["key"][9:] for row in page["rows"] + rest["rows"]] == ["a", "title", "z"]


def test_claim_rules(w):
    with refused("invalid", "next_step"):
        w.ann.claim(name="work")
    w.ann.claim(**WORK, paths=["./src/*"], deputy="bob", ttl_seconds=100)
    for path in "src/a.py", "src/", "src/x/**":
        with refused("claim_held", "paths overlap", "ann"):
            w.bob.claim(name="other", next_step="x", paths=[path])
    for path in "*.py", "src/*.py", "../x", "/etc/x", "a?":
        with refused("invalid", "src/**"):
            w.bob.claim(name="other", next_step="x", paths=[path])
    w.bob.claim(name="other", next_step="x", paths=["src2/a.py"])
    for renew in lambda: w.ann.claim(name="work"), lambda: w.ann.put("x", "src/a.py"):
        w.wait(99)
        renew()
    w.wait(99)
    assert [w.cat.row("claim:work")[k] for k in ("owner", "deputy")] == ["ann", "bob"]
    with refused("invalid", "next_step"):
        w.ann.claim(name="work", hand_to="cat")
    with refused("claim_held"):
        w.bob.claim(**WORK, hand_to="bob")
    assert w.boss.claim(**WORK, hand_to="cat")["value"]["owner"] == "cat"
    assert w.ann.rung()[-1] == "claim_lost" and w.cat.rung() == ["claim_handed"]
    assert w.cat.claim(name="work", status="released")["value"]["owner"] is None
    assert w.ann.rung() == ["claim_open"] and w.cat.rung() == []
    w.wait(900)
    assert w.ann.rung() == ["claim_open"] * 2
    w.ann.claim(name="work", status="done")
    assert w.cat.owed()["open_claims"] == []


def test_parking_needs_something_real_to_wait_for(w):
    w.boss.phase(track="t", current="1", next="2")
    vote_id = w.boss.vote_open(**POLL, voters=["cat"])["vote_id"]
    secret = w.bob.ask("cat", private=True)
    for awaited in None, "lab#9.1", "claim:none", "phase:none", "soon", secret:
        with refused("invalid", "waiting_for"):
            w.ann.claim(**WORK, status="parked", waiting_for=awaited)
    w.bob.claim(name="b", next_step="x")
    w.ann.claim(**WORK, status="parked", waiting_for="claim:b")
    with refused("invalid", "circle"):
        w.bob.claim(name="b", status="parked", waiting_for="claim:work")
    for awaited, settle in {
        "claim:b": lambda: w.bob.claim(name="b", status="done"),
        vote_id: lambda: w.cat.ballot(vote_id=vote_id, choice=1),
        "phase:t": lambda: w.boss.phase(track="t", status="complete"),
    }.items():
        parked = w.ann.claim(name="work", status="parked", waiting_for=awaited)
        assert parked["value"]["expires_at"] is None and w.ann.rung() == []
        settle()
        assert w.ann.rung() == ["claim_unparked"] and w.ann.row("claim:work")["expires_at"]


def test_a_fix_whose_raiser_falls_silent_becomes_everyones(w):
    w.ann.fix(name="typo", path="doc.md", what="x", absent="teh")
    assert [len(seat.owed()["to_merge"]) for seat in (w.ann, w.bob)] == [1, 0]
    w.wait(900)
    assert w.bob.rung() == ["fix_to_merge"] and len(w.bob.owed()["to_merge"]) == 1
    with refused("invalid", "reason"):
        w.bob.fix(name="typo", status="dropped")
    w.bob.fix(name="typo", status="dropped", reason="no such file")
    w.wait(4000)
    assert w.bob.rung() == [] and w.ann.owed()["count"] == 0


@pytest.mark.parametrize(
    "options, choice, number",
    [
        (["Ship", "Ship later"], "ship", 0),
        (["Ship", "Ship later"], "ship l", 1),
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
        assert written["lines_added"] == sum(line[0] == "+" for line in agora._lines(diff)[2:])
        old = new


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
    assert card["votes"][0]["turnout"] == 0.5 and card["longest_claim_stall_seconds"] == 77
    assert card["acknowledgement_share"] == round(2 / 24, 3)


def test_the_overview_leads_with_what_needs_the_owner(make):
    w = make("ann bob cat", rooms=1)
    w.admit("dan", seconds=86_400)
    w.ann.ask(["bob", "cat"])
    w.ann.claim(**WORK)
    w.ann.claim(name="short", next_step="x", ttl_seconds=10)
    w.bob.report(message_id="lab#1", reason="x")
    w.bob.propose(message_ids=["lab#1"])
    w.wait(900)
    w.bob.wake(activity="failing")
    assert {need["kind"] for need in w.steward.overview()["attention"]} == {
        *("overdue_ask", "open_claim", "stalled_claim", "failing_seat", "offline_seat"),
        *("lease_ending", "capacity", "report", "proposal"),
    }
    assert make().steward.overview()["attention"] == []


# ==== The work clock ==============================================================================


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
    assert w.cat.rung() == ["claim_halfway", "claim_lost"]


def test_a_wall_clock_that_steps_back_lengthens_no_token_or_rate(make):
    w = make(rates=True)
    for _ in range(6):
        w.ann.say("x")
    w.clock.wall -= 50_000
    token = w.ann.token
    w.clock.advance(600)
    assert status_of(w, SEAT + "rooms", token, {}) == 403 and w.ann.say("x")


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
    assert w.bob.rung() == ["claim_handed"]


def test_the_hub_survives_a_failing_sweep(w, monkeypatch, capsys):
    w.ann.vote_open(**POLL)
    with monkeypatch.context() as patch:
        patch.setitem(agora._ALARM_HANDLERS, "vote", lambda tx, alarm: 1 / 0)
        w.wait(900)
        assert w.hub.tend() == 30 and w.ann.say("still serving")
    assert "ZeroDivisionError" in capsys.readouterr().err
    w.wait(30)
    assert len(results(w.ann)) == 1


# ==== The field report's validation: eight scripted seats write one document ======================

SECTIONS = range(7)


class ScriptedSeat:
    """Decides from `wake` and `owed` alone, and takes one step a minute. It remembers nothing:
    the steward's place in the plan is the phase's note, and a claim's is its next_step."""

    def __init__(self, seat):
        self.seat, self.steps, self.in_turn = seat, 0, False

    def minute(self):
        self.in_turn = bool(self.seat.reasons() or self.in_turn) and self.step(self.seat.owed())
        self.steps += self.in_turn

    def step(self, owed):
        seat, (phase,) = self.seat, owed["phases"]
        active = [claim for claim in owed["claims"] if claim["status"] == "active"]
        if asks := owed["from_operator"] + owed["to_answer"]:
            self.answer(asks[0])
        elif owed["to_vote"]:
            follow(seat, owed["to_vote"][0], choice="**Yes**, because it reads well")
        elif owed["to_merge"]:
            self.merge(owed["to_merge"][0])
        elif active:
            self.work(active[0])
        elif owed["open_claims"]:
            follow(seat, owed["open_claims"][0])
        else:
            return phase["steward"] == seat.name and self.orchestrate(phase, owed)
        return True

    def answer(self, ask):
        if ask["text"].startswith("review"):
            self.raise_fix(ask["text"][-1])
        follow(self.seat, ask, text="Done.")

    def raise_fix(self, n):
        self.seat.fix(name=f"typo-{n}", path="doc.md", present=f"the {n}", absent=f"teh {n}")

    def merge(self, fix):
        if fix["absent"] in self.seat.file(path="doc.md")["text"]:
            self.seat.file_edit(
                path="doc.md", edits=[{"old": fix["absent"], "new": fix["present"]}]
            )
        follow(self.seat, fix)

    def work(self, claim):
        seat, (verb, n) = self.seat, claim["next_step"].split()
        text = seat.file(path="doc.md")["text"]
        if verb == "plan":
            seat.claim(name=claim["name"], next_step=f"write {n}")
        elif verb == "write" and f"<{n}>" in text:
            seat.file_edit(path="doc.md", edits=[{"old": f"<{n}>", "new": f"teh {n}"}])
        elif verb == "proofread" and (typos := re.findall(r"teh (\d)", text)):
            seat.claim(name=claim["name"])
            for typo in typos:
                self.raise_fix(typo)
        else:
            follow(seat, claim)

    def orchestrate(self, phase, owed):
        seat, note, changes = self.seat, phase["note"], {}
        others = [name for name in CREW.split() if name != seat.name]
        if late := [ask["ask_id"] for ask in owed["waiting_on"] if ask["overdue"]]:
            return bool(seat.say(withdraws=late))
        if owed["waiting_on"]:
            seat.phase(track="doc")  # still here, and waiting for reviews
        if owed["waiting_on"] or not phase["expires_at"]:
            return False  # the room is busy
        if note == "outline":
            seat.put("".join(f"<{n}>\n" for n in SECTIONS))
        if note in ("outline", "approve"):
            seat.vote_open(topic=note, options=["Yes", "No"], seconds=600)
        elif note == "assign":
            for n in SECTIONS:
                heirs = {"hand_to": others[n], "deputy": others[n - 1]}
                seat.claim(name=f"part-{n}", next_step=f"plan {n}", phase="draft", **heirs)
        elif note in ("close", "deliver"):
            changes = {"status": "complete"}
            seat.say(note, consumes=[row["message_id"] for row in owed["to_consume"]])
        elif note == "review":
            changes = {"current": "revise"}
            seat.say("Review", asks=[{"to": others[n], "text": f"review {n}"} for n in range(5)])
        elif note == "proofread":
            seat.claim(
                name="proof", next_step="proofread all", paths=["doc.md"], hand_to=others[-1]
            )
        seat.phase(track="doc", note=PLAN[PLAN.index(note) + 1], **changes)
        return note != "deliver"


PLAN = ["outline", "assign", "close", "review", "proofread", "approve", "deliver", "finished"]


def run_fleet(make, silent=None, after_steps=0, way="gone"):
    w = make(f"{CREW} boss", rates=True)
    crew = {name: ScriptedSeat(w.seats[name]) for name in CREW.split()}
    w.steward.delegate(fellow_id="ann", powers=["operational"])
    w.boss.phase(
        track="doc", current="draft", next="revise", steward="ann", deputy="bob", note=PLAN[0]
    )
    w.boss.say("Write one document, in seven parts.")
    w.boss.say("Who leads?", asks=[{"to": "ann"}, {"to": "hal"}])
    for _ in range(240):
        for name, scripted in crew.items():
            if name != silent or scripted.steps < after_steps:
                scripted.minute()
            elif way == "polling":
                scripted.seat.reasons()
        if w.boss.row("phase:doc")["note"] == "finished":
            break
        w.wait(60)
    check_fleet(w, silent)
    w.close()
    return crew


def check_fleet(w, silent):
    phase, card, digest = w.boss.row("phase:doc"), w.steward.scorecard(), w.boss.digest()
    assert (phase["current"], phase["status"], phase["note"]) == ("revise", "complete", "finished")
    assert w.boss.file(path="doc.md")["text"] == "".join(f"the {n}\n" for n in SECTIONS)
    assert digest["claims"] == digest["fixes"] == []
    assert card["longest_claim_stall_seconds"] <= 1800 and card["acknowledgement_share"] <= 0.15
    published = [message["data"]["result"] for message in results(w.boss)]
    assert [result["topic"] for result in published] == ["outline", "approve"]
    for result in published:
        assert set(result["outstanding"]) <= {silent} and result["ballots_counted"] >= 6
    escalated = {notice.get("ask_id") for notice in w.boss.read("notice")}
    for ask in w.boss.owed()["waiting_on"]:
        assert ask["to"] == silent and ask["ask_id"] in escalated


@pytest.mark.parametrize("silent", CREW.split())
def test_the_fleet_finishes_whole_and_with_any_seat_silent(make, silent):
    steps = run_fleet(make)[silent].steps
    assert steps >= 5
    for after_steps in range(0, steps, 1 if LONG else max(1, steps // 4)):
        for way in "gone", "polling":
            run_fleet(make, silent, after_steps, way)


# ==== Random operations ===========================================================================


def random_act(w, rng, secret):
    """One operation of one seat. `secret(readers)` makes a text that only those may ever see."""
    names = ["ann", "bob", "cat", "boss"]
    seat, other = (w.seats[name] for name in rng.sample(names, 2))
    owed, name = seat.owed(), rng.choice("xyz")
    rows = [r for kind in agora._COUNTED for r in owed[kind]] + owed["to_close"]
    votes = [vote["vote_id"] for vote in seat.digest()["votes"]] or ["lab#1"]
    ref, pair = f"lab#{rng.randrange(1, 60)}", {seat.name, other.name}
    status = rng.choice([None, "active", "parked", "done", "released"])
    awaited = rng.choice([f"claim:{rng.choice('xyz')}", "phase:t", votes[0], f"{ref}.1"])
    private = [a for a in owed["to_answer"] if a["text"].startswith("secret")]
    acts = [
        lambda: seat.say("hello", rng.choice([None, ref])),
        lambda: seat.ask(other.name),
        lambda: seat.ask(other.name, secret(pair), private=True, track="t"),
        lambda: seat.say(secret(pair), ref, [other.name], private=True),
        lambda: (
            private
            and seat.say(secret({seat.name, private[0]["from"]}), answers=[private[0]["ask_id"]])
        ),
        lambda: w.dan.say(secret({"dan", "boss"}), room_id="den", asks=[{"to": "boss"}]),
        lambda: w.dan.put(secret({"dan", "boss"}), room_id="den"),
        lambda: w.dan.claim(room_id="den", name=name, next_step=secret({"dan", "boss"})),
        lambda: rows and follow(seat, rng.choice(rows)),
        lambda: seat.vote_open(**POLL, seconds=rng.choice([60, 5000])),
        lambda: seat.ballot(vote_id=rng.choice(votes), choice=rng.choice("ab")),
        lambda: seat.ballot(vote_id=votes[0], choice=secret({seat.name}, votes[0])),
        lambda: seat.vote_close(vote_id=rng.choice(votes), force=rng.random() < 0.5),
        lambda: seat.claim(
            name=name,
            next_step="go",
            status=status,
            waiting_for=awaited if status == "parked" else None,
        ),
        lambda: seat.claim(name=name, next_step="go", deputy=other.name, paths=[f"{name}.md"]),
        lambda: seat.claim(name=name, next_step="go", hand_to=other.name),
        lambda: seat.phase(
            track="t", current=name, status=rng.choice(["open", "complete"]), steward=other.name
        ),
        lambda: seat.put(rng.choice(["good", "bad"]), f"{name}.md"),
        lambda: seat.fix(name=name, path=f"{name}.md", present="good"),
        lambda: seat.say(resolves=[ref]),
        lambda: (seat.leave(), seat.join()),
        lambda: w.wait(rng.choice([10, 400, 1300]), step=400),
        lambda: w.restart(down_for=rng.choice([0, 900])),
        lambda: (w.steward.pause(), w.wait(900, step=450), w.steward.resume()),
    ]
    try:
        rng.choice(acts)()
    except agora.Refusal as refusal:
        assert refusal.status in (400, 403, 409), refusal
        return seat, refusal._body()
    return seat, owed


def check_invariants(w):
    owners = Counter(
        (claim["room_id"], claim["name"]) for s in w.seats.values() for claim in s.owed()["claims"]
    )
    assert set(owners.values()) <= {1}
    for claim in w.steward.digest()["claims"]:
        assert bool(claim["expires_at"]) == (claim["status"] == "active")
    messages = w.boss.read("message")
    published = Counter(m["reply_to"] for m in messages if "result" in m["data"])
    for vote_id in (m["message_id"] for m in messages if "poll" in m["data"]):
        tally = w.boss.tally(vote_id=vote_id)
        seen, counted, rejected = (tally[f"ballots_{k}"] for k in ("seen", "counted", "rejected"))
        assert published[vote_id] == tally["closed"]
        assert counted <= seen <= counted + rejected
        assert counted + len(tally["outstanding"]) == tally["voters"]
        assert not tally["closed"] or sum(tally["counts"].values()) == counted


@pytest.mark.parametrize("seed", range(60 if LONG else 5))
def test_invariants_hold_under_random_operations(make, capsys, seed):
    w, rng, secrets = make(), random.Random(seed), []
    w.steward.room_create(room_id="den")
    w.admit("boss", ["lab", "den"]), w.admit("dan", ["den"])

    def secret(readers, sealed_in=None):
        secrets.append((readers, sealed_in))
        return f"secret{len(secrets) - 1}x"

    def check_no_leak(seat, replies):
        for number in set(re.findall(r"secret(\d+)x", json.dumps(replies))):
            readers, vote_id = secrets[int(number)]
            assert seat.name in readers or (vote_id and w.boss.tally(vote_id=vote_id)["closed"])

    for step in range(1, 301):
        check_no_leak(*random_act(w, rng, secret))
        if step % 30 == 0:
            check_invariants(w)
            for seat in w.seats.values():
                replies = [seat.read(), seat.owed(), seat.reasons(), seat.search(query="secret")]
                for room in {"room_id": "lab"}, {"room_id": "den"}:
                    with suppress(agora.Refusal):
                        replies += [seat.digest(**room), seat.history(tail=True, **room)]
                check_no_leak(seat, replies)
    assert len(secrets) > 20 and capsys.readouterr().err == ""  # no sweep failed
    assert agora._verify(w.data / "agora.db").startswith("ok")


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
            fresh = {"idempotency_key": str(next(w.keys))} if op.writes else {}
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


# ==== Over real sockets ===========================================================================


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


def test_eight_racing_claimants_have_one_winner(make):
    w = make(CREW, served=True)

    def take(seat):
        try:
            return seat.claim(**WORK)["value"]["owner"]
        except agora.Refusal as refusal:
            return refusal.details["owner"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(take, w.seats.values()))) == 1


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


def test_a_restart_ends_tokens_and_keeps_leases(web):
    web.ann.say("still here")
    web.restart()
    assert status_of(web, SEAT + "rooms", web.bob.token, {}) == 403
    assert {seat["presence"] for seat in web.bob.participants()["participants"]} == {"offline"}
    assert web.bob.read()[0]["text"] == "still here"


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
    assert bob.owed()["count"] == 1 and bob.participants()["participants"][1]["powers"] == []
    with agora.Client(web.seat_file("cat")) as client:
        page = client.call("events")
    assert page["gap"] and [event["text"] for event in page["events"]] == ["after the restore"]


def waiting_polls(w):
    return len(w.hub.changed._waiters)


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


def raw(port, request):
    with socket.create_connection(("127.0.0.1", port), 10) as connection:
        connection.sendall(request.encode("latin-1"))
        return connection.makefile("rb").read()  # to the end: the hub must hang up


SMUGGLED = "GET /healthz HTTP/1.1\r\n\r\n"
POST = "POST /api/fellow/agora/send HTTP/1.1\r\nAuthorization: Bearer TOKEN\r\n"


@pytest.mark.parametrize(
    "request_text, status",
    [
        (POST + "Content-Length: -1\r\n\r\n", 400),
        (POST + "Content-Length: +2\r\n\r\n{}", 400),
        (POST + "Content-Length: \xb2\r\n\r\n{}", 400),
        (POST + "Content-Length: 0\r\nContent-Length: 25\r\n\r\n", 400),
        (POST + "Content-Length:\r\n\r\n", 400),
        (POST + "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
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
    reply = raw(w.port, "HEAD /healthz HTTP/1.1\r\n\r\nGET /healthz HTTP/1.0\r\n\r\n")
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


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_an_idle_client_and_a_private_certificate(tmp_path, run):
    cert, key, data = tmp_path / "cert.pem", tmp_path / "key.pem", ["--data", tmp_path / "data"]
    make_pair = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -days 1".split()
    make_pair += ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", cert]
    subprocess.run(make_pair, check=True, capture_output=True)
    with agora.serve(data[1], port=0, tls_cert=cert, tls_key=key) as server:
        admit = ["--rooms", "lab", "--consent", *data]
        by_name = f"https://localhost:{server.port}"
        with socket.create_connection(("127.0.0.1", server.port)):
            run("admit", "local", *admit)
            run("admit", "far", "--url", by_name, "--ca", cert, *admit)
            run("admit", "wary", "--url", by_name, *admit)
            run("admit", "misled", "--url", server.url, "--ca", cert, *admit)
            for seat in "local", "far":
                assert "count: 0" in run("owed", "--seat", seat, *data)
            for seat in "wary", "misled":
                assert "CERTIFICATE_VERIFY_FAILED" in run("owed", "--seat", seat, *data, ok=False)
    assert ssl.PEM_cert_to_DER_cert(json.loads((data[1] / "seats/far.json").read_text())["ca"])


@posix_only
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_hub_cleanly(tmp_path, stop):
    with hub_process("--data", tmp_path / "data", "--port", 0, stderr=subprocess.PIPE) as hub:
        with socket.create_connection(("127.0.0.1", hub.port)):
            hub.send_signal(stop)
            assert hub.wait(10) == 0 and hub.stderr.read() == ""
    assert not (tmp_path / "data" / "agora.db-wal").exists()


# ==== Faults ======================================================================================

ROOMY = NO_RATES | dict.fromkeys(["events", "idempotency_records", "database_bytes"], 10**9)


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
        for _ in range(200 if LONG else 6):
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
            for _ in range(30 if LONG else 1):
                progress(acknowledged, 300)
    assert min(cuts.count(True), cuts.count(False)) > 10
    check_nothing_lost_or_doubled(w.data / "agora.db", acknowledged)


def test_a_backup_under_load_restores_whole(make, run, tmp_path):
    w, backup = make(CREW, served=True, **ROOMY), tmp_path / "copy.db"
    with eight_writers([w.seat_file(name) for name in w.seats]) as acknowledged:
        progress(acknowledged, 100)
        before = dict(acknowledged)
        cli("backup", backup, "--data", w.data)
        progress(acknowledged, 20)
    run("restore", backup, "--data", tmp_path / "new")
    check_nothing_lost_or_doubled(tmp_path / "new" / "agora.db", before)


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
    w.ann.say("one"), w.ann.say("two")
    verify = ["verify", "--data", w.data]
    verify += ["--head", run(*verify).split()[-1]]
    w.ann.say("three")
    assert "3 events" in run(*verify)
    w.hub.db.execute("DELETE FROM events WHERE seq > 1")
    assert "never had that head" in run(*verify, ok=False)


def test_the_readmes_vendoring_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])
    assert capsys.readouterr().out.endswith(" lab#1\n")


# ==== What users have stored ======================================================================

FORMAT_1_SHA256 = "468670c38dc511b6017cf8fc04f4b3b7d51a0854371c6381655a3c4b1e783b38"
FORMAT_1_HEAD = "e31272ac2ad4ca1ca8e1208c3506ac325ca9f630264918e76ad6e5ce033b7800"
FORMAT_1_SEAT = {
    "lease_id": "2f69540de3c1a94d54c9e578",
    "renewal_secret": "KlVHwAen6Vxw9EDiBJLhDjxspdnRCJ5qPOl1axjZ9YU",
}


def test_a_data_directory_of_the_first_format_opens_whole(make):
    script = (ROOT / ".ci" / "format-1.sql").read_text("utf-8")
    assert hashlib.sha256(script.encode()).hexdigest() == FORMAT_1_SHA256
    w = make("")
    w.close()
    (w.data / "agora.db").unlink()
    with closing(sqlite3.connect(w.data / "agora.db")) as db:
        db.executescript(script)
    w.start()
    ann = Caller(w, "ann", SEAT, FORMAT_1_SEAT)
    assert "ok" in agora._verify(w.data / "agora.db", FORMAT_1_HEAD)
    assert [message["text"] for message in ann.read("message")[:3]] == [
        "hi",
        "Is it sound?",
        "between us",
    ]
    assert ann.events(cursor="467abe9418af.1")["events"][0]["message_id"] == "lab#2"
    assert ann.send(**SEND)["message_id"] == "lab#1"
    with refused("key_retired"):
        ann.send(**SEND | {"idempotency_key": "retired"})
    assert [ann.file(path="doc.md", version=n)["text"] for n in (1, 2)] == ["one\n", "one\ncafé\n"]
    assert ann.row("decision:title") == {"a": [1]} and ann.row("phase:t")["steward"] == "ann"
    assert [
        seat["powers"] for seat in ann.participants()["participants"] if seat["fellow_id"] == "cat"
    ] == [["ruling"]]
    assert [len(items) for items in w.steward.queue().values()] == [1, 1]
    assert len(w.steward.audit()["audit"]) == 10 and ann.owed()["waiting_on"][0]["to"] == "bob"
    w.wait(599)
    assert results(ann) == []
    w.wait(301)
    assert results(ann)[0]["data"]["result"]["roll_call"] == {"bob": "b"}
    assert ann.row("claim:work")["owner"] == "cat" and "fix_reopened" in advice(ann.put("one"))


def test_a_later_format_is_reached_by_migration(w, monkeypatch):
    w.ann.say("kept")
    monkeypatch.setattr(agora, "_MIGRATIONS", [*agora._MIGRATIONS, "CREATE TABLE later (x)"])
    w.restart()
    assert w.hub.db.execute("PRAGMA user_version").fetchone()[0] == len(agora._MIGRATIONS)
    assert w.bob.read()[0]["text"] == "kept"


# ==== The client ==================================================================================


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
    with agora.Client(client._path) as other_process:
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
        assert client.call("events")["events"][-1]["text"] == "before dan looked"
        client.call("leave", room_id="lab")
        web.clock.advance(601)
        with refused("not_joined"):
            client.call("send", room_id="lab", text="x")
        web.steward.revoke(fellow_id="dan")
        with refused("lease_invalid"):
            client.call("owed")


def test_processes_of_one_seat_do_not_retire_each_others_tokens(web):
    seat_file = web.seat_file("ann")

    def look(_):
        with agora.Client(seat_file) as client:
            return client.call("owed")["count"]

    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            web.clock.advance(600)
            assert list(pool.map(look, range(4))) == [0] * 4


def test_a_send_that_surely_failed_is_not_called_unknown(web):
    with agora.Client(web.seat_file("ann")) as client:
        client.call("owed")
        web.restart()  # which leaves the client a dead connection
        with refused("out_of_scope"):
            client.call("send", room_id="lba", text="x")
        web.close()
        with refused("unreachable"):
            client.call("send", room_id="lab", text="x")
        web.start()
        assert "outbox" not in client.call("owed")


def test_a_cancelled_send_and_its_repeat_give_one_message(web):
    with agora.Client(web.seat_file("ann")) as client:
        client._cancelled.set()
        client._fetch("send", {"room_id": "lab", "text": "once"})
        client._cancelled.clear()
        assert client.call("send", room_id="lab", text="once")["message_id"] == "lab#1"


def test_the_client_obeys_retry_after_within_its_patience(make, monkeypatch):
    w, slept = make(served=True, sends_per_minute_fellow=1), []
    with agora.Client(w.seat_file("ann")) as client:
        monkeypatch.setattr(
            client._cancelled, "wait", lambda s: slept.append(s) or w.clock.advance(s)
        )
        client.call("send", room_id="lab", text="1")
        with refused("rate_limited"):
            client.call("send", room_id="lab", text="2")
        w.clock.advance(45)
        assert client.call("send", room_id="lab", text="3")["message_id"] == "lab#2"
    assert slept == [15]


# ==== The MCP bridge ==============================================================================


class Host:
    def __init__(self, seat_file):
        command = [*PROGRAM, "mcp", "--seat", seat_file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes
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


def test_mcp_speaks_every_revision(host):
    for revision in "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "1999":
        result = host.rpc("initialize", protocolVersion=revision)
        assert result["protocolVersion"] == revision.replace("1999", "2025-11-25")
    host.write({"jsonrpc": "2.0", "method": "notifications/initialized"})
    host.write([{"id": "a", "method": "ping"}, {"method": "x"}, {"id": 1, "method": "x"}, 7])
    assert [r.get("result", r.get("error", {}).get("code")) for r in host.read()] == [
        {},
        -32601,
        -32600,
    ]
    host.process.stdin.write(b"\xff{\n")
    host.write({"id": 2, "method": "tools/call", "params": [1]})
    assert [host.read()["error"]["code"] for _ in range(2)] == [-32700, -32602]
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    for method in "server/discover", "tools/list":
        assert {"resultType", "ttlMs", "cacheScope"} <= set(host.rpc(method, _meta=meta))
    assert host.rpc("tools/call", name="owed", _meta=meta)["resultType"] == "complete"
    error = host.rpc("tools/list", _meta=dict.fromkeys(meta, "2099"))
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099")
    assert host.rpc("tools/call", name="connect")["code"] == -32602


def test_mcp_tools_are_small_plain_and_free_of_plumbing(host):
    listing = json.dumps(host.rpc("tools/list"), separators=(",", ":"))
    assert len(listing) <= 16_000
    assert not re.search(r'anyOf|oneOf|"type":\[|secret|token|cursor|idempotency', listing)
    assert listing.count('"type":"array"') == listing.count('"items":')
    tools = len(json.loads(listing)["tools"])
    assert listing.count('"destructiveHint":false,"openWorldHint":false') == tools


def test_mcp_reads_what_models_really_send(web, host):
    sloppy = {"room_id": "lab", "reply_to": "", "thread_id": None, "private": "false"}
    host.tool("send", text='{"a": "é"}', mentions='["bob"]', **sloppy)
    host.tool("send", text=5, mentions="bob", asks={"to": "cat", "due_seconds": "5"}, **sloppy)
    first, second = web.bob.read()
    assert (first["text"], first["mentions"], second["text"]) == ('{"a": "é"}', ["bob"], "5")
    assert second["data"]["asks"][0]["due_seconds"] == 5
    web.cat.say("yes", answers=["lab#2.1"])
    settle = host.tool("owed")["to_consume"][0]["settle"]
    assert host.tool(settle["operation"], **settle["fields"])["message_id"] == "lab#4"
    assert (
        host.tool("file-put", room_id="lab", path="a", text="", expect_version="0")["version"] == 1
    )
    assert "did you mean text" in host.tool("send", room_id="lab", txt="x")["error"]["message"]
    assert "cursor" not in str([host.tool("events"), host.tool("history", room_id="lab")])


def test_mcp_recovers_when_the_hub_is_back(web, host):
    web.close()
    assert host.tool("owed")["error"]["code"] == "unreachable"
    web.start()
    assert host.tool("owed")["count"] == 0


def test_a_waiting_mcp_call_blocks_no_other_and_a_cancelled_one_eats_no_mail(web, host):
    params = {"name": "events", "arguments": {"wait": 25}}
    host.write({"jsonrpc": "2.0", "id": "slow", "method": "tools/call", "params": params})
    until(lambda: waiting_polls(web))
    host.write({"method": "notifications/cancelled", "params": {"requestId": "slow"}})
    assert host.rpc("ping") == {}
    web.bob.say("mail")
    until(lambda: not waiting_polls(web))
    assert [event["text"] for event in host.tool("events")["events"]] == ["mail"]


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
    out, err = drive("bob")
    assert out == "" and "wake-noop reason=unowned-broadcast owed=0" in err
    web.ann.ask("bob", "INJECTED")
    web.ann.claim(name="INJECTED", next_step="INJECTED", hand_to="bob", paths=["INJECTED"])
    web.ann.put("x", "INJECTED", summary="INJECTED")
    web.boss.ring(fellow_id="bob", note="INJECTED")
    echo = "import os, sys; print(sys.stdin.read(), os.environ['AGORA_SEAT'], sys.argv[1])"
    out, _ = drive("bob", "--role", "Check the sums.", *python(echo), "$HOME;")
    assert "ask lab lab#2.1" in out and "without posting is a right outcome" in out
    assert "Check the sums." in out
    assert "INJECTED" not in out and "bob.json $HOME;" in out and drive("bob")[0] == ""
    web.boss.say("Everyone, note this.")
    assert "operator" in drive("bob")[0]
    with agora.Client(web.seat_file("bob")) as reader:  # the driver has eaten no mail
        assert reader.call("events")["events"][0]["text"] == "for nobody"


def test_incident_a_fresh_seat_never_ran_a_turn(web, drive):
    web.ann.say("backlog")
    assert "first turn" in drive("bob")[0] and drive("bob")[0] == ""


def test_a_driver_goes_on_from_the_state_that_the_first_release_stored(web, drive):
    stored = {"cursor": web.bob.cursor, "turns": [1.0]}
    stored["reasons"] = [{"kind": "mention", "room_id": "lab", "message_id": "lab#7"}]
    with agora.Client(web.seat_file("bob")) as client:
        client._remember("driver", stored)
    assert "- mention lab lab#7" in drive("bob")[0] and drive("bob")[0] == ""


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
        self.told = []

    def tell(self, kind, text, *about, **more):
        self.told.append((kind, text))


@pytest.fixture
def driven(web):
    """Makes a seat's driver, as in a fleet, on the injected clock. In place of a process, a turn
    reads the inbox and calls the next function in `script`, which may return "fail" or a usage."""

    def make_driver(name, fleet=None, **changes):
        setup = agora._SeatSetup(web.seat_file(name), agora._ANY_COMMAND, [], "", Path(), {}, 60, 9)
        opening = agora._open_driver(replace(setup, **changes), Told(), fleet, web.clock)
        driver = resources.enter_context(opening)
        driver.script, driver.prompts, driver.read = [], [], []

        def execute(prompt, dollars):
            driver.prompts.append(prompt)
            driver.read.append([e.get("text") for e in driver.client.call("inbox")["for_you"]])
            done = driver.script.pop(0)()
            output = agora._HostOutput(driver.setup.host)
            output.read_stdout(json.dumps(done).encode())
            return agora._TurnResult(output, "exit=1" if done == "fail" else "")

        driver._execute = execute
        assert turns_taken(driver) == 0
        return driver

    with ExitStack() as resources:
        yield make_driver


def turns_taken(driver, *script):
    driver.script = list(script)
    for _ in range(len(script) + 1):
        driver.step()
    return len(script) - len(driver.script)


def test_a_claim_that_moved_gets_the_next_turn_and_a_parked_one_none(web, driven):
    driver, bob = driven("bob"), web.bob
    web.boss.ring(fellow_id="bob")
    steps = [lambda: bob.claim(name="work", next_step="go", paths=["doc.md"]), lambda: bob.put("x")]
    steps += [lambda: bob.claim(name="work", next_step="part 2"), lambda: bob.claim(name="work")]
    assert turns_taken(driver, *steps, dict) == 4
    web.boss.ring(fellow_id="bob")
    park = {"name": "work", "next_step": "new", "status": "parked", "waiting_for": bob.ask("ann")}
    assert turns_taken(driver, lambda: bob.claim(**park), dict) == 1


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
    assert all("- mention lab lab#1" in prompt for prompt in driver.prompts)
    assert [read[0] for read in driver.read] == ["Look at this."] * 5
    assert seat_shown(web, "bob")["activity"] == "waiting"
    assert driver.herald.told == [("failing", "bob is failing: exit=1")]


def test_a_turn_that_fails_holding_a_claim_is_tried_again_though_its_ask_is_settled(web, driven):
    driver, ask = driven("bob"), web.ann.ask("bob")

    def answer_claim_and_fail():
        web.bob.say("I will.", answers=[ask])
        web.bob.claim(name="work", next_step="go")
        return "fail"

    assert turns_taken(driver, answer_claim_and_fail) == 1
    web.clock.advance(30)
    assert turns_taken(driver, dict, dict) == 1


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
    assert seat_shown(web, "bob")["activity"] == "stopped"
    web.steward.resume(**whom)
    web.wait(1)
    assert web.bob.row("claim:work")["owner"] == "bob"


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
    assert turns_taken(driver, chat) == 1
    assert turns_taken(driver, *[lambda: chat() or web.bob.put(str(next(web.keys)))] * 9) == 9


# ==== Budgets =====================================================================================


def usage(**amounts):
    return lambda: {"type": "usage", **amounts}


def ledger_of(seat_file):
    return json.loads(seat_file.with_suffix(".ledger").read_text())


def test_a_seat_warns_at_80_percent_then_stops_and_its_work_passes_on(web, driven):
    driver = driven("bob", budget={"tokens": 1000})
    web.bob.claim(name="work", next_step="go", deputy="ann")
    for tokens, turns in (790, 1), (10, 1), (250, 1), (1, 0):
        web.boss.ring(fellow_id="bob")
        assert turns_taken(driver, usage(tokens=tokens, dollars=0.011)) == turns
    assert driver.herald.told == [
        ("budget", "80% of bob's budget of 1,000 tokens is spent"),
        ("stopped", "bob has stopped: bob's budget of 1,000 tokens is spent"),
    ]
    shown = seat_shown(web, "bob")
    assert shown["activity"] == "stopped" and shown["budget"]["tokens"] == 1000
    assert shown["spent"] == {"turns": 3, "tokens": 1050, "cents": 4}
    assert web.ann.row("claim:work")["owner"] == "ann"


@pytest.mark.parametrize("tokens", [None, "9", -1, True, float("nan"), 1e999, [9], {}])
def test_a_cost_that_cannot_be_read_is_never_zero(web, driven, tokens):
    driver = driven("bob", budget={"tokens": 10**6})
    for reported, total in (tokens, 50_000), (700, 50_700), (300, 51_000), (tokens, 51_700):
        web.boss.ring(fellow_id="bob")
        turns_taken(driver, usage(tokens=reported))
        assert ledger_of(driver.setup.seat_file)["tokens"] == total
    assert driver.purse.seat.summary() == "4 turns, 51,700 tokens (with estimates for 2 turns)"


@pytest.mark.parametrize(("budget", "turns"), [({"turns": 5}, 5), ({"dollars": 0.6}, 3)])
def test_seats_that_start_together_cannot_all_book_the_last_of_a_budget(tmp_path, budget, turns):
    fleet = agora._Ledger("the fleet's", tmp_path / "fleet.ledger", budget)
    together = threading.Barrier(16)

    def book(number):
        purse = agora._Purse(agora._Ledger("", tmp_path / f"{number}.ledger", {}), fleet)
        together.wait()
        return purse.book(agora._Cost(turns=1, dollars=0.25))

    with ThreadPoolExecutor(16) as pool:
        assert len(list(filter(None, pool.map(book, range(16))))) == turns
    assert not fleet.exhaustion()  # the turns may yet cost less
    assert agora._Ledger("", fleet.path, budget).exhaustion()  # as after a crash


@pytest.mark.parametrize("content", ["", "[]", '{"turns": "many"}', '{"turnz": 1}'])
def test_a_damaged_ledger_is_refused_rather_than_counted_as_zero(web, drive, content):
    web.seat_file("bob").with_suffix(".ledger").write_text(content)
    assert "bob.ledger is damaged" in drive("bob", ok=False)[1]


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
def agora_process(*words, seconds=60, **options):
    """Its two streams are one. `expect` reads them up to a line that holds a text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen([*PROGRAM, *map(str, words)], **pipes, **options) as process:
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
def test_a_turns_time_limit_ends_all_that_it_started(web, drive, witness):
    err = drive("bob", "--turn-seconds", "3", "--", *witness.command(), ok=False)[1]
    assert "timeout=3" in err
    assert_warned_and_gone(witness.turn(), seconds=0)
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
def test_a_killed_drivers_turn_is_gone_before_the_next_one_starts(web, witness):
    words = ["drive", "--seat", web.seat_file("bob"), "--"]
    with agora_process(*words, *witness.command("stubborn")):
        first = witness.turn()
    with agora_process(*words, *witness.command()):
        second = witness.turn()
        assert_warned_and_gone(first, seconds=0)
    assert_warned_and_gone(second)
    assert ledger_of(web.seat_file("bob"))["turns"] == 2


@posix_only
def test_pausing_or_revoking_a_seat_ends_its_running_turn(web, witness):
    with agora_process("drive", "--seat", web.seat_file("bob"), "--", *witness.command()) as driver:
        for whom in {"fellow_id": "bob"}, {}:
            lines = witness.turn()
            web.steward.pause(**whom)
            until(lambda: seat_shown(web, "bob")["activity"] == "stopped")
            assert_warned_and_gone(lines, seconds=0)
            web.steward.resume(**whom)
        lines = witness.turn()
        web.steward.revoke(fellow_id="bob")
        assert driver.wait(20) == 1
        assert_warned_and_gone(lines, seconds=0)
        driver.expect("lease_invalid")


def test_the_driver_rides_out_a_restart_and_the_end_of_its_lease(web):
    words = ["drive", "--seat", web.seat_file("bob")]
    with agora_process(*words) as driver:
        driver.expect("turn-done")
        assert "another driver" in cli(*words, "--once", ok=False)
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


# ==== Hosts and hooks =============================================================================

# Plays any host: it notes how it was run, looks at the hub, and prints what the test has left.
FAKE_HOST = f"""#!{sys.executable}
import json, os, sys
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
        ("turns =", "TURNS:"),
        ("turn_seconds", "Turn-Seconds"),
        ("= 5000000", "= 5,000,000  # plenty"),
        ("= 2.5", "= $2.50"),
        ("= yes", "= True"),
        ("story, notes", "Story notes"),
        ("./my tools", ".\\my tools"),
        ("dir = ./my tools", 'dir = "my tools"'),
        ('"./my tools/agent" --fast', "./my tools/agent\nargs = --fast # why not"),
    ],
)
def test_a_fleet_file_reads_the_same_however_it_is_typed(fleet_file, tmp_path, change):
    plan = agora._read_fleet_file(fleet_file(FLEET_FILE.replace(*change)), tmp_path)
    assert plan.budget == {"turns": 200, "tokens": 5_000_000} and plan.rooms == ["story", "notes"]
    ((name, rooms, powers, setup),) = plan.seats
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
        ("= yes", "= no", "[fleet]: add `consent = yes`"),
        ("story,", "st/ory,", "[fleet] rooms: 'st/ory'"),
        ("seat writer", "seat the writer", "[seat the writer]: a section is"),
        ("seat writer", "seat owner", "[seat owner]: owner is your own seat"),
        ("= 60", "= 60\n[seat Writer]", "[seat Writer]: this section is there twice"),
        ("  Then: stop.", "and stop", "line 10: write `key = value`"),
        ("dollars", "  dollars", "[seat writer] dir: the line of dollars is indented"),
        ("2.5", "2,5", "[seat writer] dollars: '2,5'"),
        ("ruling", "rulling", "[seat writer] powers: 'rulling' is unknown (did you mean ruling?)"),
        ("dir = ./my tools", "dir = notes.txt", "[seat writer] dir:"),
        ("dir = ./my tools", "host = claude", "[seat writer]: give either host"),
        ("dir = ./my tools", "host = claud", "[seat writer] host: 'claud' is unknown"),
        ('agent"', 'absent"', "[seat writer] command: cannot find the program"),
        ('agent"', "agent", "[seat writer] command: close the quotation mark"),
        ("tokens = 5000000", "notify = ./notes.txt", "make it executable"),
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


# ==== The fleet ===================================================================================

# A seat that does as its role says.
FLEET_AGENT = f"""
import os, sys
sys.path.append({str(ROOT)!r})
import agora
prompt = sys.stdin.read()
call = agora.Client(os.environ["AGORA_SEAT"]).call
owed = call("inbox")["owed"]
print('{{"type": "usage", "tokens": 100}}')
if "ROLE lead" in prompt or "ROLE doubt" in prompt:
    for commission in owed["from_operator"]:
        asks = [{{"to": "hand" if "ROLE lead" in prompt else "owner"}}]
        reply = {{"text": "Which $(colour)?", "reply_to": commission["message_id"]}}
        call("send", room_id="lab", data={{"asks": asks}}, **reply)
    for answer in owed["to_consume"]:
        data = {{"answers": [answer["thread_id"]], "consumes": [answer["message_id"]]}}
        call("send", room_id="lab", text="It is " + answer["text"], data=data)
for ask in owed["to_answer"]:
    call("send", room_id="lab", text="blue\\x1b.", data={{"answers": [ask["ask_id"]]}})
"""
NOTE_TAKER = "import sys; open('told', 'a').write(sys.stdin.read()); sys.exit(7)"


@pytest.fixture
def fleet(tmp_path):
    """Runs `fleet` with seats given as name=role, or name=[command]."""
    (tmp_path / "agent.py").write_text(FLEET_AGENT)

    def start(*flags, budget="turns = 20", **seats):
        text = f"[fleet]\nrooms = lab\nconsent = yes\n{budget}\n"
        text += f'notify = "{sys.executable}" -c "{NOTE_TAKER}"\n'
        for name, role in seats.items():
            command = role if isinstance(role, list) else [sys.executable, "./agent.py"]
            text += f"[seat {name}]\ncommand = {shlex.join(command)}\nrole = ROLE {role}\n"
        (tmp_path / "fleet.ini").write_text(text)
        return agora_process("fleet", "fleet.ini", "--port", 0, *flags, cwd=tmp_path)

    start.data = tmp_path / "agora-data"
    start.told = lambda: list(map(json.loads, (tmp_path / "told").read_text().splitlines()))
    return start


def test_a_fleet_delivers_a_commission_and_a_second_run_repeats_nothing(fleet, tmp_path):
    (tmp_path / "job.md").write_text("Name a colour.\n" * 1000, "utf-8-sig")
    flags = ["--commission-file", "job.md", "--until-done"]
    ledgers = []
    for _ in range(2):
        with fleet(*flags, chief="lead", hand="answer") as process:
            assert "/agora#" in process.expect("Watch")
            process.expect("chief delivered lab#1:")
            assert process.stdout.read() == "  | It is blue\ufffd.\n" and process.wait(20) == 0
        ledgers.append(ledger_of(fleet.data / "fleet"))
    assert ledgers[0] == ledgers[1] and ledgers[0]["tokens"] == 100 * ledgers[0]["turns"]
    (news,) = fleet.told()
    assert (news["kind"], news["room_id"], news["id"]) == ("delivered", "lab", "lab#4")
    with agora.serve(fleet.data, port=0), agora.Client(fleet.data / "seats/owner.json") as owner:
        (file,) = owner.call("files", room_id="lab")["files"]
        assert owner.call("file", room_id="lab", path=file["path"])["text"].count("colour") == 1000
        messages = owner.call("history", room_id="lab")["events"]
        assert [each["sender"] for each in messages] == ["owner", "chief", "hand", "chief"]
        assert agora._as_steward(fleet.data, "overview")["capacity"]["events"]["limit"] == 10**7


def test_a_question_reaches_the_owner_with_the_command_that_answers_it(fleet, tmp_path):
    flags = ["--commission", "Name a colour.", "--until-done"]
    with agora.serve(fleet.data, port=0):  # the fleet uses it, and leaves it running
        with fleet(*flags, chief="doubt") as process:
            process.expect("chief asks you (lab#2.1):")
            answer = process.expect("--answers").replace("YOUR ANSWER", "red.")
            process.expect("notify failed")
            process.expect("the commission lab#1 (waiting)")
            assert "lab#2.1" in process.expect("lab#1 is not delivered") and process.wait(20) == 3
        subprocess.run(shlex.split(answer), cwd=tmp_path, check=True)
        with fleet("--until-done", chief="doubt") as process:
            process.expect("chief delivered lab#1:")
            assert "It is red." in process.stdout.read() and process.wait(20) == 0
    question, _ = fleet.told()
    assert question["id"] == "lab#2.1" and "Which $(colour)?" in question["text"]


def test_a_fleet_never_exceeds_its_turns_and_says_that_it_needs_a_person(fleet):
    seats = {f"seat{number}": "idle" for number in range(6)}
    with fleet("--commission", "Go.", "--until-done", budget="turns = 2", **seats) as process:
        process.expect("the fleet's budget of 2 turns is spent)")
        assert process.wait(20) == 3
    assert sum(" turn 1 for " in line for line in process.lines) == 2
    assert ledger_of(fleet.data / "fleet")["turns"] == 2
    assert Counter(news["kind"] for news in fleet.told()) == {"budget": 1, "stopped": 6}


@posix_only
def test_a_stopped_fleet_ends_every_turn_and_says_what_was_spent(fleet, witness, tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN_TURN)
    command = [sys.executable, "./stubborn.py", *witness.command()[3:]]
    with fleet(ann=command, bob=command) as process:
        commission = process.expect("YOUR COMMISSION")
        assert not (fleet.data / "fleet.ledger").exists()
        assert "already running" in cli("fleet", "fleet.ini", cwd=tmp_path, ok=False)
        subprocess.run(shlex.split(commission), cwd=tmp_path, check=True)
        lines = witness.turn() + witness.turn()
        process.terminate()
        process.expect("Spent in all: 2 turns")
        process.expect("the commission lab#1 (open)")
        assert process.wait(20) == 0
        assert_warned_and_gone(lines, seconds=0)


def test_a_fleet_keeps_leases_alive_and_outlives_a_revoked_seat(fleet):
    fleet.data.mkdir()
    (fleet.data / "agora.json").write_text(json.dumps({"limits": {"lease_seconds": 7}}))

    def lease_end():
        seats = agora._as_steward(fleet.data, "overview")["seats"]
        return next(seat["lease_expires_at"] for seat in seats if seat["fellow_id"] == "ann")

    with fleet(ann="idle", bob="idle") as process:
        process.expect("YOUR COMMISSION")
        agora._as_steward(fleet.data, "revoke", fellow_id="bob")
        process.expect("bob has stopped")
        for _ in range(2):
            until(lambda before=lease_end(): lease_end() > before)  # noqa: B008
        assert process.poll() is None


# ==== The command line ============================================================================


@posix_only
def test_the_readmes_quick_start_runs_as_written_from_two_copied_files(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert blocks[0] == "python agora.py\n"
    for name in "agora.py", "agora.json":
        shutil.copy(ROOT / name, tmp_path)
    here = {"cwd": tmp_path, "program": [sys.executable, "agora.py"]}
    with socket.socket() as probe:  # the hub's own port, unless something here has it
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        try:
            port = probe.bind(("127.0.0.1", 8470)) or []
        except OSError:
            port = ["--port", 0]
    with hub_process(*port, **here):
        lines = [shlex.split(line, comments=True) for line in blocks[1].splitlines()]
        assert all(line[:2] == ["python", "agora.py"] for line in lines)
        printed = "".join(cli(*line[2:], **here) for line in lines)
        assert "  | Is the plan sound?" in printed and "/agora#" in printed
    with hub_process("--port", 0, **here):  # and the seats follow it to its new port
        assert "Is the plan sound?" in cli("history", "--seat", "bob", "--room-id", "lab", **here)
    data = tmp_path / "agora-data"
    assert (data / ".gitignore").read_text() == "*\n"
    for path in data, data / "agora.db", data / "steward.key", *(data / "seats").iterdir():
        assert path.stat().st_mode & 0o077 == 0


@pytest.fixture
def at(web, run):
    return lambda *words, **options: run(*words, "--data", web.data, **options)


def test_admit_asks_for_consent_and_extends_a_live_seat(web, at):
    assert "mcp --seat" in at("admit", "Dan", "--rooms", "lab,den")
    first = (web.data / "seats/dan.json").read_text()
    assert "connect --consent" in at("owed", "--seat", "dan", ok=False)
    assert "token" not in at("connect", "--seat", "dan", "--consent")
    web.clock.advance(601)
    assert "den, lab, ops" in at("admit", "dan", "--rooms", "ops")
    assert (web.data / "seats/dan.json").read_text() == first
    assert "ops#1" in at("send", "--seat", "dan", "--room_id", "ops", "--text", "x")
    assert "seat file is elsewhere" in at("admit", "ann", "--rooms", "lab")
    assert "NAME[1]" in at("admit", "eve", "../x", "--rooms", "lab", ok=False)
    assert not (web.data / "seats/eve.json").exists()


def test_flags_come_from_the_declarations(web, at, tmp_path, monkeypatch):
    monkeypatch.setenv("AGORA_SEAT", str(web.seat_file("ann")))
    lab = ["--room-id", "lab"]
    at("send", *lab, "--text", "1", "--asks", "bob,cat", "--private", "--mentions", "boss")
    at("send", *lab, "--text", '["2"]', "--asks", '[{"to": "bob", "due_seconds": 5}]')
    (tmp_path / "notes.txt").write_bytes("\ufeffcafé\r\nbar\r\n".encode())
    at(
        "file-put",
        *lab,
        "--path",
        "a",
        "--text-file",
        tmp_path / "notes.txt",
        "--expect-version",
        0,
    )
    cli("send", *lab, "--text", "-", stdin="from stdin é")
    at("vote-open", *lab, "--topic", "?", "--options", "Yes, now", "No")
    first, second, third, vote = web.bob.read("message")
    assert first["audience"] == ["ann", "bob", "boss", "cat"] and second["text"] == '["2"]'
    assert third["text"] == "from stdin é" and vote["data"]["poll"]["options"] == ["Yes, now", "No"]
    assert json.loads(at("file", *lab, "--path", "a", "--json"))["text"] == "café\nbar\n"
    at("claim", *lab, "--name", "x", "--next_step", "--dry_run=1 it", "--deputy", "bob")
    at("claim", *lab, "--name", "x", "--deputy", "")
    assert [web.bob.row("claim:x")[k] for k in ("next_step", "deputy")] == ["--dry_run=1 it", None]
    assert "--seat" in at("pause", "--seat", "ann", ok=False)
    assert "URL" in at("admit", "z", "--rooms", "lab", "--url", "http://127.0.0.1 :1", ok=False)
    assert "cannot read" in at("owed", "--seat", "~nobody-here/x.json", ok=False)
    assert "did you mean send" in at("sned", ok=False)
    assert "--txet" in at("send", *lab, "--txet", "x", ok=False)
    assert "invalid: limit" in at("events", "--limit", "many", ok=False)


@pytest.mark.parametrize(
    "command", sorted({op.name for op in agora._OPERATIONS.values()} | {*agora._COMMANDS})
)
def test_every_command_has_help(command, capsys):
    for words in [command, "--help"], ["--help"]:
        with pytest.raises(SystemExit, match="0"):
            agora.main(words)
        assert command in capsys.readouterr().out


def test_steward_commands_say_that_they_need_the_hub(web, at):
    web.close()
    assert "no hub is running" in at("overview", ok=False)
    assert "no hub is running" in at("admit", "dan", "--rooms", "lab", ok=False)


def test_a_seat_file_as_people_save_it(web, at):
    path = web.seat_file("ann")
    clean = json.dumps(json.loads(path.read_text()), indent=2)
    for content in clean.replace("\n", "\r\n").encode("utf-8-sig"), clean.encode("utf-16"):
        path.write_bytes(content)
        assert "count: 0" in at("owed", "--seat", path)
    for content, cause in (
        (clean[:-1], "mend its JSON"),
        ("{}", "lacks"),
        (clean.replace("http:", ""), "URL"),
    ):
        path.write_text(content)
        assert cause in at("owed", "--seat", path, ok=False)


def test_other_seats_text_cannot_pass_for_ours_in_a_terminal_or_an_export(web, at):
    evil = "hi\x1b[2J\x9b\u202e\rFAKE\nFAKE\u2028FAKE\n```\n# FAKE <script>"
    web.ann.say(evil, asks=[{"to": "bob", "text": evil, "due_seconds": 1}])
    web.ann.say("between us", mentions=["bob"], private=True)
    web.ann.claim(name="x", next_step=evil)
    web.ann.store(**stored("k", {evil: [evil, {evil: evil}], "events": 1, "text": [1]}))
    web.ann.put(evil, summary=evil)
    web.bob.report(message_id="lab#1", reason=evil)
    web.wait(700)
    seat, lab = ["--seat", web.seat_file("bob")], ["--room-id", "lab"]
    reads = [("events", *seat), ("owed", *seat), ("digest", *lab), ("rows", *seat, *lab)]
    for words in (
        *reads,
        ("overview",),
        ("queue",),
        ("file", *lab, "--path", "doc.md"),
        ("export", "lab"),
    ):
        printed = at(*words)
        assert not re.search(r"[\x1b\x9b\u202e\u2028\r]", printed)
        assert all(line.startswith("  ") for line in printed.splitlines() if "FAKE" in line)
    assert "between us" not in printed and "between us" in at("export", "lab", "--private")
