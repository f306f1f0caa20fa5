"""What each release stored opens whole in the new one, and comes under its rules."""

import json
import re
import shutil
import sqlite3
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pytest
from gate import Caller, Hub, no_rates
from released import FIRST, LATER, load_released

import agora
from test_agora import cli, refused

LONGEST_STALL = 25 * 60
OWNERSHIP = ("status", "owner", "steward", "deputy", "expires_at")
PROSE = {"advice", "message"}
COMMISSIONS = ("open", "waiting", "delivered")
ROOMS = ("lab", "works", "quiet")
only_the_first = pytest.mark.parametrize("old", [FIRST], indirect=True)
after_the_first = pytest.mark.parametrize("old", LATER, indirect=True)


def write_messages(hub, ann, bob, cat, boss):
    """Returns the ids of what it wrote, by name."""
    ids = {"overdue": ann.ask("dan", "Are you there?")}
    ids["operator's"] = boss.ask("fay", "How far along?")
    ids["replied"] = boss.send(text="Write a poem.")["message_id"]
    bob.send(text="On it.", reply_to=ids["replied"])
    ids["unreplied"] = boss.send(text="Write a story.")["message_id"]
    ids["private"] = bob.ask("cat", "Just between us?", private=True)
    ids["answer"] = cat.send(text="Sûrement ✓", data={"answers": [bob.ask("cat")]})["message_id"]
    ids["withheld"] = cat.send(text="Something rude")["message_id"]
    ann.report(message_id=ids["withheld"], reason="Rude")
    hub.steward.review(decision="withhold", report_id=1)
    ann.propose(message_ids=[ids["replied"]], note="Keep")
    ann.send(text="Once", idempotency_key="once")
    ann.resolve_send(text="Never", idempotency_key="never")
    cat.mute(thread_id=ids["replied"])
    return ids


def write_work(ann, bob, cat, dan, boss, ask):
    boss.phase(track="story", current="v1", next="v2", steward="dan", deputy="cat")
    boss.phase(track="finished", current="v1", status="complete")
    boss.phase(track="between", current="v1", status="complete", next="v2", steward="dan")
    ann.file_put(path="doc.md", text="\ufeffone\r\ntwo\r\n", expect_version=0)
    ann.file_edit(path="doc.md", edits=[{"old": "two", "new": "2"}])
    ann.file_put(path="notes.md", text="notes", expect_version=0)
    cat.watch(path="doc.md")
    ann.store(key="decision:title", value={"title": "Dawn"}, expect_version=0)
    dan.claim(name="active", next_step="Write", paths=["doc.md"], deputy="bob", track="art")
    parked = {"status": "parked", "next_step": "Go on", "track": "art"}
    ann.claim(**parked, name="on-ask", waiting_for=ask, paths=["a/"])
    bob.claim(**parked, name="on-claim", waiting_for="claim:active")
    bob.claim(**parked, name="on-phase", waiting_for="phase:story")
    for status in "released", "done":
        cat.claim(name=status, next_step="Draw", paths=[f"{status}/"], track="art")
        cat.claim(name=status, status=status)
    bob.fix(name="claimed", path="doc.md", what="Digit", present="1")
    dan.fix(name="unclaimed", path="notes.md", what="More", present="more")
    bob.fix(name="merged", path="doc.md", what="Digit", present="2")
    bob.fix(name="merged", status="merged")
    bob.fix(name="dropped", path="doc.md", what="Nothing")
    bob.fix(name="dropped", status="dropped", reason="Moot")


def write_votes(ann, bob, cat):
    poll = {"topic": "Colour?", "options": ["Red", "Blue"], "voters": ["bob", "cat"]}
    closed = ann.vote_open(**poll)["vote_id"]
    bob.ballot(vote_id=closed, choice="Red")
    cat.ballot(vote_id=closed, choice="Red")
    still_open = ann.vote_open(**poll, seconds=1500)["vote_id"]
    bob.ballot(vote_id=still_open, choice="Blue")
    return {"closed vote": closed, "open vote": still_open}


def write_commissions(hub, gil, hal, boss):
    ids = {state: boss.send(text=f"To be {state}.")["message_id"] for state in COMMISSIONS}
    gil.send(text="On it.", reply_to=ids["waiting"])
    hal.send(text="Here it is.", data={"answers": [ids["delivered"]]})
    ids["of the operator"] = gil.ask("boss", "Which paper?")
    ids["by the operator"] = boss.ask("hal", "How long?")
    asks = [{"to": "hal", "default": "Cloth", "due_seconds": 400}]
    ids["with a default"] = gil.send(text="Which cover?", data={"asks": asks})["ask_ids"][0]
    poll = {"topic": "Size?", "options": ["Folio", "Quarto"], "voters": ["gil", "hal"]}
    ids["size"] = gil.vote_open(**poll)["vote_id"]
    hal.ballot(vote_id=ids["size"], choice="Quarto")
    hub.ids |= ids


