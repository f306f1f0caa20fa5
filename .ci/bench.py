"""The benchmark: this hub against agorahub, release 1.0.0 and a bare floor, in one run on Linux.

python .ci/bench.py [SECTION...], where the sections are: start rates owed waking idle files
It asserts nothing. bench_lock.py, bench_work.py and bench_growth.py measure the hub as it fills.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from bench_hubs import Agora, Compiled, Floor, Hub, Line, Peer, Released
from bench_report import in_turns, report, seconds_of

ROUNDS = 5
RATE_ROUNDS = 25  # short ones, since the machine's speed changes from second to second
RATE_SECONDS = 0.3
API = Agora.API
COMPARED = (Agora, Peer, Released, Floor)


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


def start() -> None:
    def start_ms(kind: type[Hub]) -> float:
        with running(kind) as hub:
            return hub.start_seconds * 1000

    def megabytes(kind: type[Hub]) -> float:
        with running(kind) as hub:
            time.sleep(0.5)
            return hub.megabytes()

    starts = [partial(start_ms, kind) for kind in (*COMPARED, Compiled)]
    ours, peer, old, floor, compiled = in_turns(ROUNDS, *starts)
    figures = f"{ours:.0f} ms, agorahub {peer:.0f}, 1.0.0 {old:.0f}, floor {floor:.0f}"
    report("start to listening, x agorahub", figures, ours / peer, most=0.25)
    report("the same from bytecode, x agorahub", f"{compiled:.0f} ms", compiled / peer, most=0.25)
    ours, peer, old, floor = map(megabytes, COMPARED)
    figures = f"{ours:.0f} MB, agorahub {peer:.0f}, 1.0.0 {old:.0f}, floor {floor:.0f}"
    report("idle memory as a script, x agorahub", figures, ours / peer, most=1)
    report("idle memory from bytecode, MB", "", megabytes(Compiled), most=30)


def rates() -> None:
    def measure(hub: Hub, what: str, clients: int) -> float:
        lines = [hub.seat(f"seat{n}") for n in range(clients)]
        if what == "sends":
            return per_second([partial(hub.send, line) for line in lines])
        return per_second([partial(lines[0].raw, hub.paths(lines[0])[what])])

    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in COMPARED]
        for title, what, clients, target in [
            ("sends, 1 client", "sends", 1, 8),
            ("sends, 8 clients", "sends", 8, 10),
            ("empty polls", "empty", 1, 12),
            ("50-event pages", "page", 1, 18),
        ]:
            measures = [partial(measure, hub, what, clients) for hub in hubs]
            ours, peer, old, floor = in_turns(RATE_ROUNDS, *measures)
            figures = f"{ours:.0f}/s, agorahub {peer:.0f}, 1.0.0 {old:.0f} ({old / peer:.1f} x), "
            figures += f"floor {floor:.0f} ({floor / peer:.1f} x)"
            report(f"{title}, x agorahub", figures, ours / peer, target)


def converse(hub: Hub, messages: int) -> Line:
    """In each ten messages: an ask, its answer, its consumption, seven plain. Five stay open."""
    ann, bob = hub.seat("ann"), hub.seat("bob")
    for _ in range(messages // 10):
        hub.settle(ann, bob, hub.ask(ann, "bob"))
        for line in [ann] * 4 + [bob] * 3:
            hub.send(line)
    for _ in range(5):
        hub.ask(ann, "bob")
    return bob


def owed() -> None:
    def once(hub: Hub) -> float:
        with closing((bob := hub.seat("bob")).socket):
            path = hub.paths(bob)["owed"]
            return median(seconds_of(partial(bob.raw, path)) for _ in range(10)) * 1000

    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in (Agora, Peer, Released)]
        for hub in sorted(hubs, key=lambda hub: not isinstance(hub, Peer)):  # the slowest first
            converse(hub, 10_000)
        ours, peer, old = in_turns(RATE_ROUNDS, *(partial(once, hub) for hub in hubs))
    figures = f"{ours:.2f} ms, agorahub {peer:.1f}, 1.0.0 {old:.2f} ({peer / old:.0f} x)"
    report("owed at 10,000, x agorahub", figures, peer / ours, 50)


def ms_to_wake(kind: type[Hub]) -> float:
    with running(kind) as hub:
        asker, lines = hub.seat("asker"), [hub.seat(f"seat{n}") for n in range(16)]
        newest, delays = asker.json(API + "wake")["next_cursor"], []
        for line in lines:
            line.write(f"{API}wake?wait=25&cursor={newest}")
        for turn in range(64):
            time.sleep(0.02)
            line, started = lines[turn % 16], time.perf_counter()
            hub.ask(asker, f"seat{turn % 16}")
            assert b'"ask"' in line.read()
            delays.append((time.perf_counter() - started) * 1000)
            line.write(f"{API}wake?wait=25&cursor={asker.json(API + 'wake')['next_cursor']}")
    return median(delays)


def waking() -> None:
    ours, old = in_turns(3, partial(ms_to_wake, Agora), partial(ms_to_wake, Released))
    report("ask to wake, 16 waiting, ms", f"1.0.0 {old:.1f}", ours, most=5)


def idle() -> None:
    def spent(hub: Hub) -> tuple[int, int]:
        ticks = sum(map(int, hub.proc("stat").rpartition(")")[2].split()[11:13]))
        return ticks, int(hub.proc("io").split("wchar:")[1].split()[0])

    with running(Agora) as hub:
        hub.send(hub.seat("ann"))
        time.sleep(1)
        before = spent(hub)
        time.sleep(10)
        ticks, written = (now - then for now, then in zip(spent(hub), before, strict=True))
    report("idle for 10 s, CPU ticks of 10 ms", "with a sweep every 2 s", ticks, most=1)
    report("idle for 10 s, bytes written", "", written, most=0)


def hard_files() -> Iterator[tuple[str, list[str]]]:
    rng, size = random.Random(1), 262_144

    def shuffled(lines: int) -> str:
        return "".join(f"{n:0{size // lines - 1}}\n" for n in rng.sample(range(lines), lines))

    yield "empty lines", ["\n" * size, "x" + "\n" * (size - 2) + "x"]
    yield "two-letter noise", ["".join(rng.choices("a\n", k=size)) for _ in range(2)]
    yield "control characters", ["".join(rng.choices("\1\2\n", k=size)) for _ in range(2)]
    yield "10,000 lines shuffled", [shuffled(10_000) for _ in range(2)]
    yield "40,000 lines shuffled", [shuffled(40_000) for _ in range(2)]
    yield "alternate lines changed", ["".join(f"{n}\n{k}\n" for n in range(5000)) for k in "ab"]


def ms_behind_files(kind: type[Hub]) -> float:
    def rewrite(line: Line, path: str, texts: list[str]) -> None:
        file = {"room_id": "lab", "path": path}
        seeds = "".join(f"seed {n}\n" for n in range(100))
        line.raw(API + "file-put", file | {"text": seeds, "expect_version": 0})
        for n in range(100):  # all the merged fixes that a file may have; every other is undone
            test = {"present": f"seed {n}"} if n % 2 else {"absent": f"{texts[0][:4]}!{n}"}
            line.raw(API + "fix", file | test | {"name": f"{path}-{n}", "status": "merged"})
        for version, text in enumerate(texts, 1):
            line.raw(API + "file-put", file | {"text": text, "expect_version": version})
            line.raw(f"{API}file?room_id=lab&path={path}&since_version={version}")
        for n in range(100):
            line.raw(
                API + "fix", file | {"name": f"{path}-{n}", "status": "dropped", "reason": "x"}
            )

    with running(kind) as hub, ThreadPoolExecutor(1) as pool:
        writer, other, waits = hub.seat("ann"), hub.seat("bob"), []
        for number, (_, texts) in enumerate(hard_files()):
            job = pool.submit(rewrite, writer, str(number), texts * 3)
            while not job.done():
                waits.append(seconds_of(partial(other.raw, API + "rooms")) * 1000)
            job.result()
    return max(waits)


def files() -> None:
    ours, old = in_turns(3, partial(ms_behind_files, Agora), partial(ms_behind_files, Released))
    report("longest wait behind a file, ms", f"1.0.0 {old:.0f}", ours, most=100)


if __name__ == "__main__":
    sections = {job.__name__: job for job in (start, rates, owed, waking, idle, files)}
    if set(sys.argv[1:]) - set(sections):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or sections:
        sections[chosen]()
