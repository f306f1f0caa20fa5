"""Has a release write a data directory with live work of each kind, and packs it for the tests.

python .ci/freeze.py VERSION

It writes .ci/format-N.tar.xz: data/, and facts.json with the seats' secrets, the ids of what was
written, the head hash and what the release's seats read. Run it once for each released format.
"""

import io
import json
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from gate import Caller, Hub, no_rates
from released import load_released

COMMISSIONS = ("open", "waiting", "delivered")
START = 1_700_000_000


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
    boss_in(hub, "quiet")
    boss = boss_in(hub, "works")
    hub.ids["held"] = boss.send(room_id="quiet", text="To be held.")["message_id"]
    kim.send(text="On it.", reply_to=hub.ids["held"])
    write_commissions(hub, gil, hal, boss)
    write_plan(hub, gil, hal, ivy, boss)
    hub.steward.pause(fellow_id="jon")


def finish(seat, name, **fields):
    seat.claim(name=name, next_step="Go", **fields)
    seat.claim(name=name, status="done", result=f"Result of {name}")


def boss_in(hub, room):
    hub.steward.extend(fellow_id="boss", rooms=[room])
    boss = Caller(hub, "boss", room, hub.seats["boss"].credentials)
    boss.join()
    return boss


def write_checked_work(hub):
    """What 1.2.0 added: verdicts, halted work, and a name that a second commission uses again."""
    lea, max_, ned = hub.open_room("checked", "lea", "max", "ned")
    boss = boss_in(hub, "checked")
    for job in "accepted", "second", "checking":
        hub.ids[job] = boss.send(text=f"The {job} job.")["message_id"]
        seat = ned if job == "checking" else lea
        seat.send(text="On it.", reply_to=hub.ids[job])
        if job != "checking":
            finish(lea, "tests")
        if job == "accepted":
            lea.send(text="Built.", data={"answers": [hub.ids[job]]})
            hub.steward.room_check(room_id="checked", tasks=True, deliveries=True)
    boss.verdict(ref="tests", accept=False, reason="Two fail.")
    for number in range(6):
        finish(max_, "hopeless", commission=hub.ids["second"])
        boss.verdict(ref="hopeless", accept=False, reason=f"Fault {number}")
    finish(max_, "unchecked", paths=["src/"], commission=hub.ids["second"])
    lea.plan(tasks=[{"name": "ship", "next_step": "Go", "after": ["unchecked"]}])
    ned.send(text="Ready to be checked.", data={"answers": [hub.ids["checking"]]})


def write_statuses(hub):
    """As a fleet reports them for a host that counts no dollars."""
    budgets = {"budget": {"turns": 9}, "fleet_budget": {"tokens": 5000}}
    for turns in 1, 2:
        spent = {"turns": turns, "tokens": 700 * turns}
        hub.seats["lea"].seat_status(activity="working", role="Builder", **spent, **budgets)
        hub.wait(0)
    hub.seats["boss"].seat_status(fleet={"state": "stopped"})
    hub.wait(0)


def write_what_was_taken_away(hub):
    vote = hub.seats["ann"].vote_open(topic="Keep hunter2?", options=["hunter2", "no"])["vote_id"]
    report = hub.seats["bob"].report(message_id=vote, reason="A password")
    hub.steward.review(decision="withhold", report_id=report["report_id"])
    for name in "gone", "back", "removed":
        hub.admit(name, "lab")
    hub.seats["boss"].remove(fellow_id="removed")
    for name in "gone", "back":
        hub.steward.revoke(fellow_id=name)
    hub.admit("back", "lab")
    del hub.seats["gone"], hub.seats["removed"]


def write_everything(hub, data_format):
    """It ends 1,000 seconds after the room `lab` was written."""
    ann, bob, cat, dan, _, boss = hub.open_room("lab", "ann", "bob", "cat", "dan", "eve", "boss")
    hub.admit("fay", "lab")  # who never writes
    hub.ids = write_messages(hub, ann, bob, cat, boss) | write_votes(ann, bob, cat)
    write_work(ann, bob, cat, dan, boss, hub.ids["overdue"])
    write_what_was_taken_away(hub)
    hub.steward.delegate(fellow_id="eve", powers=["ruling"], seconds=86_400)
    boss.room_open(room_id="side", invite=["ann"])
    boss.claim(room_id="side", name="left", next_step="Nothing")
    boss.room_close(room_id="side")
    hub.wait(990 if data_format > 1 else 1000)
    if data_format > 1:
        write_what_came_after_the_first(hub)
    if data_format > 2:
        write_checked_work(hub)
        write_statuses(hub)
    hub.ids["fresh"] = ann.ask("eve", "Have you a minute?")


def read_log(seat):
    page = {"has_more": True, "next_cursor": ""}
    while page["has_more"]:
        page = seat.events(cursor=page["next_cursor"])
        yield from page["events"]


def facts_of(hub):
    boss = hub.seats["boss"]
    rooms = [room["room_id"] for room in boss.rooms()["rooms"]]
    return {
        "now": hub.clock.now,
        "ids": hub.ids,
        "leases": {name: seat.credentials for name, seat in hub.seats.items()},
        "logs": {name: list(read_log(seat)) for name, seat in hub.seats.items()},
        "cursor": hub.seats["cat"].wake()["next_cursor"],
        "receipt": hub.seats["ann"].send(text="Once", idempotency_key="once"),
        "rows": {room: boss.rows(room_id=room)["rows"] for room in rooms},
    }


def freeze(version, folder):
    release = load_released(folder, version)
    data_format = len(release._MIGRATIONS)
    limits = no_rates(release) | {"active_leases": 32}
    with closing(Hub(release, folder / "data", START, **limits)) as hub:
        write_everything(hub, data_format)
        facts = facts_of(hub)
    facts["head"] = release._verify(hub.data / "agora.db").split()[-1]
    files = {f"data/{name}": (hub.data / name).read_bytes() for name in ("agora.db", "steward.key")}
    files["facts.json"] = json.dumps(facts).encode()
    with tarfile.open(Path(__file__).with_name(f"format-{data_format}.tar.xz"), "w:xz") as packed:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(sys.argv[1], Path(scratch))
