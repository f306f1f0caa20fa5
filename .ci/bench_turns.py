"""What a commission costs in turns and in bytes read, beside 1.2.0 and beside the floor.

python .ci/bench_turns.py                  the three jobs, with 8 seats
python .ci/bench_turns.py --tiny           a check that the checkout delivers each job
python .ci/bench_turns.py --seats 2 16 --jobs plan --repeats 3 --keep DIR

Scripted seats (scripted_seat.py) work three jobs through the real `fleet`, as the host `claude`.
The script is the same for every version. Rates are lifted; no clock is changed, since no run waits
for one. A job that is not delivered whole ends the benchmark with an error.

The floor is the fewest turns in which the seats could do a job without running it one seat at a
time: one to begin, and one for each ballot, each correction, and each time that a seat must wait
for another's work. It comes from the job's shape alone. With N seats:

story   The lead opens a vote among V = min(7, N - 1) others, gives 6 chapters to W = min(6, V) of
        them, and asks R = min(3, V) for reviews, in three phases. It begins, and waits for the
        vote, the chapters and the reviews: 4 + V + W + R.
plan    40 tasks that any seat may take, in 5 rounds: 7 parts, then a merge that needs them all and
        that the next round needs. A round keeps min(7, N) seats busy. One of them comes straight
        from the plan or the last merge, and the others have waited. The lead begins, and waits for
        the last merge: 2 + 5 * (min(7, N) - 1).
short   The lead drafts a notice and asks the owner, who corrects it 4 times in the commission's
        thread, each time once the fleet is idle: 1 + 4.

A run can come in under the floor, where a wait ends before its seat's turn has, or where seats do
one after another what could have gone side by side. So read the seconds too.

Bytes are those of prompts and of tools' results, each counted once, apart from the text of the
job's own files. The server's instructions count as part of a conversation's first prompt. The tool
list is apart, since it comes with every request. A turn "wrote nothing" if the hub accepted no
write of it. A message "only acknowledges" if it only consumes or resolves, or replies to a
commission that another seat has taken.
"""

import argparse
import json
import os
import py_compile
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import scripted_seat as script
from scripted_seat import Bridge, Json

ROOT = Path(__file__).resolve().parent.parent
BASELINE = "6699745"  # 1.2.0
CHECKOUT = "checkout"
ROOM = "work"
ROLE = "Write, build, vote and review as you are asked. Lead a commission that falls to you."
SOURCES = ["prompt", "guide", "inbox", "digest", "participants"]
QUIET_SECONDS = 0.5  # with no turn for so long, the fleet is idle


class Size(NamedTuple):
    chapters: int = 6
    voters: int = 7
    reviews: int = 3
    rounds: int = 5
    width: int = 7
    corrections: int = 4


TINY = Size(chapters=2, voters=1, reviews=1, rounds=1, width=2, corrections=1)


class Job(NamedTuple):
    commission: str
    floor: int
    files: dict[str, str]  # as they must be at the end
    delivery: str  # what its text must hold
    corrections: tuple[str, ...] = ()


class Version(NamedTuple):
    name: str
    program: Path
    keys: list[str]  # more lines for [fleet]


class Failure(Exception):
    pass


# ---- The jobs ----


def story_job(seats: int, size: Size) -> Job:
    voters = min(size.voters, seats - 1)
    reviews = min(size.reviews, voters)
    commission = (
        f"Commission: a story of {size.chapters} chapters, as story.md. Let up to {size.voters} "
        f"seats vote on its premise and write it, and up to {size.reviews} review the draft."
    )
    numbers = range(1, size.chapters + 1)
    story = "".join(script.chapter_text(number, script.PREMISES[1]) for number in numbers)
    floor = 4 + voters + min(size.chapters, voters) + reviews
    return Job(commission, floor, {"story.md": story.replace("[flaw", "[mended", reviews)}, "story")


def plan_job(seats: int, size: Size) -> Job:
    commission = (
        f"Commission: a library, built in {size.rounds} rounds. Each has {size.width} parts, and "
        "a merge that the next round builds on. Deliver the last merge's checksum."
    )
    sums: dict[str, str] = {}
    for name, after in script.build_graph(size.rounds, size.width).items():
        sums[name] = script.checksum(name, [sums[each] for each in after])
    floor = 2 + size.rounds * (min(size.width, seats) - 1)
    files = {f"{name}.txt": text for name, text in sums.items()}
    return Job(commission, floor, files, sums[f"merge-{size.rounds}"])


def short_job(seats: int, size: Size) -> Job:
    count = size.corrections
    commission = f"Commission: a notice of {count} lines, as notice.md. Show me a draft first."
    corrections = [f"Replace `[draft {n}]` with `[final {n}]`." for n in range(1, count + 1)]
    corrections[-1] += " Then deliver it."
    files = {"notice.md": script.notice_text(count).replace("draft", "final")}
    return Job(commission, 1 + count, files, "notice", tuple(corrections))


