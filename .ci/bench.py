"""Speed, and how it holds as a hub grows, in one run on Linux. It asserts nothing.

python .ci/bench.py [--no-peer] [--tiny] [SECTION...]

rates, owed, waking   over loopback, beside the last release and agorahub
calls                 each common call at the gate, beside the last release
log, tasks            the same calls with ten times the events, or the open tasks
fence, checks, repo   what these add to a fleet's turn

Rates and the caps on the log are lifted. It installs agorahub under .ci/.envs, unless --no-peer
leaves that out. --tiny shows only that the benchmark still works.
"""

import argparse
import importlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from types import ModuleType

import gate
from bench_hubs import TEXT, Agora, Hub, Peer, Released
from released import LATEST, load_released

import agora

TINY = "--tiny" in sys.argv
ROUNDS = 1 if TINY else 15  # short ones, since the machine's speed changes from second to second
RATE_SECONDS = 0.05 if TINY else 0.25
MESSAGES = 20 if TINY else 2000
EVENTS = 20 if TINY else 5000  # and ten times as many
TASKS = 10 if TINY else 100  # likewise
CALL_ROUNDS = 2 if TINY else 100
API = Agora.API

Measure = Callable[[], float]
serial = count()


def report(measure: str, figures: str, value: float, least: float = 0, most: float = 0) -> None:
    verdict = ""
    if least:
        verdict = f"{'met' if value >= least else 'MISSED':7}(at least {least})"
    elif most:
        verdict = f"{'met' if value <= most else 'MISSED':7}(at most {most})"
    print(f"{measure:48}{value:8.2f}  {verdict:21}  {figures}".rstrip(), flush=True)


def ms_of(job: Callable[..., object], *arguments: object, **fields: object) -> float:
    started = time.perf_counter()
    job(*arguments, **fields)
    return (time.perf_counter() - started) * 1000


