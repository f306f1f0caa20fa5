"""What it costs to prepare and record a turn, in a large repository, as its history grows.

Run `python .ci/bench_repo.py`, or add --tiny to see that it works.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))
import agora

FLEET_FILE = """\
[fleet]
rooms = lab
consent = yes
turns = 1
fence = optional
repo = repo
check = true
[seat ann]
command = true
"""
EDITS = 10  # files changed in each turn


def path_of(number):
    return f"src/part{number % 100}/file{number}.txt"


def make_repository(repo, files, commits):
    """The first commit adds every file, and each later one changes one."""
    stream = []
    for commit in range(commits):
        stream += ["commit refs/heads/main", f"committer Ann <ann@example.org> {commit} +0000"]
        stream += ["data 4", "Work"]
        for number in [commit % files] if commit else range(files):
            text = f"File {number}, as of commit {commit}.\n" * 50
            stream += [f"M 100644 inline {path_of(number)}", f"data {len(text)}", text]
    subprocess.run(["git", "init", "-q", "-b", "main", repo], check=True)
    command = ["git", "-C", repo, "fast-import", "--quiet"]
    subprocess.run(command, input="\n".join(stream), text=True, check=True)


def turns_in(folder, resources):
    """Yields the seconds that each turn's preparing and recording took, against a running hub."""
    data = folder / "data"
    (folder / "fleet.ini").write_text(FLEET_FILE)
    plan = agora._read_fleet_file(folder / "fleet.ini", data)
    resources.enter_context(agora.serve(data, port=0))
    clients = {}
    for name in "ann", "owner":
        seat_file = agora._admit_seat(data, name, ["lab"], operator=name == "owner", consent=True)
        clients[name] = resources.enter_context(agora.Client(seat_file))
        clients[name].call("join", room_id="lab")
    clients["owner"].call("send", room_id="lab", text="Improve it.", data={"lead": "ann"})
    ann = clients["ann"]
    ann.call("plan", tasks=[{"name": "job", "next_step": "Edit.", "owner": "ann"}])
    ann.call("take")
    herald = resources.enter_context(closing(agora._Herald([], folder, is_fleet=False)))
    workshop = agora._GitWorkshop(plan, herald)
    workshop.vet_commission(expect_failure=False)
    setup = workshop.seat_setup(plan.seats[0].setup)
    escort = agora._TreeEscort(workshop, "ann")
    for turn in range(100):
        owed = ann.call("owed")
        began = time.perf_counter()
        escort.before_turn(setup, owed)
        for number in range(EDITS):
            (setup.directory / path_of(turn * EDITS + number)).write_text(f"Turn {turn}\n")
        assert escort.after_turn()
        yield time.perf_counter() - began


def measure(tiny: bool) -> dict[str, str]:
    files, commits, turns = (100, 10, 2) if tiny else (10_000, 1_000, 11)
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        resources.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(scratch / "cache")))
        runs = []
        for history in commits, 10 * commits:
            make_repository(scratch / str(history) / "repo", files, history)
            runs.append(turns_in(scratch / str(history), resources))
        # The two take turns, so that both meet the same load.
        first, *later = ([next(run) for run in runs] for _ in range(turns + 1))
    short, long = map(statistics.median, zip(*later, strict=True))
    return {
        f"To prepare and record a turn: {files:,} files, {commits:,} commits": f"{short:.2f} s",
        "The same with ten times the history": f"{long / short:.2f} times that",
        "A seat's first turn, which writes every file": f"{first[0]:.2f} s",
    }


if __name__ == "__main__":
    for label, figure in measure("--tiny" in sys.argv).items():
        print(f"{label}: {figure}")
