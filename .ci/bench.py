"""This hub against its last release, agorahub and a bare floor, in one run on Linux.

python .ci/bench.py [--no-peer] [SECTION...], where the sections are: rates owed waking idle files

It asserts nothing. It installs agorahub under .ci/.envs, unless --no-peer leaves that out.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from bench_hubs import Agora, Floor, Hub, Line, Peer, Released
from bench_report import in_turns, report, seconds_of, sized

ROUNDS = sized(3, 1)
RATE_ROUNDS = sized(25, 1)  # short ones, since the machine's speed changes from second to second
RATE_SECONDS = sized(0.3, 0.05)
MESSAGES = sized(10_000, 20)
FIXES = sized(100, 2)  # all the merged fixes that a file may have
IDLE_SECONDS = sized(10, 0.1)
API = Agora.API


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


def compare(title: str, figures: str, speeds: dict[type[Hub], float], target: int) -> None:
    """The target is a multiple of the peer's speed."""
    report(f"{title}, speed x {Released.NAME}", figures, speeds[Agora] / speeds[Released])
    if Peer in speeds:
        report(f"{title}, speed x {Peer.NAME}", "", speeds[Agora] / speeds[Peer], target)


def rates(peers: list[type[Hub]]) -> None:
    def measure(hub: Hub, what: str, clients: int) -> float:
        lines = [hub.seat(f"seat{n}") for n in range(clients)]
        if what == "sends":
            return per_second([partial(hub.send, line) for line in lines])
        return per_second([partial(lines[0].raw, hub.paths(lines[0])[what])])

    kinds = [Agora, Released, *peers, Floor]
    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in kinds]
        for title, what, clients, target in [
            ("sends, 1 client", "sends", 1, 8),
            ("sends, 8 clients", "sends", 8, 10),
            ("empty polls", "empty", 1, 12),
            ("50-event pages", "page", 1, 18),
        ]:
            measures = [partial(measure, hub, what, clients) for hub in hubs]
            speeds = dict(zip(kinds, in_turns(RATE_ROUNDS, *measures), strict=True))
            figures = ", ".join(f"{kind.NAME} {speed:,.0f}/s" for kind, speed in speeds.items())
            compare(title, figures, speeds, target)