def in_turns(rounds: int, *measures: Measure) -> list[float]:
    """The median of each, taken in turns so that the machine's moods hit all alike."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(each) for each in zip(*taken, strict=True)]


# ==== Over loopback ===============================================================================


@contextmanager
def running(kind: type[Hub]) -> Iterator[Hub]:
    with tempfile.TemporaryDirectory() as folder, closing(kind(Path(folder))) as hub:
        yield hub


def per_second(jobs: list[Callable[[], object]]) -> float:
    """Each job repeats on a thread of its own for RATE_SECONDS."""
    started = time.perf_counter()

    def repeat(job: Callable[[], object]) -> int:
        done = 0
        while time.perf_counter() < started + RATE_SECONDS:
            job()
            done += 1
        return done

    with ThreadPoolExecutor(len(jobs)) as pool:
        return sum(pool.map(repeat, jobs)) / (time.perf_counter() - started)


def compare(title: str, figures: str, speeds: dict[type[Hub], float], least: float = 1) -> None:
    report(f"{title}, speed x {LATEST}", figures, speeds[Agora] / speeds[Released], least)
    if Peer in speeds:
        report(f"{title}, speed x {Peer.NAME}", "", speeds[Agora] / speeds[Peer])


def rates(kinds: list[type[Hub]]) -> None:
    def measure(hub: Hub, what: str, clients: int) -> float:
        lines = [hub.seat(f"seat{n}") for n in range(clients)]
        if what == "sends":
            return per_second([partial(hub.send, line) for line in lines])
        return per_second([partial(lines[0].raw, hub.paths(lines[0])[what])])

    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in kinds]
        for title, what, clients, least in [
            ("sends, 1 client", "sends", 1, 1.3),
            ("sends, 8 clients", "sends", 8, 1.3),
            ("empty polls", "empty", 1, 1),
            ("50-event pages", "page", 1, 1),
        ]:
            measures = [partial(measure, hub, what, clients) for hub in hubs]
            speeds = dict(zip(kinds, in_turns(ROUNDS, *measures), strict=True))
            figures = ", ".join(f"{kind.NAME} {speed:,.0f}/s" for kind, speed in speeds.items())
            compare(title, figures, speeds, least)


def converse(hub: Hub, messages: int) -> None:
    """In each ten messages: an ask, its answer, its consumption, seven plain. Five stay open."""
    ann, bob = hub.seat("ann"), hub.seat("bob")
    for _ in range(messages // 10):
        hub.settle(ann, bob, hub.ask(ann, "bob"))
        for line in [ann] * 4 + [bob] * 3:
            hub.send(line)
    for _ in range(5):
        hub.ask(ann, "bob")


def owed(kinds: list[type[Hub]]) -> None:
    def once(hub: Hub) -> float:
        with closing((bob := hub.seat("bob")).socket):
            path = hub.paths(bob)["owed"]
            return median(ms_of(bob.raw, path) for _ in range(5))

    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in kinds]
        for hub in hubs:
            converse(hub, MESSAGES)
        measures = [partial(once, hub) for hub in hubs]
        times = dict(zip(kinds, in_turns(ROUNDS, *measures), strict=True))
    figures = ", ".join(f"{kind.NAME} {ms:.2f} ms" for kind, ms in times.items())
    compare(f"owed at {MESSAGES:,} messages", figures, {kind: 1 / ms for kind, ms in times.items()})


def ms_to_wake(kind: type[Hub]) -> float:
    with running(kind) as hub:
        asker, lines = hub.seat("asker"), [hub.seat(f"seat{n}") for n in range(16)]
        newest, delays = asker.json(API + "wake")["next_cursor"], []
        for line in lines:
            line.write(f"{API}wake?wait=25&cursor={newest}")
        for turn in range(2 if TINY else 48):
            time.sleep(0.02)
            line, started = lines[turn % 16], time.perf_counter()
            hub.ask(asker, f"seat{turn % 16}")
            assert b'"ask"' in line.read()
            delays.append((time.perf_counter() - started) * 1000)
            line.write(f"{API}wake?wait=25&cursor={asker.json(API + 'wake')['next_cursor']}")
    return median(delays)


def waking() -> None:
    measures = partial(ms_to_wake, Agora), partial(ms_to_wake, Released)
    ours, old = in_turns(min(ROUNDS, 3), *measures)
    figures = f"{Agora.NAME} {ours:.2f} ms, {LATEST} {old:.2f} ms"
    compare("ask to wake, 16 waiting", figures, {Agora: 1 / ours, Released: 1 / old})


# ==== At the gate, in this process ================================================================


def new_tasks(number: int) -> list[dict[str, str]]:
    return [{"name": f"task{next(serial)}", "next_step": "Go on"} for _ in range(number)]


def fill_log(hub: gate.Hub, events: int) -> None:
    """With talk, settled asks, files and finished tasks, unsynced so that it is quick."""
    ann, bob = hub.seats["seat0"], hub.seats["seat1"]
    hub.gate.db.execute("PRAGMA synchronous = OFF")
    while hub.gate.usage["events"] < events:
        answer = bob.send(text=TEXT, data={"answers": [ann.ask(bob.name)]})
        ann.send(data={"consumes": [answer["message_id"]]})
        for _ in range(10):
            bob.send(text=TEXT)
        ann.file_put(path=f"notes/{next(serial)}.md", text=TEXT, expect_version=0)
        ann.plan(tasks=new_tasks(1))
        ann.claim(name=ann.take()["name"], status="done", result="Done.")
    hub.gate.db.execute("PRAGMA synchronous = FULL")


@contextmanager
def at_work(module: ModuleType, events: int, tasks: int) -> Iterator[dict[str, Measure]]:
    """The common calls, in a room of eight seats with a commission under way."""
    limits = gate.no_caps(module) | {"tasks_per_room": 2 * tasks + 10}
    with tempfile.TemporaryDirectory() as folder:
        with closing(gate.Hub(module, Path(folder), **limits)) as hub:
            boss, lead, seat, *_ = hub.open_room("lab", "boss", *(f"seat{n}" for n in range(8)))
            fill_log(hub, events)
            cursor = seat.wake()["next_cursor"]
            lead.send(text="On it.", reply_to=boss.send(text=TEXT)["message_id"])
            lead.ask(seat.name)
            for _ in range(tasks // TASKS):
                lead.plan(tasks=new_tasks(TASKS))
            measures = {
                verb: partial(one_task, lead, seat, verb) for verb in ("plan", "take", "done")
            }
            yield measures | {
                "events": partial(ms_of, seat.raw, "events", cursor=cursor),
                "inbox": partial(ms_of, seat.raw, "inbox", cursor=cursor),
                "wake": partial(ms_of, seat.raw, "wake", cursor=cursor),
                "owed": partial(ms_of, seat.raw, "owed"),
                "digest": partial(ms_of, seat.raw, "digest"),
                "overview": partial(ms_of, hub.steward.raw, "overview"),
                "send": partial(ms_of, seat.raw, "send", text=TEXT),
                "ask": partial(ms_of, seat.ask, lead.name),
            }


def one_task(lead: gate.Caller, seat: gate.Caller, timed: str) -> float:
    """Plans a task and has one finished, so that as many stay open. Times one of the three."""
    taken = {}
    times = {"plan": ms_of(lead.raw, "plan", tasks=new_tasks(1))}
    times["take"] = ms_of(lambda: taken.update(seat.take()))
    times["done"] = ms_of(seat.raw, "claim", name=taken["name"], status="done", result="Done.")
    return times[timed]


def against(label: str, ours: dict[str, Measure], base: dict[str, Measure], **most: float) -> None:
    for name, measure in ours.items():
        ms, base_ms = in_turns(CALL_ROUNDS, measure, base[name])
        figures = f"{ms:.2f} ms against {base_ms:.2f}"
        report(f"{name}, {label}", figures, ms / base_ms, most=most.get(name, 0))


def calls() -> None:
    with tempfile.TemporaryDirectory() as folder:
        release = load_released(Path(folder))
    with at_work(agora, EVENTS, TASKS) as ours, at_work(release, EVENTS, TASKS) as old:
        against(f"time x {LATEST}", ours, old, **dict.fromkeys(ours, 1))


def log() -> None:
    with at_work(agora, 10 * EVENTS, TASKS) as large, at_work(agora, EVENTS, TASKS) as small:
        label = f"time at {10 * EVENTS:,} events x at {EVENTS:,}"
        against(label, large, small, **dict.fromkeys(large, 1.5))


def tasks() -> None:
    with at_work(agora, 0, 10 * TASKS) as many, at_work(agora, 0, TASKS) as few:
        against(f"time at {10 * TASKS:,} open tasks x at {TASKS}", many, few, take=2, done=2)


def from_module(name: str) -> None:
    for label, figure in importlib.import_module(f"bench_{name}").measure(TINY).items():
        print(f"{label:47} {figure}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("sections", nargs="*")
    options = parser.parse_args()
    kinds = [Agora, Released] if options.no_peer else [Peer, Agora, Released]  # slowest fills first
    sections = {"rates": partial(rates, kinds), "owed": partial(owed, kinds), "waking": waking}
    sections |= {"calls": calls, "log": log, "tasks": tasks}
    sections |= {name: partial(from_module, name) for name in ("fence", "checks", "repo")}
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}")
    for chosen in options.sections or sections:
        sections[chosen]()


if __name__ == "__main__":
    main()
