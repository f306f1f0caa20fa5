"""The README's fleet that writes code, run from the README's own text with the real hosts."""

import re
import subprocess
import sys
import threading
from pathlib import Path

from hosts import kill_turn_in, stage
from stand_in import Hang, Read, Shell, Write

import agora
from test_agora import ROOT, git_in, write_files

__all__ = ["stage"]

PROJECT = {
    "one.py": "ONE = 1\n",
    "test_one.py": "from one import ONE\n\ndef test_it():\n    assert ONE\n",
}
DOUBLE_TEST = "from double import double\n\ndef test_it():\n    assert double(3) == 6\n"
HALVES_TEST = "from half import HALF\n\ndef test_it():\n    assert HALF == 0.5\n"


def readme_fleet_file():
    blocks = re.findall(r"(?ms)^```ini\n(.*?)^```$", (ROOT / "README.md").read_text("utf-8"))
    return next(block for block in blocks if re.search("(?m)^repo =", block))


class Coders:
    """The seats' scripts. The first two each write names.txt, the third's double is wrong at first,
    and the second is killed when it has written the first of two halves."""

    def __init__(self, stage, fleet_file):
        self.stage = stage
        self.seats = re.findall(r"(?m)^\[seat (\w+)\]", fleet_file)
        self.room = re.search(r"(?m)^rooms = (\w+)", fleet_file)[1]
        self.check = re.search("(?m)^check = (.*)", fleet_file)[1]
        self.both_have_begun = threading.Barrier(2, timeout=90)
        self.sent_back = {}  # task: the inbox that said so
        self.read = {}  # task: what a seat found in its file
        self.tested = {}  # seat: what its own run of the check printed
        self.killed = None  # the seat

    def tree(self, seat):
        (tree,) = self.stage.home.glob(f".cache/agora/*/seat-{seat}")
        return tree

    def script(self, seat):
        inbox = yield "inbox", {}
        owed = self.stage.call(seat, "owed")
        if tasks := [row for row in owed["claims"] + owed["ready"] if "settle" in row]:
            name = tasks[0]["id"]
            yield "take", {}
            if tasks[0].get("verdicts"):
                self.sent_back[name] = inbox
            work = {"double": self.double, "halves": self.halves}.get(name, self.names)
            yield from work(seat, self.tree(seat), name in self.sent_back)
            self.tested[seat] = yield Shell(self.check)
            yield "claim", {"name": name, "status": "done", "result": "Written."}
        elif owed["from_operator"]:
            first, second, third = self.seats
            owners = {"name-1": first, "name-2": second, "double": third, "halves": second}
            plan = [{"name": name, "owner": owners[name], "next_step": "Write."} for name in owners]
            plan[-1]["after"] = ["name-1", "name-2"]
            yield "plan", {"tasks": plan}
        elif any("settle" in row for row in owed["commissions"]):
            yield "send", {"text": "All merged.", "answers": [f"{self.room}#1"]}

    def names(self, seat, tree, is_sent_back):
        if is_sent_back:
            self.read["names"] = yield Read(tree / "names.txt")
        else:
            self.both_have_begun.wait()
        yield Write(tree / "names.txt", "both\n" if is_sent_back else f"{seat}\n")

    def double(self, seat, tree, is_sent_back):
        if not is_sent_back:
            yield Write(tree / "test_double.py", DOUBLE_TEST)
        factor = 2 if is_sent_back else 33
        yield Write(tree / "double.py", f"def double(x):\n    return {factor} * x\n")

    def halves(self, seat, tree, is_sent_back):
        if not self.killed:
            self.killed = seat
            yield Write(tree / "half.py", "HALF = 0.5\n")
            yield "claim", {"name": "halves", "ttl_seconds": 2}
            kill_turn_in(tree)
            raise Hang(0)
        assert seat != self.killed
        yield "claim", {"name": "halves", "ttl_seconds": 600}
        self.read["halves"] = yield Read(tree / "half.py")
        yield Write(tree / "test_half.py", HALVES_TEST)


def test_the_fleet_merges_through_a_broken_test_a_conflict_and_a_killed_seat(stage):
    stage.need_codex_sandbox()
    fleet_file = readme_fleet_file()
    assert sorted(re.findall("(?m)^host = (.*)", fleet_file)) == ["claude", "codex", "gemini"]
    stage.environment["PATH"] = f"{Path(sys.executable).parent}:{stage.environment['PATH']}"
    stage.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # for a quick start
    write_files(stage.work, PROJECT | {"code.ini": fleet_file})
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]:
        git_in(stage.work, *words)
    coders = Coders(stage, fleet_file)
    stage.script = coders.script
    agora._set_limits(stage.data, {"sweep_seconds": 1})
    with stage.agora(
        "fleet", "code.ini", "--commission", "Add it.", "--until-done", "--port", 0
    ) as fleet:
        print(fleet.stdout.read())
        assert fleet.wait(30) == 0
    assert "assert 99 == 6" in coders.sent_back.pop("double")
    (conflict,) = coders.sent_back.values()
    assert "names.txt" in conflict and "<<<<<<<" in coders.read["names"]
    assert "HALF = 0.5" in coders.read["halves"]
    assert all(" passed" in coders.tested[seat] for seat in coders.seats), coders.tested
    assert git_in(stage.work, "status", "--short") == ""
    clone = stage.home / "clone"
    git_in(stage.work, "clone", "-q", "-b", f"agora/{coders.room}-1", ".", clone)
    printed = subprocess.check_output(coders.check, shell=True, cwd=clone, env=stage.environment)
    assert b"3 passed" in printed and (clone / "names.txt").read_text() == "both\n"