JOBS = {"story": story_job, "plan": plan_job, "short": short_job}


# ---- Setting a fleet up ----


def source_of(version: str, name: str) -> bytes:
    if version == CHECKOUT:
        return (ROOT / name).read_bytes()
    return subprocess.check_output(["git", "show", f"{version}:{name}"], cwd=ROOT)


def copy_version(name: str, folder: Path, keys: list[str]) -> Version:
    folder.mkdir(parents=True)
    for file in "agora.py", "agora.json":
        (folder / file).write_bytes(source_of(name, file))
    program = folder / "agora.py"
    py_compile.compile(str(program), doraise=True)
    return Version(name, program, keys)


def agora(program: Path, *words: object) -> list[str]:
    return [sys.executable, str(program), *map(str, words)]


def write_host(folder: Path, words: list[str]) -> dict[str, str]:
    """Returns an environment in which `claude` is the scripted seat."""
    for name in "bin", "home", "records":
        (folder / name).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-I", "-S", script.__file__, "--records", str(folder / "records")]
    host = folder / "bin/claude"
    host.write_text(f'#!/bin/sh\nexec {shlex.join([*command, *words])} "$@"\n')
    host.chmod(0o700)
    path = f"{host.parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "HOME": str(folder / "home")}


def write_fleet_file(folder: Path, seats: int, keys: list[str]) -> Path:
    lines = ["[fleet]", f"rooms = {ROOM}", "consent = yes", "turns = 1000", "turns_per_hour = 1000"]
    lines += keys
    for number in range(seats):  # any seat may come to lead, and phases need a power
        lines += [f"[seat seat{number}]", "host = claude", f"dir = ./seat{number}"]
        lines += [f"role = {ROLE}", "powers = ruling"]
    (folder / "fleet.ini").write_text("\n".join(lines) + "\n")
    return folder / "fleet.ini"


def lift_rates(program: Path, data: Path) -> None:
    settings = json.loads(program.with_suffix(".json").read_text())
    for limits in settings["limits"], settings["collaboration"]["limits"]:
        limits |= {name: 100_000 for name in limits if "per_minute" in name}
    data.mkdir(0o700)
    (data / "agora.json").write_text(json.dumps(settings))


# ---- One run ----


@contextmanager
def running(command: list[str], log: Path, env: Json | None = None) -> Iterator[subprocess.Popen]:
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, env=env) as child:
        try:
            yield child
        finally:
            child.terminate()


