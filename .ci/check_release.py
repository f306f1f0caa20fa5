"""Every interface of each release keeps working. check_upgrade.py covers their data.

One conversation uses every released route, field and error code. It is held first by the released
program alone, then with the new one at either end, and each reply must say all that it said then.
"""

import inspect
import io
import json
import re
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from itertools import count, pairwise
from urllib.parse import urlencode

import pytest
from gate import SEAT, STEWARD, Clock, no_rates
from released import FIRST, LATER

import agora
from test_agora import cli, fetch, write_config

request_ids = count()
SEATS = ["ann", "bob", "cat", "dan", "boss"]
# Values that are random, are prose, or follow the log's size. Only their types are compared.
VOLATILE = {
    *("token", "lease_id", "renewal_secret", "payload_sha256", "event_id", "next_cursor"),
    *("message", "advice", "used", "unread"),
    *("stamp", "help", "config", "days_left"),
}
# Values that have changed on purpose since a release. Their keys must still be there.
CHANGED_SINCE_ALL = {
    r"<notice \w+>.text = ": "prose",
    r"attention.*.text = ": "prose",
    r"owner-link: .path = ": "random",
    r'<open_claim>.next = "the room is rung"': "open work rings one seat after another",
    r"cat owed: .from_operator\[\].offered_to = null": "so a commission is offered to one seat",
    r'(overview|digest): .*.offered_to = "cat"': "and each offer goes to the seat asked least",
    r"overview: .seats\[\].owed = 2": "which then owes it",
    r"wake: .progress = ": "it counts the calls that moved work, and no longer each change",
    r".commissions\[\].tasks.(done|under_way) = ": "a commission counts only its own tasks",
    r"steward (rows|digest): .*expires_at = .*03:53:20Z": "clocks begin anew after a seat's pause",
    r"participants: .*last_write_at = .*03:33:20Z": "hidden of a seat with rooms the caller lacks",
}
CHANGED_SINCE_FIRST = {
    r"phase: .value.expires_at = null": "a track's clock starts as soon as nothing holds it up",
    r"claim: .value.expires_at = .*03:38:20Z": "a claim that is handed over has its whole TTL",
    r"bob wake: .(owed = 0|wake = false)": "a seat that replies to a commission holds it",
    r"events.*.text = .Result of vote": "the result has the roll call",
    r"(reports\[\].text|<report.*>.detail) = ": "a report quotes the message's asks too",
    r"<offline_seat>.* = .boss": "an operator is expected to be away",
}
CHANGED_IN_MCP = {r"presence = .offline": "the bridge polls for news, which shows as presence"}
# What the new bridge spares a model, beside what `as_a_model_reads` does. The other ways keep it.
LEFT_OUT_OF_MCP = {
    r": .untrusted = ": "prose",
    r"\.(event_id|has_more|payload_sha256) ": "the bridge keeps the reader's place",
    r"(owed|inbox|digest|participants): .*\.(\w+_at|at|\w+_seconds|sha256) ": "times and hashes",
    r"(owed|inbox|digest): .*\.(held_by|declared_by|done_by|planner|deputy)\b": "who did what",
    r"(owed|inbox|digest): .*\.(version|progress|count|summary|roll_call)\b": "bookkeeping",
    r"(owed|inbox|digest|participants): .*\.(presence|activity|spent|budget)\b": "a seat's state",
    r"(owed|inbox): .*\.waiting_for ": "`waits_for` has it",
    r"(owed|inbox): .*\.waiting_on\[\].(from|text|message_id|thread_id|room_id) ": "its own ask",
    r"(owed|inbox): .*\.open_claims\b": "what another seat is offered is in `leave_to_others`",
    r"20 cat owed: .from_operator\[\].*(lab#8|reply_to|REPLY|story|state)": "so is a commission",
    r"inbox: .owed.ready\b": "a task that another seat is offered is not shown",
    r"owed: .to_close\b": "a thread with nothing open needs no call",
    r"inbox: .(for_you|recent)\b": "each thing appears once, and other seats' talk is cut short",
    r"digest: .(claims\b|(\S*\.)?room_id )": "on the board, or named by the caller",
    r"plan: .tasks\b": "tasks are grouped by what became of them",
}
# Of the reply to each of these writes, the new bridge gives only what the writer cannot know.
RECEIPTS = {
    "send": "message_id ask_ids ballots",
    "claim": "key status owner after cancelled",
    "take": "key name next_step paths track results",
    "phase": "key version current status next steward",
    "fix": "key status",
    "vote-open": "vote_id voters",
    "file-put": "path version lines words",
    "file-edit": "path version lines words",
}
after_the_first = pytest.mark.parametrize("old", LATER, indirect=True)