def write_plan(hub, gil, hal, ivy, boss):
    gil.file_put(path="book.md", text="draft", expect_version=0)
    boss.phase(track="book", current="v1", next="v2", steward="gil")
    tasks = {
        "cut": {"priority": 3},
        "fold": {"priority": 2, "after": ["cut"], "paths": ["book.md"], "deputy": "gil"},
        "assigned": {"owner": "ivy", "deputy": "hal"},
        "ready": {"priority": 1, "paths": ["ready/"]},
        "blocked": {"priority": 9, "paths": ["book.md"], "after": ["cut", "first"]},
        "first": {"priority": -1},
        "sew": {"after": ["fold"], "owner": "ivy"},
        "cover": {"after": [hub.ids["with a default"]]},
        "print": {"after": [hub.ids["of the operator"], hub.ids["size"]]},
        "sell": {"after": ["phase:book=v2"], "track": "book"},
        "gild": {},
        "box": {"after": ["gild"]},
    }
    gil.plan(tasks=[{"name": name, "next_step": "Go", **terms} for name, terms in tasks.items()])
    hal.take()
    hub.wait(10)
    hal.claim(name="cut", status="done", result="Eight sheets")
    hal.take()
    ivy.claim(name="first", next_step="Go")
    ivy.claim(name="first", status="done")
    gil.claim(name="gild", status="cancelled")
    ivy.claim(name="parked", next_step="Glue", after=["fold"], paths=["glue/"])
    ivy.fix(name="queued", path="book.md", what="Finish", present="final")


def write_what_came_after_the_first(hub):
    """Rooms with live work of each kind that 1.0.0 did not have. It takes 10 seconds."""
    gil, hal, ivy, _ = hub.open_room("works", "gil", "hal", "ivy", "jon")
    (kim,) = hub.open_room("quiet", "kim")  # where a commission has no other work to wait for
    hub.steward.extend(fellow_id="boss", rooms=list(ROOMS))
    boss = Caller(hub, "boss", "works", hub.seats["boss"].credentials)
    boss.join()
    boss.join(room_id="quiet")
    hub.ids["held"] = boss.send(room_id="quiet", text="To be held.")["message_id"]
    kim.send(text="On it.", reply_to=hub.ids["held"])
    write_commissions(hub, gil, hal, boss)
    write_plan(hub, gil, hal, ivy, boss)
    hub.steward.pause(fellow_id="jon")


@pytest.fixture
def hub(old, tmp_path):
    """A running released hub, 1,000 seconds after the room `lab` was written."""
    with closing(Hub(old, tmp_path / "data", **no_rates(old))) as hub:
        ann, bob, cat, dan, _, boss = hub.open_room(
            "lab", "ann", "bob", "cat", "dan", "eve", "boss"
        )
        hub.admit("fay", "lab")  # who never writes
        hub.ids = write_messages(hub, ann, bob, cat, boss) | write_votes(ann, bob, cat)
        write_work(ann, bob, cat, dan, boss, hub.ids["overdue"])
        hub.steward.delegate(fellow_id="eve", powers=["ruling"], seconds=86_400)
        boss.room_open(room_id="side", invite=["ann"])
        boss.claim(room_id="side", name="left", next_step="Nothing")
        boss.room_close(room_id="side")
        if old.__version__ == FIRST:
            hub.wait(1000)
        else:
            hub.wait(990)
            write_what_came_after_the_first(hub)
        yield hub


def upgrade(hub):
    hub.close()
    hub.start(agora)