class Run:
    def __init__(self, version: Version, job: Job, folder: Path, timeout: float) -> None:
        self.version = version
        self.job = job
        self.folder = folder
        self.data = folder / "data"
        self.log = folder / "fleet.log"
        self.deadline = time.monotonic() + timeout

    def fail(self, why: str) -> Failure:
        return Failure(f"{self.folder.name}: {why}\n{self.log.read_text()[-3000:]}")

    def wait_until(self, condition: Callable[[], object], child: subprocess.Popen) -> None:
        while True:
            has_ended = child.poll() is not None
            for fault in self.folder.glob("records/*.fault"):
                raise self.fail(f"a seat failed\n{fault.read_text()}")
            if condition():
                return
            if has_ended:
                raise self.fail(f"it ended early, with status {child.returncode}")
            if time.monotonic() > self.deadline:
                raise self.fail("it was not delivered in time")
            time.sleep(0.05)

    def as_owner(self) -> closing[Bridge]:
        seat_file = self.data / "seats/owner.json"
        return closing(Bridge(agora(self.version.program, "mcp", "--seat", seat_file)))

    def call(self, owner: Bridge, tool: str, **arguments: object) -> Json:
        text, is_refused = owner.use(tool, arguments)
        if is_refused:
            raise self.fail(f"the owner's {tool} {arguments} was refused: {text}")
        return dict(json.loads(text))

    def work(self, seats: int, words: list[str]) -> None:
        environment = write_host(self.folder, words)
        lift_rates(self.version.program, self.data)
        file = write_fleet_file(self.folder, seats, self.version.keys)
        command = agora(self.version.program, "fleet", file, "--until-done", "--port", 0)
        command += ["--data", str(self.data), "--commission", self.job.commission]
        with running(command, self.log, environment) as fleet:
            if self.job.corrections:
                self.correct(fleet)
            self.wait_until(lambda: fleet.poll() == 0, fleet)

    def correct(self, fleet: subprocess.Popen) -> None:
        self.wait_until(self.writes, fleet)
        thread_id = re.findall(rf"{ROOM}#\d+", self.log.read_text())[0]
        with self.as_owner() as owner:
            for number, text in enumerate(self.job.corrections, 1):
                self.wait_until(lambda n=number: self.writes() >= n and self.is_idle(owner), fleet)
                self.call(owner, "send", text=text, reply_to=thread_id)

    def writes(self) -> int:
        """Of files, in turns that have ended."""
        calls = (call for turn in self.turns() for call in turn["calls"])
        return sum(call["wrote"] and call["tool"].startswith("file") for call in calls)

    def is_idle(self, owner: Bridge) -> bool:
        last_line = self.log.stat().st_mtime  # the fleet prints one as each turn ends
        if time.time() - last_line < QUIET_SECONDS:
            return False
        seats = self.call(owner, "participants")["participants"]
        is_busy = any(seat.get("activity") == "working" for seat in seats)
        return not is_busy and self.log.stat().st_mtime == last_line

    def turns(self) -> list[Json]:
        """Each with what woke it, from the log that the driver keeps for its seat."""
        turns = []
        for file in self.folder.glob("records/*.turns"):
            log = (self.data / "seats" / f"{file.stem}.log").read_text()
            reasons = re.findall(r"(?m)^==== .* turn for (.*)", log)
            lines = file.read_text().split("\n")[:-1]
            if len(reasons) < len(lines):
                raise self.fail(f"{file.stem}'s log does not say what each turn was for")
            pairs = zip(lines, reasons, strict=False)
            turns += [json.loads(line) | {"woken": woken} for line, woken in pairs]
        return sorted(turns, key=lambda turn: turn["began"])

    def check(self) -> None:
        """Reads the job's files back from the hub, and compares the fleet's count of turns."""
        printed = self.log.read_text()
        if not re.search(rf"(?s)delivered {ROOM}#\d+:.*{self.job.delivery}", printed):
            raise self.fail("the delivery is not the job's")
        if re.findall(r"Spent in all: (\d+) turn", printed) != [str(len(self.turns()))]:
            raise self.fail(f"the fleet did not count the {len(self.turns())} turns that ended")
        log = self.folder / "hub.log"
        serve = agora(self.version.program, "serve", "--data", self.data, "--port", 0)
        with running(script.from_bytecode(serve), log) as hub:
            self.wait_until(lambda: "http://" in log.read_text(), hub)
            with self.as_owner() as owner:
                for path, text in self.job.files.items():
                    if self.call(owner, "file", path=path).get("text") != text:
                        raise self.fail(f"{path} is not as it should be")


# ---- The figures ----


class Figures(NamedTuple):
    """Summed over the repeats of one case."""

    version: str
    job: str
    seats: int
    floor: int
    runs: list[list[Json]]
    seconds: float

    def turns(self) -> list[Json]:
        return [turn for run in self.runs for turn in run]

    def read(self) -> Counter[str]:
        read: Counter[str] = Counter()
        for turn in self.turns():
            read.update(turn["read"])
        del read["work"]
        return read

    def mean(self, total: float) -> float:
        return total / len(self.runs)

    def label(self) -> str:
        return f"{self.job:6}{self.seats:5}  {self.version:9}"


LABEL = f"{'job':6}{'seats':>5}  {'version':9}"
HEADINGS = ["turns", "range", "floor", "/floor", "no write", "ack only", "ack msgs", "KB", "secs"]


def columns(label: str, cells: list[str]) -> str:
    return label + "".join(f"{cell:>9}" for cell in cells)


def writes_of(turn: Json) -> list[Json]:
    return [call for call in turn["calls"] if call["wrote"]]


def only_acknowledged(turn: Json) -> bool:
    return bool(writes_of(turn)) and all(call.get("acknowledges") for call in writes_of(turn))


def summary_line(case: Figures) -> str:
    turns = case.turns()
    counts = [len(run) for run in case.runs]
    writes = [call for turn in turns for call in writes_of(turn)]
    messages = [call for call in writes if call["tool"] in ("send", "vote-open")]
    cells = [f"{case.mean(len(turns)):.1f}", f"{min(counts)}-{max(counts)}", str(case.floor)]
    cells += [
        f"{case.mean(len(turns)) / case.floor:.2f}",
        f"{sum(not writes_of(turn) for turn in turns) / len(turns):.0%}",
        f"{sum(map(only_acknowledged, turns)) / len(turns):.0%}",
        f"{sum(bool(call.get('acknowledges')) for call in messages) / len(messages):.0%}",
        f"{case.mean(case.read().total()) / 1000:.1f}",
        f"{case.mean(case.seconds):.1f}",
    ]
    return columns(case.label(), cells)


def bytes_line(case: Figures) -> str:
    read = case.read()
    amounts = [read.pop(source, 0) for source in SOURCES]
    cells = [f"{case.mean(amount) / 1000:.1f}" for amount in [*amounts, read.total()]]
    cells.append(f"{case.turns()[0]['tools'] / 1000:.1f}")
    most = ", ".join(f"{tool} {case.mean(n) / 1000:.1f}" for tool, n in read.most_common(4))
    return f"{columns(case.label(), cells)}  {most}"