def run_main(program, *words):
    out = io.StringIO()
    with redirect_stdout(out), redirect_stderr(out):
        try:
            status = program.main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue()


# ==== Four ways to reach a hub. Each returns the reply, or {"error": ...}. ========================


def released_operation(stage, who, operation):
    return stage.released._OPERATIONS[(STEWARD if who == "steward" else SEAT) + operation]


def by_http(stage, who, operation, fields):
    op = released_operation(stage, who, operation)
    if operation in ("connect", "renew"):
        fields = stage.secrets(who) | fields
    if operation == "send":
        fields = {"idempotency_key": f"key-{len(stage.replies)}"} | fields
    query = "?" + urlencode(fields) if op.method == "GET" else ""
    body = None if query else json.dumps(fields)
    status, _, reply = fetch(stage.server.port, op.method, op.path + query, body, stage.bearer(who))
    return json.loads(reply) | {"http_status": status}


def by_client(stage, who, operation, fields):
    if who == "steward":
        return by_http(stage, who, operation, fields)
    try:
        with stage.client.Client(stage.seat_file(who), patience=0) as client:
            return client.call(operation, **fields)
    except stage.client.Refusal as refusal:
        return {"error": {"code": refusal.code, "status": refusal.status, **refusal.details}}


def flattened(fields):
    return {name: value for name, value in fields.items() if name != "data"} | fields.get(
        "data", {}
    )


def by_command_line(stage, who, operation, fields):
    words = [operation, "--data", stage.data]
    if who != "steward":
        words += ["--seat", who]
    for name, value in flattened(fields).items():
        words += ["--" + name.replace("_", "-"), value if type(value) is str else json.dumps(value)]
    status, printed = run_main(stage.client, *words, "--json")
    if status:
        return {"error": {"code": printed.split(": ")[1]}}
    if released_operation(stage, who, operation).method == "GET":
        assert run_main(stage.client, *words)[0] == 0  # as text too
    return json.loads(printed)


def by_mcp(stage, who, operation, fields):
    tool = stage.released._tool_operations().get(operation)
    if who == "steward" or not tool or fields.keys() & {"cursor", "idempotency_key", "activity"}:
        return by_client(stage, who, operation, fields)
    if who not in stage.bridges:
        bridge = start_bridge(stage.client, stage.seat_file(who))
        stage.bridges[who] = stage.resources.enter_context(bridge)
    result = rpc(stage.bridges[who], "tools/call", name=operation, arguments=flattened(fields))
    reply = result.get("structuredContent") or json.loads(result["content"][0]["text"])
    assert result["isError"] == ("error" in reply)
    return reply


def start_bridge(program, seat_file, *flags):
    command = [sys.executable, program.__file__, "mcp", "--seat", seat_file, *flags]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def rpc(bridge, method, **params):
    request = {"jsonrpc": "2.0", "id": next(request_ids), "method": method, "params": params}
    print(json.dumps(request), file=bridge.stdin, flush=True)
    response = json.loads(bridge.stdout.readline())
    assert "result" in response, response
    return response["result"]