def dump(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return [db.execute("PRAGMA user_version").fetchone(), *db.iterdump()]


def read_log(seat):
    page = {"has_more": True, "next_cursor": ""}
    while page["has_more"]:
        page = seat.events(cursor=page["next_cursor"])
        yield from page["events"]


def what_is_read(hub):
    """All that is stored, as its readers get it."""
    cat = hub.seats["cat"]
    read = {f"log of {name}": list(read_log(seat)) for name, seat in hub.seats.items()}
    read["files"] = [cat.file(path="doc.md", version=version) for version in (1, 2)]
    read["rows"] = cat.rows()["rows"]
    read["votes"] = [cat.tally(vote_id=hub.ids[vote]) for vote in ("closed vote", "open vote")]
    read["proposals"] = hub.steward.queue()["proposals"]
    read["powers"] = [seat["powers"] for seat in cat.participants()["participants"]]
    for name, seat in hub.seats.items():
        for kind in "to_answer", "to_vote", "to_consume":
            read[f"{kind} of {name}"] = seat.owed()[kind]
    return read


def state_of_work(hub):
    read = {f"owed by {name}": seat.owed() for name, seat in hub.seats.items()}
    for room in ROOMS:
        read[f"rows of {room}"] = hub.steward.rows(room_id=room)
        read[f"digest of {room}"] = hub.steward.digest(room_id=room)
    return read


def history_of_work(hub):
    read = {"seats": hub.steward.overview()["seats"], "audit": hub.steward.audit()}
    for room in ROOMS:
        read[f"timeline of {room}"] = hub.steward.timeline(room_id=room)
        read[f"scorecard of {room}"] = hub.steward.scorecard(room_id=room)
    return read


def without_prose(value):
    if isinstance(value, dict):
        return {name: without_prose(value[name]) for name in value.keys() - PROSE}
    if isinstance(value, list):
        return [without_prose(item) for item in value]
    return value


def assert_holds(now, then, place=""):
    """`now` may have more keys than `then`, and more at the end of a list."""
    if isinstance(then, dict):
        for name in then:
            assert_holds(now[name], then[name], f"{place}.{name}")
    elif isinstance(then, list):
        assert len(now) >= len(then), place
        for number, item in enumerate(then):
            assert_holds(now[number], item, f"{place}[{number}]")
    else:
        assert now == then, place


def names(rows):
    return {row["name"] for row in rows}


def head_hash(printed):
    return re.search(r"[0-9a-f]{64}", printed)[0]


def stop(hub, how):
    if how == "paused":
        hub.steward.pause()
    else:
        hub.limits["events"] = hub.steward.overview()["capacity"]["events"]["used"]
        hub.restart()


def test_all_that_was_stored_reads_the_same(hub):
    hub.steward.pause()  # so that the new rules change nothing before it is read
    before = what_is_read(hub)
    upgrade(hub)
    assert_holds(what_is_read(hub), before)


@after_the_first
def test_the_board_the_history_of_work_and_every_debt_read_the_same(hub):
    hub.steward.pause()
    before = without_prose(state_of_work(hub) | history_of_work(hub))
    for room in "lab", "works":  # each commission counted all tasks, which belong to the second
        counts = before[f"digest of {room}"]["commissions"][0]["tasks"]
        counts |= dict.fromkeys(counts, 0)
    upgrade(hub)
    assert_holds(state_of_work(hub) | history_of_work(hub), before)


def test_an_upgraded_database_has_the_layout_of_a_new_one(hub, tmp_path):
    def layout(hub):
        names = hub.gate.db.execute("SELECT type, name FROM sqlite_master")
        return {*map(tuple, names), hub.gate.db.execute("PRAGMA user_version").fetchone()[0]}

    upgrade(hub)
    with closing(Hub(agora, tmp_path / "new")) as new:
        assert layout(hub) == layout(new)


def test_the_old_database_is_copied_aside_once_and_the_release_can_go_back_to_it(old, hub):
    if len(old._MIGRATIONS) == len(agora._MIGRATIONS):
        pytest.skip("the format is still that of this release")
    hub.close()
    before = dump(hub.data / "agora.db")
    hub.start(agora)
    hub.restart()
    hub.close()
    (copy,) = hub.data.glob("format-*.db")
    assert copy.name == f"format-{len(old._MIGRATIONS)}.db"
    assert dump(copy) == before
    assert copy.stat().st_mode & 0o077 == 0
    with pytest.raises(old.SetupError, match="newer"):
        hub.start(old)
    copy.replace(hub.data / "agora.db")
    hub.start(old)
    assert "active" in names(hub.seats["dan"].owed()["claims"])


def test_cursors_keys_watches_paths_and_secrets_carry_over(hub):
    ann, bob, cat = (hub.seats[name] for name in ("ann", "bob", "cat"))
    receipt = ann.send(text="Once", idempotency_key="once")
    cursor = cat.wake()["next_cursor"]
    upgrade(hub)
    assert ann.send(text="Once", idempotency_key="once") == receipt
    with refused("key_retired"):
        ann.send(text="Never", idempotency_key="never")
    for path in "doc.md", "a/b.md":
        with refused("claim_held"):
            cat.claim(name="rival", next_step="Barge in", paths=[path])
    cat.claim(name="free", next_step="Go", paths=["done/"])
    written = bob.file_edit(path="doc.md", edits=[{"old": "2", "new": "two"}])
    assert "fix_reopened" in [advisory["code"] for advisory in written["advisories"]]
    assert "doc.md" in [reason.get("path") for reason in cat.wake(cursor=cursor)["reasons"]]
    for secret in "Something rude", "Just between us":
        assert ann.search(query=secret)["events"] == []
        assert secret not in str([ann.inbox(), ann.digest()])


def test_a_claim_keeps_its_deadline_and_goes_to_its_deputy(hub):
    upgrade(hub)
    hub.wait(199)
    assert "active" in names(hub.seats["dan"].owed()["claims"])
    hub.wait(2)
    assert "active" in names(hub.seats["bob"].owed()["claims"])


@only_the_first
def test_a_claim_parked_on_an_overdue_ask_is_back_with_its_owner(hub):
    cursor = hub.seats["ann"].wake()["next_cursor"]
    upgrade(hub)
    hub.wait(1)
    (claim,) = hub.seats["ann"].owed()["claims"]
    assert (claim["name"], claim["status"]) == ("on-ask", "active")
    reasons = hub.seats["ann"].wake(cursor=cursor)["reasons"]
    assert "claim_unparked" in [reason["kind"] for reason in reasons]


def test_parked_claims_wait_on_and_only_done_frees_them(hub):
    upgrade(hub)
    bob, dan = hub.seats["bob"], hub.seats["dan"]

    def statuses():
        hub.wait(1)
        return {claim["name"]: claim["status"] for claim in bob.owed()["claims"]}

    assert statuses() == {"on-claim": "parked", "on-phase": "parked"}
    dan.claim(name="active", status="released")
    assert statuses()["on-claim"] == "parked"
    dan.claim(name="active", status="done")
    dan.phase(track="story", status="complete")
    assert statuses() == {"on-claim": "active", "on-phase": "active"}


def test_old_claims_are_on_the_board_and_serve_as_prerequisites(hub):
    upgrade(hub)
    eve = hub.seats["eve"]
    board = eve.digest()["board"]
    assert names(board["under_way"]) == {"active", "on-ask", "on-claim", "on-phase"}
    assert [(row["name"], row["done_by"]) for row in board["done"]] == [("done", "cat")]
    tasks = [
        {"name": f"after-{ref}", "next_step": "Go", "after": [ref]} for ref in ("done", "active")
    ]
    assert [task["status"] for task in eve.plan(tasks=tasks)["tasks"]] == ["open", "waiting"]
    assert [eve.take()["key"] for _ in range(3)] == ["claim:released", "claim:after-done", None]


@only_the_first
def test_a_commission_with_a_reply_stays_settled_and_one_without_is_held_until_delivered(hub):
    upgrade(hub)
    eve, boss = hub.seats["eve"], hub.seats["boss"]
    thread = hub.ids["unreplied"]
    assert [row["thread_id"] for row in eve.owed()["from_operator"]] == [thread]
    assert hub.seats["bob"].owed()["commissions"] == []
    eve.send(text="On it.", reply_to=thread)
    assert [row["thread_id"] for row in eve.owed()["commissions"]] == [thread]
    cursor = boss.wake()["next_cursor"]
    eve.send(text="The end.", data={"answers": [thread]})
    assert "delivered" in [reason["kind"] for reason in boss.wake(cursor=cursor)["reasons"]]


def owners(hub):
    """The state of each piece of work in `works` and `quiet`, and who has it."""
    rows = hub.steward.rows(room_id="works")["rows"]
    found = {row["key"]: [row["value"].get(name) for name in OWNERSHIP] for row in rows}
    for room in "works", "quiet":
        for each in hub.steward.digest(room_id=room)["commissions"]:
            found[each["thread_id"]] = [each["state"]]
    return found


def fall_silent(hub):
    for _ in range(40):
        hub.wait(60)
        yield owners(hub)


def finish_the_plan(hub):
    gil, hal, ivy, boss = (hub.seats[name] for name in ("gil", "hal", "ivy", "boss"))
    hal.file_edit(path="book.md", edits=[{"old": "draft", "new": "final"}])
    answer = {"answers": [hub.ids["of the operator"]]}
    steps = [
        gil.take,
        partial(hal.fix, name="queued", status="merged"),
        partial(hal.claim, name="fold", status="done", result="Folded"),
        ivy.take,
        partial(boss.send, room_id="works", text="Laid", data=answer),
        partial(gil.ballot, vote_id=hub.ids["size"], choice="Quarto"),
        partial(gil.phase, track="book", current="v2"),
        partial(hal.send, text="Cloth", data={"answers": [hub.ids["with a default"]]}),
        partial(ivy.send, text="Mine.", reply_to=hub.ids["open"]),
        partial(gil.send, text="Done.", data={"answers": [hub.ids["waiting"]]}),
        hal.take,
    ]
    for step in steps:
        step()
        yield owners(hub)


# From which step of a story the new rules differ, and how the work then stands.
UNHELD = ["open", None, None, None, None]
CHANGED = {
    fall_silent: {
        19: {"claim:assigned": UNHELD},  # its deputy falls silent in the same sweep
        24: {"phase:book": UNHELD, "waiting": ["open"]},  # a silent seat keeps no waiting work
    },
    finish_the_plan: {8: {"open": ["held"]}},  # a commission waits only for its own tasks
}


@after_the_first
def test_the_release_holds_live_work_of_each_kind(hub):
    found = owners(hub)
    statuses = {hub.ids[state]: state for state in (*COMMISSIONS, "held")} | {
        "claim:fold": "active",
        "claim:assigned": "active",
        "claim:ready": "open",
        "claim:sew": "waiting",
        "claim:parked": "parked",
        "claim:cut": "done",
        "claim:box": "cancelled",
        "phase:book": "open",
        "fix:queued": "queued",
    }
    assert {key: found[key][0] for key in statuses} == statuses


@after_the_first
@pytest.mark.parametrize("story", [fall_silent, finish_the_plan])
def test_live_work_goes_on_as_it_would_have_under_the_release(old, hub, tmp_path, story):
    hub.close()
    saved = shutil.copytree(hub.data, tmp_path / "saved")
    began = hub.clock.now
    hub.start(old)
    expected = list(story(hub))
    hub.close()
    hub.data = saved
    hub.clock.now = began
    hub.start(agora)
    changes = {}
    for step, found in enumerate(story(hub)):
        changes |= {hub.ids.get(key, key): now for key, now in CHANGED[story].get(step, {}).items()}
        assert found == expected[step] | changes, step


@after_the_first
def test_a_task_is_taken_with_the_result_of_one_that_the_release_saw_done(hub):
    upgrade(hub)
    hub.seats["hal"].claim(name="fold", status="released")
    assert "Eight sheets" in str(hub.seats["gil"].take())


@after_the_first
def test_a_paused_seat_stays_paused(hub):
    upgrade(hub)
    with refused("paused"):
        hub.seats["jon"].take()


def test_an_open_vote_closes_on_time_with_its_old_ballot(hub):
    upgrade(hub)
    hub.wait(499)
    assert not hub.seats["cat"].tally(vote_id=hub.ids["open vote"])["closed"]
    hub.wait(2)
    assert hub.seats["cat"].tally(vote_id=hub.ids["open vote"])["winner"] == "Blue"


@pytest.mark.parametrize("stopped", ["running", "paused", "full"])
def test_all_that_silent_seats_held_reaches_the_one_that_is_left(hub, stopped):
    if stopped != "running":
        stop(hub, stopped)
    upgrade(hub)
    eve = hub.seats["eve"]
    if stopped != "running":
        hub.wait(3600)
        with refused(stopped):
            eve.send(text="Hello")
        assert "active" in names(hub.seats["dan"].owed()["claims"])
        hub.limits.pop("events", None)
        hub.restart()
        hub.steward.resume()
    for _ in range(LONGEST_STALL // 30):
        eve.wake()
        hub.wait(30)
    owed = eve.owed()
    tracks = {"phase:story", "phase:between"}
    assert names(owed["open_claims"]) >= {"active", "on-ask", "released", *tracks}
    assert names(owed["to_merge"] + owed["open_fixes"]) >= {"unclaimed"}
    assert [row["ask_id"] for row in owed["open_asks"]] == [hub.ids["operator's"]]
    needs = [need["kind"] for need in hub.steward.overview()["attention"]]
    assert "failed_alarm" not in needs
    eve.claim(name="active", next_step="Write on")
    assert "claimed" in names(eve.owed()["to_merge"])
    assert cli("verify", "--data", hub.data).startswith("ok")


@pytest.fixture
def shop(old, tmp_path):
    """A running released hub with one room, in which nothing has been written."""
    with closing(Hub(old, tmp_path / "data", **no_rates(old))) as hub:
        hub.open_room("shop", "ann", "bob", "cat", "boss")
        yield hub


def commission(hub, holder):
    thread = hub.seats["boss"].send(text="Build it.")["message_id"]
    hub.seats[holder].send(text="On it.", reply_to=thread)
    return thread


def deliver(seat, thread):
    seat.send(text="Built.", data={"answers": [thread]})


def plan(seat, *tasks, **terms):
    return seat.plan(tasks=[{"name": name, "next_step": "Go", **terms} for name in tasks])["tasks"]


def finish(seat, name):
    seat.claim(name=name, next_step="Go")
    seat.claim(name=name, status="done")


def value_of(hub, key):
    (row,) = (row for row in hub.steward.rows(room_id="shop")["rows"] if row["key"] == key)
    return row["value"]


def commissions_of_tasks(hub):
    board = hub.seats["boss"].digest()["board"]
    rows = [row for column in board.values() if isinstance(column, list) for row in column]
    return {row["name"]: row["commission"] for row in rows}


@after_the_first
def test_a_stored_task_belongs_to_the_commission_that_was_open(shop):
    ann = shop.seats["ann"]
    finish(ann, "before")
    first = commission(shop, "ann")
    finish(ann, "of-the-first")
    deliver(ann, first)
    finish(ann, "between")
    second = commission(shop, "ann")
    finish(ann, "done")
    ann.claim(name="active", next_step="Go")
    plan(ann, "ready")
    plan(ann, "waiting", after=["active"])
    upgrade(shop)
    expected = {"before": None, "of-the-first": first, "between": None}
    expected |= dict.fromkeys(["done", "active", "ready", "waiting"], second)
    assert commissions_of_tasks(shop) == expected


@only_the_first
def test_a_live_claim_belongs_to_the_commission_that_is_open(shop):
    thread = shop.seats["boss"].send(text="Build it.")["message_id"]
    shop.seats["ann"].claim(name="active", next_step="Go")
    upgrade(shop)
    assert commissions_of_tasks(shop) == {"active": thread}


@pytest.fixture
def finished(shop):
    """The commission, for which ann finished `tests` and delivered under the release."""
    thread = commission(shop, "ann")
    finish(shop.seats["ann"], "tests")
    if shop.module.__version__ != FIRST:  # in which a reply settled it
        deliver(shop.seats["ann"], thread)
    upgrade(shop)
    return thread


def test_a_second_commission_plans_a_finished_name_afresh(shop, finished):
    commission(shop, "bob")
    assert plan(shop.seats["bob"], "tests")[0]["status"] == "open"
    assert plan(shop.seats["bob"], "ship", after=["tests"])[0]["status"] == "waiting"


def test_a_finished_task_stays_readable_once_its_name_is_used_again(old, shop, finished):
    commission(shop, "bob")
    plan(shop.seats["bob"], "tests")
    under = "earlier" if old.__version__ == FIRST else finished
    assert value_of(shop, f"claim:tests ({under})")["status"] == "done"
    assert cli("verify", "--data", shop.data).startswith("ok")


def test_a_verdict_sends_back_a_task_that_the_release_saw_done(shop, finished):
    shop.seats["boss"].verdict(ref="tests", accept=False, reason="Two fail.")
    (claim,) = shop.seats["ann"].owed()["claims"]
    assert (claim["name"], claim["status"]) == ("tests", "active")
    assert [verdict["reason"] for verdict in claim["verdicts"]] == ["Two fail."]


@after_the_first
def test_a_verdict_sends_back_what_the_release_saw_delivered(shop, finished):
    ann, boss = shop.seats["ann"], shop.seats["boss"]
    boss.verdict(ref=finished, accept=False, reason="It leaks.")
    (held,) = ann.owed()["commissions"]
    assert [verdict["reason"] for verdict in held["verdicts"]] == ["It leaks."]
    deliver(ann, finished)
    assert [each["state"] for each in boss.digest()["commissions"]] == ["delivered"]


@after_the_first
def test_the_tasks_that_a_revoked_seat_left_stranded_become_open(shop):
    tasks = "one", "two", "three"

    def statuses():
        shop.wait(60)
        return [value_of(shop, f"claim:{name}")["status"] for name in tasks]

    plan(shop.seats["ann"], *tasks, owner="bob")
    shop.steward.revoke(fellow_id="bob")
    assert statuses() == ["open", "waiting", "waiting"]
    upgrade(shop)
    assert statuses() == ["open"] * 3
    assert {shop.seats["cat"].take()["name"] for _ in tasks} == set(tasks)


@after_the_first
def test_a_seat_that_was_silent_loses_its_waiting_track_and_commission(shop):
    ann, bob, boss = (shop.seats[name] for name in ("ann", "bob", "boss"))
    commission(shop, "ann")
    boss.phase(track="book", current="v1", steward="ann")
    bob.claim(name="long", next_step="Go", track="book", ttl_seconds=7200)
    ann.claim(name="short", next_step="Go", ttl_seconds=60)
    shop.wait(90)
    assert [s["fellow_id"] for s in bob.participants()["participants"] if s["silent"]] == ["ann"]

    def holders():
        shop.wait(1)
        (held,) = boss.digest()["commissions"]
        return held["holder"], value_of(shop, "phase:book")["steward"]

    assert holders() == ("ann", "ann")
    upgrade(shop)
    assert holders() == (None, None)
    owed = bob.owed()
    assert "phase:book" in names(owed["open_claims"])
    assert len(owed["from_operator"]) == 1


def write_every_settlement(hub, room):
    """Each way in which a message or a row ends something, in a room of its own."""
    hub.steward.room_create(room_id=room)
    ann, bob, cat = (hub.admit(f"{name}-{room}", room) for name in ("ann", "bob", "cat"))
    hub.steward.extend(fellow_id="boss", rooms=[room])
    boss = Caller(hub, "boss", room, hub.seats["boss"].credentials)
    boss.join()
    ask_bob = partial(ann.ask, bob.name)
    answer = bob.send(text="Yes.", data={"answers": [ask_bob()]})["message_id"]
    ann.send(data={"consumes": [answer]})
    bob.send(text="No.", data={"declines": [ask_bob()]})
    bob.send(text=f"{ask_bob()}: yes")
    bob.send(text="Both.", data={"answers": [ask_bob()], "declines": [ask_bob()]})
    answer = bob.send(text="Why?", data={"answers": [ask_bob()], "asks": [{"to": cat.name}]})
    ann.send(text="Next?", data={"consumes": [answer["message_id"]], "asks": [{"to": cat.name}]})
    bob.send(text="Hush.", data={"answers": [ask_bob(private=True)]})
    bob.send(text="Soon.", data={"answers": [boss.ask(bob.name)]})
    ann.send(data={"withdraws": [ask_bob()]})
    ann.send(data={"resolves": [ask_bob().partition(".")[0]]})
    ann.send(text="Once", idempotency_key="once")
    ann.resolve_send(text="Never", idempotency_key="never")
    vote = ann.vote_open(topic="Which?", options=["This", "That"], voters=[bob.name])["vote_id"]
    bob.send(text="This one.", data={"vote": {"vote_id": vote, "choice": "This"}})
    for track, status in ("finished", "complete"), ("unfinished", "open"):
        boss.phase(track=track, current="v1", status=status, steward=ann.name)
    finish(ann, "done")
    ann.claim(name="active", next_step="Go")
    thread = boss.send(text="Build it.")["message_id"]
    ann.send(text="On it.", reply_to=thread)
    if hub.module.__version__ != FIRST:
        ann.send(text="Built.", data={"answers": [thread], "asks": [{"to": cat.name}]})
        asks = [{"to": bob.name, "default": "Cloth", "due_seconds": 60}]
        ann.send(text="Which cover?", data={"asks": asks})
    hub.wait(90)


@pytest.mark.parametrize("through", [[], LATER], ids=["at once", "release by release"])
def test_every_kind_of_settlement_verifies_with_each_earlier_head(old, shop, tmp_path, through):
    later = [version for version in through if version > old.__version__]
    if through and not later:
        pytest.skip("no release came after this one")
    heads = []

    def verify(*flags):
        return cli("verify", "--data", shop.data, *flags)

    for number, program in enumerate([old, *(load_released(tmp_path, each) for each in later)]):
        shop.close()
        shop.start(program)
        write_every_settlement(shop, f"open{number}")
        write_every_settlement(shop, f"closed{number}")
        shop.steward.room_close(room_id=f"closed{number}")
        printed = cli("verify", "--data", shop.data, program=released_program(program))
        assert verify() == printed
        heads.append(head_hash(printed))
    upgrade(shop)
    shop.wait(LONGEST_STALL)
    (copy,) = shop.data.glob(f"format-{len(program._MIGRATIONS)}.db")
    for head in heads:
        verify("--head", head)
        cli("verify", copy, "--head", head)


def test_the_released_head_hash_verifies_before_and_after(old, hub):
    head = head_hash(cli("verify", "--data", hub.data, program=released_program(old)))
    assert head_hash(cli("verify", "--data", hub.data, "--head", head)) == head
    upgrade(hub)
    hub.seats["ann"].send(text="After the upgrade")
    cli("verify", "--data", hub.data, "--head", head)
    assert "never had" in cli("verify", "--data", hub.data, "--head", "0" * 64, ok=False)


def released_program(old):
    return sys.executable, old.__file__


def test_verify_export_and_backup_read_a_running_released_hub_and_change_nothing(
    old, hub, tmp_path
):
    before = dump(hub.data / "agora.db")
    record = cli("export", "lab", "--data", hub.data)
    for words in "Sûrement ✓", "Finished tasks", "claim:done", "Red: 2", "Dawn", "notes.md":
        assert words in record
    for secret in "Something rude", "Just between us", "Blue: 1":
        assert secret not in record
    released_record = cli("export", "lab", "--data", hub.data, program=released_program(old))
    headings = set(re.findall(r"^## (lab#\d+)", released_record, re.MULTILINE))
    assert headings
    assert headings == set(re.findall(r"^## (lab#\d+)", record, re.MULTILINE))
    cli("backup", tmp_path / "copy.db", "--data", hub.data)
    cli("verify", tmp_path / "copy.db", program=released_program(old))
    assert dump(tmp_path / "copy.db") == before == dump(hub.data / "agora.db")


@pytest.mark.parametrize("over", ["released", "new"])
def test_a_released_backup_is_restored_over_either_format(old, hub, tmp_path, over):
    backup = tmp_path / "copy.db"
    head = head_hash(cli("backup", backup, "--data", hub.data, program=released_program(old)))
    before = dump(backup)
    if over == "new":
        upgrade(hub)
    lost = hub.seats["ann"].send(text="After the backup")["message_id"]
    hub.close()
    cli("restore", backup, "--data", hub.data)
    assert dump(backup) == before
    cli("verify", "--data", hub.data, "--head", head)
    hub.start(agora)
    with refused("lease_invalid"):
        hub.seats["dan"].owed()
    dan = hub.admit("dan", "lab")
    assert "active" in names(dan.owed()["claims"])
    assert int(dan.send(text="Back")["message_id"][4:]) > int(lost[4:])


def test_a_seat_goes_on_from_the_state_that_the_released_client_kept(old, tmp_path):
    data = tmp_path / "data"
    seat_file = data / "seats/ann.json"
    with old.serve(data, port=0) as server:
        old.main(["admit", "ann", "--rooms", "lab", "--consent", "--data", str(data)])
        with old.Client(seat_file) as ann:
            ann.call("send", room_id="lab", text="Read")
            ann.call("events")
            ann.call("send", room_id="lab", text="Unread")
    with old.Client(seat_file) as ann, pytest.raises(old.Refusal):
        ann.call("send", room_id="lab", text="While the hub was down")
    with agora.serve(data, port=server.port), agora.Client(seat_file) as ann:
        assert [event["text"] for event in ann.call("events")["events"]] == ["Unread"]
        assert (
            ann.call("send", room_id="lab", text="While the hub was down")["message_id"] == "lab#3"
        )


@contextmanager
def released_then_new(old, data):
    """Serves ann and bob from the release. Yields a function that puts the new hub in its place."""
    with ExitStack() as running:
        server = running.enter_context(old.serve(data, port=0))
        old.main(["admit", "ann", "bob", "--rooms", "lab", "--consent", "--data", str(data)])

        def replace_hub():
            running.close()
            running.enter_context(agora.serve(data, port=server.port))

        yield replace_hub


def test_a_driver_goes_on_from_the_state_that_the_released_one_kept(old, tmp_path):
    one_pass = partial(cli, "drive", "--once", "--seat", "bob", "--data", tmp_path, "--", "cat")

    def ask():
        with old.Client(tmp_path / "seats/ann.json") as ann:
            sent = ann.call("send", room_id="lab", text="Well?", data={"asks": [{"to": "bob"}]})
        return sent["ask_ids"][0]

    with released_then_new(old, tmp_path) as replace_hub:
        ask()
        one_pass(program=released_program(old))
        replace_hub()
        assert one_pass() == ""
        assert ask() in one_pass()


@after_the_first
def test_the_inbox_and_pulled_files_go_on_from_where_the_released_client_was(old, tmp_path):
    data = tmp_path / "data"
    local = tmp_path / "doc.md"
    as_bob = ["--seat", "bob", "--data", str(data)]
    with released_then_new(old, data) as replace_hub, old.Client(data / "seats/ann.json") as ann:
        ann.call("file-put", room_id="lab", path="doc.md", text="one", expect_version=0)
        old.main(["pull", "doc.md", str(local), *as_bob])
        ann.call("send", room_id="lab", text="Read", mentions=["bob"])
        old.main(["inbox", *as_bob])
        ann.call("send", room_id="lab", text="Unread", mentions=["bob"])
        replace_hub()
        inbox = json.loads(cli("inbox", "--json", *as_bob))
        assert [event["text"] for event in inbox["for_you"]] == ["Unread"]
        local.write_text("two")
        cli("push", local, *as_bob)
        assert ann.call("file", room_id="lab", path="doc.md")["text"] == "two"
