"""The longest hold of the hub's one lock, for each kind of call and sweep. It asserts nothing.

python .ci/bench_lock.py [ROUNDS]

Sixteen seats fill eight rooms to the default caps on live work, through the gate, and then make the
largest calls that the limits allow. Further hubs take the shapes of work in which one call touches
the most. Rates and the caps on the log are lifted, so that it can go on.
Commits are synced to the disk that holds TMPDIR. Each figure is the median over ROUNDS hubs.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench import hard_files
from bench_report import report, seconds_of
from gate import OPERATOR, STEWARD, Caller, Hub, no_caps

import agora

LIMITS = agora._Limits()
ROOMS = ["lab", *(f"room{n}" for n in range(1, LIMITS.rooms))]
NAMES = [f"seat{n}" for n in range(LIMITS.active_leases - 1)]
TEXT = "The second chapter still contradicts the timeline in the first. " * 3
WAIT = "wait behind a sweep"
MOST_MS = 50
SHOWN = 3  # of each shape, the longest


class TimedLock:
    """Stands in for the hub's lock, and keeps the longest hold under each label."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.acquire = lock.acquire  # for the conditions on which polls would wait
        self.release = lock.release
        self.label = ""
        self.longest: dict[str, float] = defaultdict(float)

    def __enter__(self) -> None:
        self.lock.acquire()
        self.taken = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.note(self.label, time.perf_counter() - self.taken)
        self.lock.release()

    def note(self, label: str, seconds: float) -> None:
        self.longest[label] = max(self.longest[label], seconds * 1000)


class TimedHub(Hub):
    """Sweeps after each call, so that no call is charged for the sweep that another made due."""

    def __init__(self, data: Path, shape: str) -> None:
        super().__init__(agora, data, **no_caps(agora))
        self.shape = shape
        self.lock = self.gate.lock = TimedLock(self.gate.lock)
        self.untimed_call = self.gate.call
        self.gate.call = self.timed_call

    def timed_call(self, op: Any, *request: Any) -> bytes:
        self.lock.label = f"{self.shape}: {op.name}"
        reply = self.untimed_call(op, *request)
        self.lock.label = f"{self.shape}: sweep after a write"
        self.gate.tend()
        return reply

    def let_pass(self, label: str, *spans: int) -> None:
        """After each span, a call arrives before the sweeper has had its turn."""
        pulse = agora._OPERATIONS[STEWARD + "pulse"]
        self.lock.label = f"{self.shape}: sweep as {label}"
        for seconds in spans:
            self.clock.advance(seconds)
            waited = seconds_of(partial(self.untimed_call, pulse, self.steward_key, dict))
            self.lock.note(f"{self.shape}: {WAIT}", waited)
            self.gate.tend()


def fill_rooms(seats: list[Caller]) -> None:
    for room in ROOMS:
        for n in range(LIMITS.live_rows_per_room):
            terms = {"paths": [f"src/{n}/"], "deputy": NAMES[(n + 1) % len(NAMES)]}
            seats[n % len(seats)].claim(room_id=room, name=f"claim{n}", next_step=TEXT, **terms)