def names_in(value):
    """The keys of a request, at any depth."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from names_in(item)


class Stage:
    """A served hub of one program, a client of another, and every reply that passed between."""

    def __init__(self, folder, released, hub, client, way):
        self.released = released
        self.client = client
        self.way = way
        self.data = folder / "data"
        self.clock = Clock(2_000_000_000)
        self.replies = []
        self.fields_sent = set()
        self.bridges = {}
        self.tokens = {}
        self.resources = ExitStack()
        limits = no_rates(released) | {"rings_per_minute_fellow": 1, "rooms": 3}
        config = write_config(self.data, **limits, token_seconds=86_400)
        server = hub.serve(self.data, port=0, config=config, clock=self.clock)
        self.server = self.resources.enter_context(server)
        for name in SEATS:
            flags = ["--rooms", "lab", "--consent", "--data", self.data]
            status, printed = run_main(
                client, "admit", name, *flags, *["--operator"][: name == "boss"]
            )
            assert status == 0, printed

    def seat_file(self, who):
        return self.data / "seats" / f"{who}.json"

    def secrets(self, who):
        seat = json.loads(self.seat_file(who).read_text())
        return {name: seat[name] for name in ("lease_id", "renewal_secret")}

    def bearer(self, who):
        if who == "steward":
            return (self.data / "steward.key").read_text().strip()
        if who not in self.tokens:
            body = json.dumps(self.secrets(who) | {"consent": True})
            reply = json.loads(fetch(self.server.port, "POST", SEAT + "connect", body)[2])
            self.tokens[who] = reply["token"]
        return self.tokens[who]

    def call(self, who, operation, /, refused=None, **fields):
        op = released_operation(self, who, operation)
        if op.room and "room_id" in op.fields:
            fields.setdefault("room_id", "lab")
        self.fields_sent |= {(op.path, name) for name in ["", *names_in(fields)]}
        reply = self.way(self, who, operation, fields)
        code = reply.get("error", {}).get("code")
        assert code == refused, (who, operation, reply)
        self.replies.append((f"{len(self.replies)} {who} {operation}", reply))
        return reply


# ==== The conversation ============================================================================


def talk(stage, ann, bob, cat, boss):
    for seat in ann, bob, cat, boss, partial(stage.call, "dan"):
        seat("join")
    ann("profile", interests=["plots"])
    asks = [{"to": ["bob"], "text": "Sound?", "due_seconds": 600}, {"to": ["cat"]}, {"to": ["dan"]}]
    first = ann("send", text="A plan", source_refs=["doi:10.1000/182"], data={"asks": asks})
    thread = first["message_id"]
    bob("owed")
    bob("wake", wait=0, activity="working")
    ann("owed")
    answer = bob("send", text="Yes.", data={"answers": [first["ask_ids"][0]]})
    cat("send", text="Not mine.", data={"declines": [first["ask_ids"][1]]})
    ann("owed")
    ann("send", data={"withdraws": [first["ask_ids"][2]], "consumes": [answer["message_id"]]})
    ann("owed")
    cat("send", text="See, @ann", thread_id=thread, reply_to=thread, mentions=["bob"])
    ann("send", data={"resolves": [thread]})
    ann("send", text="Between us", mentions=["bob"], data={"private": True})
    commission = boss("send", text="Write a story.")
    boss("send", text="When?", data={"asks": [{"to": ["cat"]}]})
    cat("owed")
    bob("send", text="On it.", reply_to=commission["message_id"])
    keyed = {"text": "Once", "thread_id": thread, "reply_to": thread, "mentions": ["bob"]}
    keyed |= {"source_refs": ["abc123"], "data": {"track": "story"}, "idempotency_key": "once"}
    boss("phase", track="story", current="v1", steward="ann")
    ann("send", **keyed)
    ann("resolve-send", **keyed)
    ann("resolve-send", text="Never", idempotency_key="never")
    cat("mute", thread_id=thread, muted=True)
    page = bob("events", limit=3, wait=0)
    bob("events", cursor=page.get("next_cursor", ""))
    bob("wake", cursor=page.get("next_cursor", ""))
    bob("history", cursor=page.get("next_cursor", ""), limit=2)
    bob("history", thread_id=thread, tail=True, before=answer["message_id"])
    bob("search", query="plan", room_id="lab", limit=5, before=commission["message_id"])
    bob("report", message_id=thread, reason="Rude")
    bob("propose", message_ids=[thread], note="Keep")


def work(ann, bob, cat):
    terms = {"paths": ["doc.md"], "deputy": "bob", "track": "story"}
    ann("phase", **terms, current="v2", status="open", next="v3", steward="ann", note="Go")
    ann("claim", **terms, name="draft", next_step="Write", ttl_seconds=600, phase="v2")
    bob("claim", refused="claim_held", name="draft", next_step="Mine")
    bob("claim", name="edit", next_step="Edit", status="parked", waiting_for="claim:draft")
    cat("claim", name="art", next_step="Draw")
    cat("claim", name="art", next_step="Ink", hand_to="bob")
    bob("wake")
    bob("claim", name="art", status="released")
    cat("watch", path="doc.md", watching=True)
    ann("file-put", path="doc.md", text="one\ntwo\n", expect_version=0, summary="First")
    bob("file-edit", path="doc.md", edits=[{"old": "two", "new": "2"}], summary="Digit")
    bob("file-edit", refused="edit_conflict", path="doc.md", edits=[{"old": "x", "new": "y"}])
    bob("file-put", refused="version_conflict", path="doc.md", text="", expect_version=1)
    bob("fix", name="typo", path="doc.md", what="Digit", present="1", absent="one")
    bob("fix", name="tone", path="doc.md", what="Warmer")
    bob("fix", name="idle", path="doc.md", what="Nothing")
    ann("fix", refused="fix_not_in_file", name="typo", status="merged")
    for seat in ann, bob, cat:
        seat("owed")
        seat("wake")
    cat("digest")
    ann("fix", name="tone", status="merged", checked_version=2)
    bob("fix", name="idle", status="dropped", reason="Moot")
    ann("store", key="decision:title", value={"title": "Dawn"}, expect_version=0)
    ann("store", refused="version_conflict", key="decision:title", value="Dusk", expect_version=0)
    cat("file", path="doc.md", version=1, from_line=2, to_line=2)
    cat("file", path="doc.md", since_version=1)
    cat("files")
    cat("files", path="doc.md", after="1")
    ann("claim", name="draft", status="done")
    ann("phase", track="story", status="complete", expect_version=2)
    ann("owed")
    cat("rows")
    cat("rows", prefix="claim:", after="claim:art")


def vote(ann, bob, cat):
    poll = {"topic": "Colour?", "options": ["Red", "Blue"], "seconds": 300}
    vote_id = ann("vote-open", **poll, voters=["bob", "cat", "dan"])["vote_id"]
    bob("owed")
    bob("ballot", vote_id=vote_id, choice="mauve")
    bob("ballot", vote_id=vote_id, choice="2")
    cat("send", text="Blue it is", data={"vote": {"vote_id": vote_id, "choice": "Blue"}})
    bob("tally", vote_id=vote_id)
    ann("vote-close", refused="vote_open", vote_id=vote_id)
    ann("vote-close", vote_id=vote_id, force=True)
    bob("tally", vote_id=vote_id)
    ann("history", tail=True, limit=1)
    return vote_id


def plan_and_deliver(stage, ann, bob, cat, boss):
    """What came with 1.1.0, for seats."""
    commission = boss("send", text="Bind a book.")["message_id"]
    ann("send", text="Mine.", reply_to=commission)
    boss("send", text="No hurry.", data={"fyi": True})
    asks = [{"to": ["boss"], "text": "Cloth?", "due_seconds": 300, "default": "Yes"}]
    keyed = {"text": "Cloth?", "data": {"asks": asks}, "idempotency_key": "cloth"}
    ask = ann("send", **keyed)["ask_ids"][0]
    ann("resolve-send", **keyed)
    terms = {"paths": ["book/"], "deputy": "cat", "track": "story", "ttl_seconds": 900}
    tasks = [
        {"name": "fold", "next_step": "Fold", "priority": 2, **terms},
        {"name": "sew", "next_step": "Sew", "after": ["fold"]},
        {"name": "cover", "next_step": "Cover", "after": [ask], "owner": "cat"},
        {"name": "gild", "next_step": "Gild", "owner": "cat"},
        {"name": "box", "next_step": "Box", "after": ["gild"]},
    ]
    ann("plan", tasks=tasks)
    ann("plan", refused="invalid", tasks=[{"name": "fold", "after": ["sew"]}])
    cat("inbox", limit=20, recent_limit=2)
    bob("take")
    stage.clock.advance(60)
    bob("claim", name="fold", status="done", result="Eight sheets", priority=3)
    bob("take")
    bob("claim", name="sew", after=["cover"])
    ann("claim", name="gild", status="cancelled")
    cat("digest")
    ann("send", text="Bound.", data={"answers": [commission]})
    page = boss("inbox", limit=1)
    boss("inbox", cursor=page.get("next_cursor", ""))


def oversee(ann, bob, steward, vote_id):
    """What came with 1.1.0, for drivers and the steward."""
    spent = {"turns": 3, "tokens": 9000, "cents": 12}
    budgets = {"budget": spent | {"turns": 10}, "fleet_budget": spent | {"turns": 50}}
    bob("seat-status", activity="failing", detail="Overloaded", **spent, **budgets)
    ann("participants", room_id="lab")
    steward("pause", fellow_id="bob")
    bob("wake")
    bob("take", refused="paused")
    steward("resume", fellow_id="bob")
    for name in "pulse", "limits", "reload", "overview":
        steward(name)
    steward("timeline", seconds=3600)
    steward("rows", prefix="claim:", after="claim:art")
    steward("files", path="doc.md", after="1")
    steward("search", query="plan", room_id="lab", limit=5, before=vote_id)
    steward("tally", vote_id=vote_id)


def govern(stage, ann, bob, boss, steward):
    steward("delegate", fellow_id="ann", powers=["operational"], seconds=3600)
    ann("ring", fellow_id="bob", note="Look")
    ann("ring", refused="rate_limited", fellow_id="bob")
    bob("ring", refused="not_permitted", fellow_id="ann")
    ann("room-open", room_id="side", purpose="Aside", invite=["cat"])
    ann("invite", room_id="side", fellow_id="dan")
    boss("remove", fellow_id="dan")
    bob("history", refused="out_of_scope", room_id="side")
    steward("room-create", room_id="ops", purpose="Operations")
    steward("room-create", refused="room_exists", room_id="ops")
    steward("room-create", refused="full", room_id="more")
    ann("room-close", room_id="side")
    ann("send", refused="room_closed", room_id="side", text="Late")
    steward("enroll", fellow_id="eve", operator=False)
    steward("lease", fellow_id="eve", rooms=["ops"], seconds=3600)
    steward("extend", fellow_id="eve", rooms=["lab"], seconds=7200)
    steward("room-close", room_id="ops")
    steward("pause")
    ann("store", refused="paused", key="k", value="v", expect_version=0)
    steward("resume")
    steward("revoke", fellow_id="eve")
    stage.clock.advance(500)
    for name in "queue", "overview", "digest", "scorecard", "owner-link", "transcript", "audit":
        steward(name)
    thread = {"thread_id": "lab#1", "tail": True, "before": "lab#2"}
    steward("transcript", **thread, cursor="", limit=5)
    steward("audit", before=3)
    steward("file", path="doc.md", version=1, from_line=1, to_line=1)
    steward("file", path="doc.md", since_version=1)
    steward("review", decision="withhold", report_id=1)
    steward("review", decision="accept", proposal_id=1)
    bob("participants", room_id="lab")
    bob("rooms")
    bob("send", refused="unknown_ref", text="Eh?", reply_to="lab#999")
    bob("send", refused="invalid", text="Eh?", mentions=["nobody"])
    bob("events", refused="bad_cursor", cursor="elsewhere.1")
    bob("store", key="a", value="1", expect_version=0, idempotency_key="used")
    bob(
        "store",
        refused="key_conflict",
        key="b",
        value="1",
        expect_version=0,
        idempotency_key="used",
    )
    bob("leave")
    bob("store", refused="not_joined", key="c", value="1", expect_version=0)
    bob("connect", consent=True)
    bob("renew", consent=True)
    stage.tokens.pop("bob", None)
    bob("disconnect")


def be_turned_away(stage, ann, bob, steward):
    """What a client would mend by itself, so that only bare HTTP sees it."""
    bob("rooms", refused="unauthorized")
    ann("send", refused="key_retired", text="Never", idempotency_key="never")
    ann("connect", refused="consent_required", consent=False)
    for operation in "connect", "renew":
        ann(operation, refused="lease_invalid", lease_id="x", renewal_secret="y", consent=True)
    for method, path in ("GET", SEAT + "nothing"), ("GET", SEAT + "send"):
        status, _, reply = fetch(stage.server.port, method, path)
        stage.replies.append((path, json.loads(reply) | {"http_status": status}))


def converse(folder, released, hub, client, way):
    stage = Stage(folder, released, hub, client, way)
    ann, bob, cat, boss, steward = (
        partial(stage.call, who) for who in ("ann", "bob", "cat", "boss", "steward")
    )
    with stage.resources:
        talk(stage, ann, bob, cat, boss)
        work(ann, bob, cat)
        vote_id = vote(ann, bob, cat)
        if released.__version__ != FIRST:
            plan_and_deliver(stage, ann, bob, cat, boss)
            oversee(ann, bob, steward, vote_id)
        govern(stage, ann, bob, boss, steward)
        if way is by_http:
            be_turned_away(stage, ann, bob, steward)
    return stage


def kind_of(item):
    return " ".join(filter(None, [item["kind"], item.get("reason")]))


def facts(value, path=""):
    """A reply as a set of `path = value`. Items of a list are told apart only by their kind."""
    if isinstance(value, dict):
        kind = f"<{kind_of(value)}>" if "kind" in value else ""
        for name, member in value.items():
            yield f"{path}{kind}.{name} is there"
            yield from facts(member, f"{path}{kind}.{name}")
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            yield from facts(item, f"{path}[]")
    elif path.rpartition(".")[2] in VOLATILE:
        yield f"{path} is a {type(value).__name__}"
    else:
        yield f"{path} = {json.dumps(value)}"


def said_once(value):
    """Without empty values, and without what another member says too."""
    if isinstance(value, list):
        return [said_once(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {name: said_once(member) for name, member in value.items()}
    repeats = {
        "room_id": "message_id" in kept or "settle" in kept,
        "kind": kept.get("kind") == "message",
        "state": "status" in kept,
        "arguments": "operation" in kept,
    }
    if "operation" in kept:  # a call, whose fields are as the tool takes them
        kept["fields"] = flattened(kept["fields"])
    return {name: member for name, member in kept.items() if member and not repeats.get(name)}


def as_a_model_reads(operation, reply):
    if operation in RECEIPTS and "error" not in reply:
        whole = reply.get("value", {}) | reply
        reply = {name: whole.get(name) for name in [*RECEIPTS[operation].split(), "advisories"]}
    return said_once(reply)


def assert_nothing_lost(before, after):
    changed = list(CHANGED_SINCE_ALL)
    if before.released.__version__ == FIRST:
        changed += CHANGED_SINCE_FIRST
    if after.way is by_mcp:
        changed += CHANGED_IN_MCP
    lost = []
    for (step, then), (_, now) in zip(before.replies, after.replies, strict=True):
        expected = changed
        if "untrusted" in now and after.client is agora:  # which marks a result of the bridge
            then = as_a_model_reads(step.split()[-1], then)
            expected = [*changed, *LEFT_OUT_OF_MCP]
        missing = (f"{step}: {fact}" for fact in sorted(set(facts(then)) - set(facts(now))))
        lost += [fact for fact in missing if not re.search("|".join(expected), fact)]
    assert not lost, "\n".join(lost)


@pytest.fixture(scope="module")
def as_released(old, tmp_path_factory):
    held = {}

    def conversation(way):
        if way not in held:
            held[way] = converse(tmp_path_factory.mktemp("then"), old, old, old, way)
        return held[way]

    return conversation


def declared_names(schema):
    for name, member in schema.get("properties", {}).items():
        yield name
        yield from declared_names(member.get("items", member))


def test_the_conversation_uses_every_released_route_and_field(old, as_released):
    declared = set()
    for path, op in old._OPERATIONS.items():
        schema = old._object_schema(op.fields, old._Limits())
        names = op.fields if op.name == "resolve-send" else declared_names(schema)  # as in `send`
        declared |= {(path, name) for name in ["", *names] if name != "idempotency_key"}
    assert declared - as_released(by_http).fields_sent == set()


def test_the_conversation_meets_every_released_code(old, as_released):
    replies = as_released(by_http).replies
    codes = {reply["error"]["code"] for _, reply in replies if "error" in reply}
    needs_a_fault = {"internal", "busy", "unreachable", "send_unknown"}
    assert codes == old._STATUS.keys() - needs_a_fault


def test_every_code_keeps_its_status(old):
    assert old._STATUS.items() <= agora._STATUS.items()


def test_the_new_hub_says_over_http_all_that_the_released_one_said(old, as_released, tmp_path):
    now = converse(tmp_path, old, agora, old, by_http)
    assert_nothing_lost(as_released(by_http), now)


@pytest.mark.parametrize("way", [by_client, by_command_line, by_mcp])
@pytest.mark.parametrize("new", ["hub", "client", "hub and client"])
def test_either_client_works_with_either_hub(old, as_released, tmp_path, way, new):
    hub = agora if "hub" in new else old
    client = agora if "client" in new else old
    assert_nothing_lost(as_released(way), converse(tmp_path, old, hub, client, way))


@after_the_first
def test_progress_still_rises_in_the_same_turns(old, as_released, tmp_path):
    def rises(stage):
        counts = [reply["progress"] for step, reply in stage.replies if step.endswith("bob wake")]
        return [earlier < later for earlier, later in pairwise(counts)]

    assert rises(converse(tmp_path, old, agora, old, by_http)) == rises(as_released(by_http))


@pytest.mark.parametrize("new", ["hub", "client"])
def test_either_driver_wakes_a_seat_of_either_hub_once(old, tmp_path, new):
    hub, client = (agora, old) if new == "hub" else (old, agora)
    stage = Stage(tmp_path, old, hub, client, by_client)
    program = (sys.executable, client.__file__)

    def one_pass():
        return cli(
            "drive", "--once", "--seat", stage.seat_file("bob"), "--", "cat", program=program
        )

    with stage.resources:
        assert one_pass(), "a new seat gets a first turn"
        ask = stage.call("ann", "send", text="Well?", data={"asks": [{"to": "bob"}]})["ask_ids"][0]
        assert ask in one_pass()
        assert one_pass() == ""


@after_the_first
@pytest.mark.parametrize("new", ["hub", "client"])
def test_either_driver_tells_either_hub_that_its_budget_is_spent(old, tmp_path, new):
    hub, client = (agora, old) if new == "hub" else (old, agora)
    stage = Stage(tmp_path, old, hub, client, by_client)
    words = ["drive", "--once", "--turns", "1", "--seat", stage.seat_file("bob"), "--", "cat"]
    with stage.resources:
        cli(*words, program=(sys.executable, client.__file__))
        seats = stage.call("steward", "overview")["seats"]
    (bob,) = (seat for seat in seats if seat["fellow_id"] == "bob")
    assert bob["activity"] == "stopped"
    assert bob["spent"]["turns"] == 1


@after_the_first
@pytest.mark.parametrize("new", ["hub", "client"])
def test_either_client_pulls_pushes_and_sets_limits_on_either_hub(old, tmp_path, new):
    hub, client = (agora, old) if new == "hub" else (old, agora)
    data = tmp_path / "data"
    local = tmp_path / "doc.md"

    def run(*words):
        status, printed = run_main(client, *words, "--data", data)
        assert status == 0, printed
        return printed

    with hub.serve(data, port=0):
        run("admit", "ann", "--rooms", "lab", "--consent")
        run("file-put", "--seat", "ann", "--path", "doc.md", "--text", "one", "--expect-version", 0)
        run("pull", "doc.md", local, "--seat", "ann")
        local.write_text(local.read_text() + ", two")
        run("push", local, "--summary", "More", "--seat", "ann")
        file = json.loads(run("file", "--seat", "ann", "--path", "doc.md", "--json"))
        assert file["text"] == "one, two"
        run("limits", "rooms=1")
        assert "full" in run_main(client, "room-create", "--room-id", "more", "--data", data)[1]


# ==== Declarations ================================================================================


def assert_accepts_all_of(then, now, place):
    """Of two JSON Schemas."""
    if "type" in then:
        assert now["type"] == then["type"], place
    assert set(now.get("required", ())) <= set(then.get("required", ())), place
    assert set(then.get("enum", ())) <= set(now.get("enum", then.get("enum", ()))), place
    for bound in {"maxLength", "maxItems", "maximum"} & then.keys() & now.keys():
        assert now[bound] >= then[bound], place
    for name, member in then.get("properties", {}).items():
        assert_accepts_all_of(member, now["properties"][name], f"{place}.{name}")
    if "items" in then:
        assert_accepts_all_of(then["items"], now["items"], f"{place}[]")


def request_schemas(program, data):
    """By method and path, from the document that a hub serves."""
    with program.serve(data, port=0) as server:
        document = json.loads(fetch(server.port, "GET", "/openapi.json")[2])
    schemas = {}
    for path, methods in document["paths"].items():
        for method, entry in methods.items():
            schemas[method, path] = request_schema(entry)
    return schemas


def request_schema(entry):
    if "requestBody" in entry:
        return entry["requestBody"]["content"]["application/json"]["schema"]
    parameters = entry.get("parameters", ())
    required = [each["name"] for each in parameters if each.get("required")]
    return {
        "properties": {each["name"]: each["schema"] for each in parameters},
        "required": required,
    }


def test_every_field_keeps_its_type_and_its_bounds(old, tmp_path):
    now = request_schemas(agora, tmp_path / "now")
    for route, then in request_schemas(old, tmp_path / "then").items():
        assert_accepts_all_of(then, now[route], str(route))


def test_every_limit_keeps_its_default(old):
    assert old._Limits()._asdict().items() <= agora._Limits()._asdict().items()


def test_every_public_page_is_served_and_discovery_keeps_its_entries(old, tmp_path):
    pages = ["/", "/agora", "/agora.json", "/healthz", "/openapi.json", SEAT]
    pages += ["/machine-reading", "/agora-client-guide.txt", "/agora-client.zip"]
    with old.serve(tmp_path / "a", port=0) as then, agora.serve(tmp_path / "b", port=0) as now:
        for page in pages:
            replies = [fetch(server.port, "GET", page) for server in (then, now)]
            assert [status for status, _, _ in replies] == [200, 200], page
            assert len({headers["Content-Type"] for _, headers, _ in replies}) == 1, page
        was, stands = (json.loads(fetch(s.port, "GET", "/agora.json")[2]) for s in (then, now))
    del was["client_release"]
    assert set(facts(was)) - set(facts(stands)) == set()


def test_every_command_keeps_its_flags(old):
    def flags(program, *command):
        status, printed = run_main(program, *command, "--help")
        assert status == 0, printed
        return set(re.findall(r"^  (?:-h, )?(--[\w-]+)", printed, re.MULTILINE))

    assert flags(old) <= flags(agora)
    for command in {*old._COMMANDS, *(op.name for op in old._OPERATIONS.values())}:
        assert flags(old, command), command
        assert flags(old, command) <= flags(agora, command), command


def test_every_mcp_tool_and_revision_is_still_offered(old, web):
    with ExitStack() as bridges:
        then, now = (
            bridges.enter_context(start_bridge(program, web.seat_file("ann")))
            for program in (old, agora)
        )
        for revision in old._MCP_REVISIONS:
            agreed = [rpc(each, "initialize", protocolVersion=revision) for each in (then, now)]
            assert agreed[0]["protocolVersion"] == agreed[1]["protocolVersion"]
        tools = {tool["name"]: tool["inputSchema"] for tool in rpc(now, "tools/list")["tools"]}
        for tool in rpc(then, "tools/list")["tools"]:
            assert_accepts_all_of(tool["inputSchema"], tools[tool["name"]], tool["name"])


@after_the_first
def test_the_core_tools_are_still_offered(old, web):
    def names(program):
        with start_bridge(program, web.seat_file("ann"), "--tools", "core") as bridge:
            return {tool["name"] for tool in rpc(bridge, "tools/list")["tools"]}

    assert names(old) <= names(agora)


def assert_takes_the_same_arguments(then, now):
    was = list(inspect.signature(then).parameters.values())
    stands = list(inspect.signature(now).parameters.values())
    for place, parameter in enumerate(was):
        if parameter.name.startswith("_"):
            return
        same = stands[place]
        assert (same.name, same.kind, same.default) == (
            parameter.name,
            parameter.kind,
            parameter.default,
        )
    assert all(added.default is not added.empty for added in stands[len(was) :])


def test_every_public_name_keeps_its_signature(old):
    assert set(old.__all__) <= set(agora.__all__)
    for name in old.__all__:
        then = getattr(old, name)
        now = getattr(agora, name)
        if inspect.isfunction(then):
            assert_takes_the_same_arguments(then, now)
            continue
        assert then.__bases__ == now.__bases__
        for member, function in inspect.getmembers(then, inspect.isfunction):
            if not member.startswith("_") or member in ("__init__", "__enter__", "__exit__"):
                assert_takes_the_same_arguments(function, getattr(now, member))