def reasons_line(case: Figures) -> str:
    woken = Counter(turn["woken"] for turn in case.turns())
    empty = Counter(turn["woken"] for turn in case.turns() if not writes_of(turn))
    parts = (
        f"{reason} {case.mean(count):.3g} ({case.mean(empty[reason]):.3g})"
        for reason, count in woken.most_common()
    )
    return f"{case.label()} {'; '.join(parts)}"


def print_details(cases: list[Figures]) -> None:
    print("\nKB read, by source; `tools` is the list that comes with each request")
    print(columns(LABEL, [*(source[:8] for source in SOURCES), "other", "tools"]), " most of other")
    print(*map(bytes_line, cases), sep="\n")
    print("\nTurns by what woke them (and those that wrote nothing)")
    print(*map(reasons_line, cases), sep="\n")
    baselines = {(case.job, case.seats): case for case in cases if case.version == BASELINE}
    if others := [case for case in cases if case.version != BASELINE and baselines]:
        print(f"\nAs a share of {BASELINE}", columns(LABEL, ["turns", "bytes"]), sep="\n")
    for case in others:
        old = baselines[case.job, case.seats]
        shares = len(case.turns()) / len(old.turns()), case.read().total() / old.read().total()
        print(columns(case.label(), [f"{share:.2f}" for share in shares]))


def write_transcript(turns: list[Json], path: Path) -> None:
    with path.open("w") as out:
        for turn in turns:
            print(f"==== {turn['seat']}, for {turn['woken']}\n{turn['prompt']}", file=out)
            for call in turn["calls"]:
                arguments = json.dumps(call["arguments"])[:300]
                print(f"> {call['tool']} {arguments}\n{call['result']}\n", file=out)


# ---- The command ----


def measure(
    version: Version, name: str, seats: int, folder: Path, options: argparse.Namespace
) -> Figures:
    job = JOBS[name](seats, TINY if options.tiny else Size())
    runs, seconds = [], 0.0
    for seed in range(options.repeats):
        place = folder / f"{name}-{seats}-{version.program.parent.name}-{seed}"
        run = Run(version, job, place, options.timeout)
        began = time.monotonic()
        try:
            run.work(seats, ["--seed", str(seed), "--work", str(options.work)])
        finally:
            write_transcript(run.turns(), place / "transcript.txt")
        seconds += time.monotonic() - began
        run.check()
        runs.append(run.turns())
    return Figures(version.name, name, seats, job.floor, runs, seconds)


def read_arguments() -> argparse.Namespace:
    form = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=form)
    add = parser.add_argument
    add("--seats", type=int, nargs="+", help="by default 8")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--versions", nargs="+", help=f"commits, or `{CHECKOUT}`; by default {BASELINE} and that")
    add("--repeats", type=int, default=1, help="runs of each case; the figures are their means")
    add("--work", type=float, help="a task's mean seconds; by default 0.8")
    add("--no-lead", action="store_true", help="leave `lead` out of the fleet file")
    add("--all-tools", action="store_true", help="leave `tools = core` out of it")
    add("--tiny", action="store_true", help="the checkout alone: small jobs, 2 seats, instant work")
    add("--timeout", type=float, default=120, help="seconds for one run")
    add("--keep", type=Path, help="a new directory, for each run's data and transcript.txt")
    options = parser.parse_args()
    options.seats = options.seats or ([2] if options.tiny else [8])
    options.versions = options.versions or ([CHECKOUT] if options.tiny else [BASELINE, CHECKOUT])
    if options.work is None:
        options.work = 0 if options.tiny else 0.8
    if min(options.seats) < 2 or options.repeats < 1:
        parser.error("it takes at least 2 seats and 1 repeat")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists")
    return options


def compare(folder: Path, options: argparse.Namespace) -> None:
    keys = ["lead = seat0"] * (not options.no_lead) + ["tools = core"] * (not options.all_tools)
    versions = [
        copy_version(name, folder / re.sub(r"\W", "_", name), keys) for name in options.versions
    ]
    print(", ".join(keys) or "no `lead`, all tools")
    print("\n" + columns(LABEL, HEADINGS), flush=True)
    cases = []
    for job, seats, version in product(options.jobs, options.seats, versions):
        cases.append(measure(version, job, seats, folder, options))
        print(summary_line(cases[-1]), flush=True)
    print_details(cases)


def main() -> None:
    options = read_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            compare((options.keep or Path(scratch)).absolute(), options)
        except Failure as failure:
            sys.exit(f"FAILED {failure}")


if __name__ == "__main__":
    main()
