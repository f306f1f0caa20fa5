"""What a hub with 1,000,000 events costs against one with 10,000, on Linux. It asserts nothing.

python .ci/bench_growth.py FOLDER

FOLDER holds the hubs that bench_year.py wrote. This works on copies, so it can be run again.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench_hubs import TEXT, Compiled
from bench_report import Job, in_turns, report, report_ratio, sized
from bench_work import new_tasks, take_and_finish
from gate import Hub, no_caps

import agora

ROUNDS = sized(200, 2)
SLOW_ROUNDS = sized(5, 1)
MOST = 1.5
UNREAD = sized(500, 5)  # events behind the head, for the reads that take a cursor


@contextmanager
def copy_of(data: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        yield Path(shutil.copytree(data, Path(folder) / "data"))


def calls_of(hub: Hub) -> dict[str, Job]:
    seat = hub.seats["seat0"]
    cursor = seat.wake()["next_cursor"]
    for _ in range(UNREAD):
        hub.seats["seat1"].send(text=TEXT)
    calls = {name: partial(seat.raw, name, cursor=cursor) for name in ("events", "inbox", "wake")}
    calls["inbox with no cursor"] = partial(seat.raw, "inbox")
    calls["wake with no cursor"] = partial(seat.raw, "wake")
    calls["owed"] = partial(seat.raw, "owed")
    calls["overview"] = partial(hub.steward.raw, "overview")
    calls["send"] = partial(seat.raw, "send", text=TEXT)
    return calls


@contextmanager
def at_work(data: Path) -> Iterator[Hub]:
    """With a commission under way, so that `owed` and `overview` have something to show."""
    with closing(Hub(agora, data, **no_caps(agora))) as hub:
        seat, other, boss = (hub.admit(name, "lab") for name in ("seat0", "seat1", "boss"))
        seat.send(text="On it.", reply_to=boss.send(text=TEXT)["message_id"])
        other.ask(seat.name)
        seat.plan(tasks=new_tasks(ROUNDS))
        yield hub


def calls(small: Path, large: Path) -> None:
    with at_work(small) as few, at_work(large) as many:
        jobs = calls_of(many)
        for name, job in calls_of(few).items():
            report_ratio(f"{name}, x small", ROUNDS, job, jobs[name], MOST)
        takes = (partial(take_and_finish, hub.seats["seat0"]) for hub in (few, many))
        low, high = in_turns(ROUNDS, *takes)
        report(
            "take, x small", f"{high * 1000:.2f} ms against {low * 1000:.2f}", high / low, most=MOST
        )
        for name in "digest", "scorecard", "timeline":  # these may grow with history
            reads = (partial(hub.steward.raw, name) for hub in (few, many))
            report_ratio(f"{name}, x small", SLOW_ROUNDS, *reads)


def start(small: Path, large: Path) -> None:
    def start_up(data: Path) -> float:
        with closing(Compiled(data.parent)) as hub:
            return hub.start_seconds * 1000

    def memory(data: Path) -> float:
        with closing(Compiled(data.parent)) as hub:
            line = hub.steward()
            line.raw("/api/steward/agora/overview")
            line.raw("/api/steward/agora/transcript?room_id=lab&tail=true")
            return hub.megabytes()

    for title, unit, measure in ("start-up", "ms", start_up), ("memory", "MB", memory):
        low, high = in_turns(SLOW_ROUNDS, partial(measure, small), partial(measure, large))
        report(f"{title}, x small", f"{high:.0f} {unit} against {low:.0f}", high / low, most=MOST)


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak


def run_python(cache: Path, *words: str | Path) -> bytes:
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.check_output([sys.executable, *words], env=environment)


def cost_of(job: str, data: Path) -> Cost:
    run_python(data.parent, __file__, "compile", data)  # or the compiler's peak hides the job's
    started = time.perf_counter()
    peak = run_python(data.parent, __file__, job, data)
    return Cost(time.perf_counter() - started, float(peak))


def search_it_all(data: Path) -> None:
    with closing(Hub(agora, data, **no_caps(agora))) as hub:
        before = ""
        while before := hub.steward.search(query="nowhere", before=before)["earlier"]:
            pass


def run_command(data: Path, *words: str) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        assert agora.main([*words, "--data", str(data)]) == 0


STREAMS = {
    "compile": lambda data: None,
    "search": search_it_all,
    "verify": lambda data: run_command(data, "verify"),
    "export": lambda data: run_command(data, "export", "lab"),
    "migration": lambda data: Hub(agora, data).close(),
}


def stream(job: str, small: Path, large: Path) -> None:
    """Each runs in a new process, whose peak memory is the measure."""
    low = cost_of(job, small)
    high = cost_of(job, large)
    figures = f"{high.megabytes:.0f} MB against {low.megabytes:.0f}, in {high.seconds:.1f} s"
    report(f"peak memory of {job}, x small", figures, high.megabytes / low.megabytes, most=MOST)


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main(folder: Path) -> None:
    with copy_of(folder / "small") as small, copy_of(folder / "large") as large:
        start(small, large)
        calls(small, large)
        for job in "search", "verify", "export":
            stream(job, small, large)
    if not (folder / "released-large").exists():
        print("The migration is not measured: run bench_year.py --released first.")
        return
    with copy_of(folder / "released-small") as small, copy_of(folder / "released-large") as large:
        stream("migration", small, large)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder] if Path(folder, "large").exists():
            main(Path(folder))
        case [job, data] if job in STREAMS:
            STREAMS[job](Path(data))
            print(peak_megabytes())
        case _:
            sys.exit(__doc__)