def fill_with_talk(seats: list[Caller], boss: Caller) -> None:
    """Each seat gets more asks than `owed` lists."""
    asks = [{"to": NAMES[1:]}] * LIMITS.asks_per_message
    for _ in range(LIMITS.list_rows // len(asks) + 1):
        seats[0].send(text="x" * LIMITS.message_utf8_bytes, data={"asks": asks})
    for seat in seats:
        thread = boss.send(text=TEXT)["message_id"]
        seat.send(text="On it.", reply_to=thread)
        boss.ask(seat.name)
        seat.vote_open(topic="Which?", options=["This", "That"])
    for n in range(LIMITS.list_rows):
        seats[0].report(message_id="lab#1", reason=TEXT)
        seats[0].store(key=f"decision:{n}", value=TEXT, expect_version=0)


def fill_with_plans(planner: Caller) -> None:
    """Each plan is one chain of tasks, but the last, whose tasks all wait for one claim."""
    size = LIMITS.tasks_per_plan
    for first in range(0, LIMITS.tasks_per_room, size):
        is_last = first + size >= LIMITS.tasks_per_room
        tasks = []
        for n in range(first, first + size):
            chain = [f"task{n - 1}"] if n > first else []
            terms = {"after": ["claim0"] if is_last else chain, "paths": [f"docs/{n}.md"]}
            tasks.append({"name": f"task{n}", "next_step": TEXT, **terms})
        planner.plan(tasks=tasks)


def large_text(word: str) -> str:
    lines = (f"{word} line {n:05}\n" for n in range(LIMITS.file_utf8_bytes // 16))
    return "".join(lines)[: LIMITS.file_utf8_bytes]


def fill_with_fixes_and_tracks(seats: list[Caller], boss: Caller) -> None:
    seats[0].file_put(path="book.md", text=large_text("some"), expect_version=0)
    for n in range(LIMITS.fixes_per_file):
        fix = {"name": f"merged{n}", "path": "book.md", "present": f"some line {n:05}"}
        seats[n % len(seats)].fix(**fix, status="merged")
    for n in range(LIMITS.live_rows_per_room):
        seat = seats[n % len(seats)]
        seat.file_put(path=f"src/{n}/a.py", text=TEXT, expect_version=0)
        seat.fix(name=f"fix{n}", path=f"src/{n}/a.py", what=TEXT, present="mended")
        boss.phase(track=f"track{n}", current="v1", steward=seat.name)


def read_everything(hub: Hub, seat: Caller) -> None:
    start = f"{hub.gate.epoch}.0"
    for name in "owed", "inbox", "wake", "events", "history", "rooms", "participants":
        seat.call(name)
    for name in "rows", "digest", "files":
        seat.call(name)
    seat.wake(cursor=start)
    seat.search(query="nowhere")
    for name in "overview", "scorecard", "timeline", "queue", "audit", "pulse", "transcript":
        hub.steward.call(name)
    hub.steward.call("limits")


def write_the_largest(seats: list[Caller], boss: Caller) -> None:
    first = seats[0]
    first.file_put(path="book.md", text=large_text("else"), expect_version=1)  # reopens each fix
    first.file_edit(path="book.md", edits=[{"old": "line 00007", "new": "line seven"}])
    first.file(path="book.md", since_version=1)
    first.claim(name="claim0", status="done")  # frees a whole plan
    first.take()
    first.claim(name="task0", status="cancelled")  # and with it a whole plan
    first.phase(track="track0", status="complete", next="v2")
    first.send(data={"resolves": [f"lab#{n}" for n in range(1, 7)]})
    for vote in seats[1].owed()["to_vote"]:
        seats[1].ballot(vote_id=vote["vote_id"], choice="1")
        seats[1].tally(vote_id=vote["vote_id"])
    boss.ring(fellow_id=first.name)


def lose_seats(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    hub.steward.review(decision="withhold", report_id=1)
    hub.steward.pause()
    hub.steward.resume()
    hub.steward.extend()
    seats.pop().leave()
    boss.remove(fellow_id=seats.pop().name)
    hub.steward.revoke(fellow_id=seats.pop().name)
    hub.steward.room_close(room_id=ROOMS[-1])


def every_cap(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    fill_rooms(seats)
    fill_with_talk(seats, boss)
    fill_with_plans(seats[0])
    fill_with_fixes_and_tracks(seats, boss)
    read_everything(hub, seats[1])
    write_the_largest(seats, boss)
    lose_seats(hub, seats, boss)
    step = LIMITS.claim_accept_seconds
    hub.let_pass("asks and votes fall due", step, step, step)
    hub.let_pass("all work passes on", step, step, step, step)
    read_everything(hub, seats[1])
    seats[1].take()
    hub.let_pass("every lease ends", LIMITS.lease_seconds)
    hub.steward.room_close(room_id="lab")


def plan_all(planner: Caller, terms_of: Callable[[int], dict[str, Any]]) -> None:
    tasks = [
        {"name": f"task{n}", "next_step": TEXT, **terms_of(n)} for n in range(LIMITS.tasks_per_room)
    ]
    refs = sum(len(tasks[-1].get(name, ())) for name in ("after", "paths"))
    size = min(LIMITS.tasks_per_plan, LIMITS.refs_per_plan // refs)
    for first in range(0, len(tasks), size):
        planner.plan(tasks=tasks[first : first + size])


def dense_plan(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Each task waits for the four before it, so a circle or a cancellation runs through all."""
    plan_all(seats[0], lambda n: {"after": [f"task{k}" for k in range(max(0, n - 4), n)]})
    seats[1].claim(name="last", next_step=TEXT, after="task999")
    with suppress(agora.Refusal):
        seats[0].plan(tasks=[{"name": "task0", "after": ["last"]}])
    seats[0].claim(name="task0", status="cancelled")


def blocked_plan(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Every task is ready and every seat but one is free, but that one holds the paths."""
    seats[0].claim(name="all", next_step=TEXT, paths=["src/"])
    plan_all(boss, lambda n: {"paths": [f"docs/{n}.md", *(f"src/{n}/{k}.py" for k in range(15))]})
    seats[1].take()
    seats[0].claim(name="all", waiting_for=seats[0].ask(OPERATOR))
    seats[1].take()
    seats[0].claim(name="all", status="done")


def largest_rows(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Each task has the longest text and the most paths. Each seat starts some, and they lapse."""

    def terms(n: int) -> dict[str, Any]:
        paths = [f"src/agora/storage/part{n}/section{k}/implementation.py" for k in range(16)]
        return {"next_step": "x" * 1000, "paths": paths, "deputy": NAMES[n % len(NAMES)]}

    plan_all(boss, terms)
    for n in range(LIMITS.live_rows_per_room):
        seats[n % len(seats)].take()
    revised = [{"name": f"task{n}", "paths": terms(-n - 1)["paths"]} for n in range(50)]
    with suppress(agora.Refusal):  # which comes only after the most that one plan may change
        boss.plan(tasks=revised)
    hub.let_pass("all work passes on", *[LIMITS.claim_accept_seconds] * 6)


def one_seat_holds_all(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Every task is assigned to it and waits for one phase, and every fix goes with its claim."""
    boss.phase(track="book", current="v1")
    plan_all(boss, lambda n: {"owner": seats[0].name, "after": ["phase:book=v2"]})
    for n in range(LIMITS.live_rows_per_room):
        seats[n % len(seats)].fix(name=f"fix{n}", path=f"src/{n}.py", what=TEXT)
    seats[0].claim(name="all", next_step=TEXT, paths=["src/"])
    boss.phase(track="book", current="v2")
    boss.phase(track="book", status="complete")
    seats[0].leave()


def hardest_files(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Texts that are slow to compare and to search, each of which undoes every fix."""
    for number, (_, texts) in enumerate(hard_files()):
        path = f"{number}.md"
        seats[0].file_put(path=path, text=large_text("some"), expect_version=0)
        for n in range(LIMITS.fixes_per_file):
            test = {"present": f"some line {n:05}", "absent": f"{texts[0][:4]}!{n}"}
            seats[n % len(seats)].fix(name=f"{number}-{n}", path=path, status="merged", **test)
        for version, text in enumerate(texts, 1):
            seats[0].file_put(path=path, text=text, expect_version=version)


def many_asks(hub: TimedHub, seats: list[Caller], boss: Caller) -> None:
    """Messages with the most asks, of the most seats, for two minutes at the default rate."""
    messages = 2 * LIMITS.sends_per_minute_fellow
    asks = [{"to": NAMES[1:]}] * LIMITS.asks_per_message
    threads = [seats[0].send(text=TEXT, data={"asks": asks})["thread_id"] for _ in range(messages)]
    for _ in range(messages):
        boss.send(text=TEXT, data={"asks": asks})
    seats.pop().leave()
    seats[0].send(data={"resolves": threads})
    hub.let_pass("they fall due", *[LIMITS.claim_accept_seconds] * 6)
    seats[1].wake(cursor=f"{hub.gate.epoch}.0")
    hub.steward.room_close(room_id="lab")


SHAPES = (
    every_cap,
    dense_plan,
    blocked_plan,
    largest_rows,
    one_seat_holds_all,
    hardest_files,
    many_asks,
)


def longest_holds(shape: Callable[[TimedHub, list[Caller], Caller], None]) -> dict[str, float]:
    name = shape.__name__.replace("_", " ")
    with tempfile.TemporaryDirectory() as folder, closing(TimedHub(Path(folder), name)) as hub:
        for room in ROOMS:
            hub.steward.room_create(room_id=room)
        boss = hub.admit(OPERATOR, *ROOMS)
        shape(hub, [hub.admit(name, *ROOMS) for name in NAMES], boss)
        return hub.lock.longest


def main(rounds: int) -> None:
    for shape in SHAPES:
        runs = [longest_holds(shape) for _ in range(rounds)]
        holds = {label: median(run[label] for run in runs) for label in runs[0]}
        waits = {label: holds.pop(label) for label in list(holds) if label.endswith(WAIT)}
        for label in sorted(holds, key=holds.get, reverse=True)[:SHOWN]:
            report(label, "ms", holds[label], most=MOST_MS)
        for label, wait in waits.items():
            report(label, "ms, over many holds", wait)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
