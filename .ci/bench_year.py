"""A year of a 16-seat fleet, through the gate on the injected clock. It leaves hubs to measure.

python .ci/bench_year.py FOLDER [--released] [--events N]

It writes FOLDER/large, with 1,000,000 events, and FOLDER/small, with 10,000 at the same pace. With
--released, the last release writes FOLDER/released-large and FOLDER/released-small instead. Give it
a folder on tmpfs, with 5 GB free. Rates and the caps on the log are lifted; all clocks are default.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import ModuleType

from bench_report import report, sized
from gate import OPERATOR, Caller, Hub, no_caps
from released import load_released

import agora

DAY = 86_400
SMALL = sized(10_000, 100)
LARGE = sized(1_000_000, 5000)
SECONDS_PER_EVENT = sized(365, 32) * DAY / LARGE  # a month has each kind of upkeep
NAMES = [f"seat{n}" for n in range(15)]
WORDS = (
    "the second chapter still contradicts timeline of first draft and its plot needs work".split()
)


class Fleet:
    """Works one commission after another, and now and then loses a seat for a while."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.random = random.Random(1)
        self.seats = hub.open_room("lab", *NAMES)
        self.boss = hub.admit(OPERATOR, "lab")
        self.backup: subprocess.Popen[bytes] | None = None
        self.backup_file = hub.data.with_suffix(".backup")
        self.counts: Counter[str] = Counter()

    def events(self) -> int:
        return self.hub.steward.overview()["capacity"]["events"]["used"]

    def text(self, words: int = 30) -> str:
        return " ".join(self.random.choices(WORDS, k=words))

    def work_a_commission(self) -> None:
        self.counts["commissions"] += 1
        lead, *others = self.random.sample(self.seats, 9)
        thread = self.boss.send(text=self.text())["message_id"]
        lead.send(text="On it.", reply_to=thread)
        self.vote(lead, others[:3])
        names = [f"job{self.counts['commissions']}-{n}" for n in range(len(others))]
        tasks = [{"name": name, "next_step": self.text(10)} for name in names]
        tasks[-1]["after"] = names[:-1]
        lead.plan(tasks=tasks)
        if self.counts["commissions"] % 20 == 0:
            self.drop_a_task(others[-1])
        for seat in others:
            self.do_a_task(seat, lead)
        lead.send(text=self.text(), data={"answers": [thread]})
        self.boss.send(data={"resolves": [thread]})

    def vote(self, chair: Caller, voters: list[Caller]) -> None:
        poll = {"topic": self.text(8), "options": ["This", "That"]}
        vote_id = chair.vote_open(**poll, voters=[voter.name for voter in voters])["vote_id"]
        for voter in voters:
            voter.ballot(vote_id=vote_id, choice="1")
        chair.send(data={"consumes": [vote_id], "resolves": [vote_id]})

    def drop_a_task(self, seat: Caller) -> None:
        self.counts["dropped tasks"] += 1
        seat.take()
        self.hub.wait(agora._Limits().claim_ttl_seconds + 1, step=300)

    def do_a_task(self, seat: Caller, lead: Caller) -> None:
        name = seat.take()["key"].removeprefix("claim:")
        for _ in range(10):
            seat.raw("send", text=self.text())
        if name.endswith(("0", "4")):
            answer = lead.send(text=self.text(), data={"answers": [seat.ask(lead.name)]})
            seat.send(data={"consumes": [answer["message_id"]], "resolves": [answer["thread_id"]]})
            seat.file_put(path=f"{name}.md", text=self.text(300), expect_version=0)
        seat.claim(name=name, status="done", result=self.text(10))
        self.hub.clock.advance(60)

    def renew_leases(self, week: int) -> None:
        """Every fourth week the steward is late, and all leases end."""
        if week % 4 == 0:
            self.hub.wait(2 * DAY, step=3600)
            assert not self.hub.steward.overview()["capacity"]["active_leases"]["used"]
            self.counts["lease ends"] += 1
        for name in self.hub.seats:
            self.hub.steward.extend(fellow_id=name)

    def start_backup(self) -> None:
        """With the command, beside the running hub. It verifies its copy."""
        self.finish_backup()
        program = [sys.executable, self.hub.module.__file__]
        command = [*program, "backup", self.backup_file, "--data", self.hub.data]
        self.backup = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.counts["backups"] += 1

    def finish_backup(self) -> None:
        if self.backup:
            assert self.backup.wait() == 0
            self.backup_file.unlink()

    def run(self, events: int) -> None:
        clock = self.hub.clock
        began = clock.now
        renewed = began
        while self.events() < events:
            self.work_a_commission()
            self.hub.wait(began + self.events() * SECONDS_PER_EVENT - clock.now, step=3600)
            if clock.now > renewed + 6 * DAY:
                self.counts["restarts"] += 1
                self.hub.restart()
                self.renew_leases(self.counts["restarts"])
                renewed = clock.now
            if clock.now > began + 30 * DAY * (self.counts["backups"] + 1):
                self.start_backup()
        self.finish_backup()
        self.counts["days"] = round((clock.now - began) / DAY)
        self.hub.steward.extend()

    def check_nothing_is_left(self) -> None:
        needs = self.hub.steward.overview()["attention"]
        assert not needs, needs
        assert not self.hub.steward.digest()["claims"]
        assert not any(seat.owed()["count"] for seat in self.hub.seats.values())


def simulate(module: ModuleType, data: Path, events: int) -> None:
    """It ends at about the present, so that a hub on the real clock can go on from there."""
    started = time.perf_counter()
    start = time.time() - events * SECONDS_PER_EVENT
    with closing(Hub(module, data, start, **no_caps(module))) as hub:
        fleet = Fleet(hub)
        fleet.run(events)
        fleet.check_nothing_is_left()
        written = fleet.events()
    counts = ", ".join(f"{number:,} {name}" for name, number in fleet.counts.items())
    report(
        f"{data.name}: seconds to write",
        f"{written:,} events, {counts}",
        time.perf_counter() - started,
    )
    size = (data / "agora.db").stat().st_size / 2**20
    report(
        f"{data.name}: MB for 100,000 events", f"{size:,.0f} MB in all", size / written * 100_000
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--released", action="store_true")
    parser.add_argument("--events", type=int, default=LARGE)
    options = parser.parse_args()
    prefix = "released-" if options.released else ""
    sizes = {
        options.folder / f"{prefix}small": SMALL,
        options.folder / f"{prefix}large": options.events,
    }
    if any(data.exists() for data in sizes):
        parser.error(f"{options.folder} holds such hubs already; name another folder")
    with tempfile.TemporaryDirectory() as scratch:
        module = load_released(Path(scratch)) if options.released else agora
        for data, events in sizes.items():
            simulate(module, data, events)


if __name__ == "__main__":
    main()