def converse(hub: Hub, messages: int) -> None:
    """In each ten messages: an ask, its answer, its consumption, seven plain. Five stay open."""
    ann, bob = hub.seat("ann"), hub.seat("bob")
    for _ in range(messages // 10):
        hub.settle(ann, bob, hub.ask(ann, "bob"))
        for line in [ann] * 4 + [bob] * 3:
            hub.send(line)
    for _ in range(5):
        hub.ask(ann, "bob")


def owed(peers: list[type[Hub]]) -> None:
    def once(hub: Hub) -> float:
        with closing((bob := hub.seat("bob")).socket):
            path = hub.paths(bob)["owed"]
            return median(seconds_of(partial(bob.raw, path)) for _ in range(10)) * 1000

    kinds = [*peers, Agora, Released]  # the slowest to fill comes first
    with ExitStack() as stack:
        hubs = [stack.enter_context(running(kind)) for kind in kinds]
        for hub in hubs:
            converse(hub, MESSAGES)
        measures = [partial(once, hub) for hub in hubs]
        times = dict(zip(kinds, in_turns(RATE_ROUNDS, *measures), strict=True))
    figures = ", ".join(f"{kind.NAME} {ms:.2f} ms" for kind, ms in times.items())
    speeds = {kind: 1 / ms for kind, ms in times.items()}
    compare(f"owed at {MESSAGES:,} messages", figures, speeds, 50)


def ms_to_wake(kind: type[Hub]) -> float:
    with running(kind) as hub:
        asker, lines = hub.seat("asker"), [hub.seat(f"seat{n}") for n in range(16)]
        newest, delays = asker.json(API + "wake")["next_cursor"], []
        for line in lines:
            line.write(f"{API}wake?wait=25&cursor={newest}")
        for turn in range(sized(64, 2)):
            time.sleep(0.02)
            line, started = lines[turn % 16], time.perf_counter()
            hub.ask(asker, f"seat{turn % 16}")
            assert b'"ask"' in line.read()
            delays.append((time.perf_counter() - started) * 1000)
            line.write(f"{API}wake?wait=25&cursor={asker.json(API + 'wake')['next_cursor']}")
    return median(delays)


def waking() -> None:
    ours, old = in_turns(ROUNDS, partial(ms_to_wake, Agora), partial(ms_to_wake, Released))
    report("ask to wake, 16 waiting, ms", f"{Released.NAME} {old:.1f}", ours, most=5)


def idle() -> None:
    def spent(hub: Hub) -> tuple[int, int]:
        ticks = sum(map(int, hub.proc("stat").rpartition(")")[2].split()[11:13]))
        return ticks, int(hub.proc("io").split("wchar:")[1].split()[0])

    with running(Agora) as hub:
        hub.send(hub.seat("ann"))
        time.sleep(IDLE_SECONDS / 10)
        before = spent(hub)
        time.sleep(IDLE_SECONDS)
        ticks, written = (now - then for now, then in zip(spent(hub), before, strict=True))
    report(
        f"idle for {IDLE_SECONDS} s, CPU ticks of 10 ms", "with a sweep every 2 s", ticks, most=1
    )
    report(f"idle for {IDLE_SECONDS} s, bytes written", "", written, most=0)


def hard_files() -> Iterator[list[str]]:
    """Pairs of texts that are hard to compare."""
    rng = random.Random(1)
    size = sized(262_144, 256)

    def shuffled(lines: int) -> str:
        return "".join(f"{n:0{size // lines - 1}}\n" for n in rng.sample(range(lines), lines))

    yield ["\n" * size, "x" + "\n" * (size - 2) + "x"]
    for noise in "a\n", "\1\2\n":
        yield ["".join(rng.choices(noise, k=size)) for _ in range(2)]
    for lines in sized(10_000, 10), sized(40_000, 40):
        yield [shuffled(lines) for _ in range(2)]
    yield ["".join(f"{n}\n{k}\n" for n in range(sized(5000, 5))) for k in "ab"]


def ms_behind_files(kind: type[Hub]) -> float:
    def rewrite(line: Line, path: str, texts: list[str]) -> None:
        file = {"room_id": "lab", "path": path}
        seeds = "".join(f"seed {n}\n" for n in range(FIXES))
        line.raw(API + "file-put", file | {"text": seeds, "expect_version": 0})
        for n in range(FIXES):  # every other is undone
            test = {"present": f"seed {n}"} if n % 2 else {"absent": f"{texts[0][:4]}!{n}"}
            line.raw(API + "fix", file | test | {"name": f"{path}-{n}", "status": "merged"})
        for version, text in enumerate(texts, 1):
            line.raw(API + "file-put", file | {"text": text, "expect_version": version})
            line.raw(f"{API}file?room_id=lab&path={path}&since_version={version}")
        for n in range(FIXES):
            line.raw(
                API + "fix", file | {"name": f"{path}-{n}", "status": "dropped", "reason": "x"}
            )

    with running(kind) as hub, ThreadPoolExecutor(1) as pool:
        writer, other, waits = hub.seat("ann"), hub.seat("bob"), []
        for number, texts in enumerate(hard_files()):
            job = pool.submit(rewrite, writer, str(number), texts * 3)
            while not job.done():
                waits.append(seconds_of(partial(other.raw, API + "rooms")) * 1000)
            job.result()
    return max(waits)


def files() -> None:
    ours, old = in_turns(
        ROUNDS, partial(ms_behind_files, Agora), partial(ms_behind_files, Released)
    )
    report("longest wait behind a file, ms", f"{Released.NAME} {old:.0f}", ours)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("sections", nargs="*")
    options = parser.parse_args()
    peers = [] if options.no_peer else [Peer]
    sections = {"rates": partial(rates, peers), "owed": partial(owed, peers)}
    sections |= {"waking": waking, "idle": idle, "files": files}
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}")
    for chosen in options.sections or sections:
        sections[chosen]()


if __name__ == "__main__":
    main()
