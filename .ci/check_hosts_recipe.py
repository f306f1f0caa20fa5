"""The README's fleet that writes code, run from the README's own text with the real hosts."""

import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hosts import kill_turn_in, stage
from stand_in import Hang, Shell, Write

import agora
from test_agora import ROOT

__all__ = ["stage"]

GIT_SETTINGS = "[user]\nname = Ann\nemail = ann@example.org\n[init]\ndefaultBranch = main\n"
SEATS = ["ann", "bob", "cy"]
TESTS = "python -m pytest -q"
DOUBLE_TEST = "from double import double\n\ndef test_it():\n    assert double(3) == 6\n"
HALVES_TEST = "from half import HALF\n\ndef test_it():\n    assert HALF == 0.5\n"


class Recipe:
    """A repository, with all done that the README asks for before the fleet starts."""

    def __init__(self, stage):
        readme = (ROOT / "README.md").read_text("utf-8")
        section = readme.partition("\n## A fleet that writes code\n")[2].partition("\n## ")[0]
        blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```$", section)
        worktrees, fleet_file, self.role, merge_script, self.start = blocks
        self.stage = stage
        self.project = stage.work / "project"
        (stage.home / ".gitconfig").write_text(GIT_SETTINGS)
        stage.environment["PATH"] = f"{Path(sys.executable).parent}:{stage.environment['PATH']}"
        stage.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # for a quick start
        self.project.mkdir()
        (self.project / ".gitignore").write_text("__pycache__\n")
        (self.project / "test_nothing.py").write_text("def test_it():\n    pass\n")
        self.run("git init -q && git add -A && git commit -qm Begin")
        self.run(worktrees, "")
        for name, text in zip(
            ["code.ini", "role.md", "merge.sh"], [fleet_file, self.role, merge_script], strict=True
        ):
            assert f"`{name}`" in section
            (stage.work / name).write_text(text)

    def shell(self, command, folder, **variables):
        return subprocess.run(
            ["sh", "-c", command],
            cwd=self.stage.work / folder,
            env=self.stage.environment | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def run(self, command, folder="project"):
        done = self.shell(command, folder)
        assert done.returncode == 0, done
        return done.stdout

    def advice(self, start, task=""):
        """The command of the role that starts so."""
        return re.search(rf"`({start}.*?)`", self.role)[1].replace("NAME", task)

    def commit(self, task, change):
        begin = self.advice("git switch", task)
        self.run(f"{begin} && {change} && git add -A && git commit --allow-empty -m Work", "ann")

    def task_check(self, task):
        return self.shell("sh ../merge.sh", "ann", AGORA_TASK=task)

    def main(self):
        return self.run("git rev-parse main")


@pytest.fixture
def recipe(stage):
    return Recipe(stage)


class Coders:
    """The seats' scripts. ann and bob each write names.txt, cy's double is wrong at first, and bob
    is killed when it has committed the first of two halves."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.stage = recipe.stage
        self.both_have_branched = threading.Barrier(2, timeout=90)
        self.sent_back = {}  # task: the inbox that said so
        self.inherited = {}  # heir: what the role's command showed it
        self.tested = {}  # seat: what its own run of the tests printed

    def script(self, seat):
        inbox = yield "inbox", {}
        if seat == "ann":
            yield from self.lead()
        if not self.task_of(seat):
            yield "take", {}
        if task := self.task_of(seat):
            name = task["name"]
            yield Shell(self.recipe.advice("git switch", name))
            if task["sent_back"]:
                self.sent_back[name] = inbox
            work = {"double": self.double, "halves": self.halves}.get(name, self.names)
            yield from work(seat, task)
            yield "claim", {"name": name, "status": "done", "result": "Committed."}

    def task_of(self, seat):
        claims = self.stage.call(seat, "owed")["claims"]
        return next((claim for claim in claims if claim["status"] == "active"), None)

    def lead(self):
        board = self.stage.call("ann", "digest")["board"]
        owners = {"name-ann": "ann", "name-bob": "bob", "double": "cy", "halves": "bob"}
        if not any(board.values()):
            tasks = [{"name": n, "owner": owners[n], "next_step": "Write it."} for n in owners]
            tasks[-1]["after"] = ["name-ann", "name-bob"]
            yield "plan", {"tasks": tasks}
        elif len(board["done"]) == len(owners):
            yield "send", {"text": "All merged.", "answers": ["code#1"]}

    def commit(self, seat, path, text):
        yield Write(self.stage.work / seat / path, text)
        yield Shell(f"git add -A && git commit -m 'Write {path}'")

    def names(self, seat, task):
        if task["sent_back"]:
            yield Shell(self.recipe.advice("git merge"))
            yield from self.commit(seat, "names.txt", "ann\nbob\n")
        else:
            self.both_have_branched.wait()
            yield from self.commit(seat, "names.txt", f"{seat}\n")
        self.tested[seat] = yield Shell(TESTS)

    def double(self, seat, task):
        if not task["sent_back"]:
            yield from self.commit(seat, "test_double.py", DOUBLE_TEST)
        factor = 2 if task["sent_back"] else 33
        yield from self.commit(seat, "double.py", f"def double(x):\n    return {factor} * x\n")
        self.tested[seat] = yield Shell(TESTS)

    def halves(self, seat, task):
        if seat == "bob":
            yield from self.commit(seat, "half.py", "HALF = 0.5\n")
            yield "claim", {"name": "halves", "ttl_seconds": 2}
            kill_turn_in(self.stage.work / seat)
            raise Hang(0)
        yield "claim", {"name": "halves", "ttl_seconds": 600}
        self.inherited[seat] = yield Shell(self.recipe.advice("git log"))
        yield from self.commit(seat, "test_half.py", HALVES_TEST)


def test_the_fleet_merges_through_a_broken_test_a_conflict_and_a_killed_seat(stage, recipe):
    stage.need_codex_sandbox()
    coders = Coders(recipe)
    stage.script = coders.script
    agora._set_limits(stage.data, {"sweep_seconds": 1})
    words = shlex.split(recipe.start.removeprefix("python agora.py "))
    with stage.agora(*words, "--port", 0) as fleet:
        printed = fleet.stdout.read()
        print(printed)
        assert fleet.wait(30) == 0
    assert "ann, cy can read the steward's key" in printed
    assert "assert 99 == 6" in coders.sent_back.pop("double")
    (conflict,) = coders.sent_back.values()
    assert "Merge conflict in names.txt" in conflict
    (log,) = coders.inherited.values()
    assert "Write half.py" in log
    assert [seat for seat in sorted(coders.tested) if " passed" in coders.tested[seat]] == SEATS
    assert "'code#1' of ann: The check passed." in printed
    assert recipe.run("git show main:names.txt") == "ann\nbob\n"
    assert recipe.run("git status --short") == "" and "3 passed" in recipe.run(TESTS)


@pytest.mark.parametrize("work", ["no branch", "no commit", "no change"])
def test_an_empty_merge_is_refused(recipe, work):
    recipe.commit("before", "touch a")
    assert recipe.task_check("before").returncode == 0  # so main's own tip is a merge
    if work == "no commit":
        recipe.run(recipe.advice("git switch", "job"), "ann")
    elif work == "no change":
        recipe.commit("job", "true")
    main = recipe.main()
    done = recipe.task_check("job")
    assert done.returncode == 1 and "Commit your work" in done.stdout
    assert recipe.main() == main


def test_a_check_that_is_run_again_after_it_merged_passes_and_merges_nothing(recipe):
    for task in "job", "later":
        recipe.commit(task, f"touch {task}")
        assert recipe.task_check(task).returncode == 0
    main = recipe.main()
    assert recipe.task_check("job").returncode == 0
    assert recipe.main() == main


def test_a_check_that_was_cut_off_in_its_tests_merges_when_it_is_run_again(recipe):
    cut_off = "import os\nif os.path.exists('../cut'): os.kill(os.getppid(), 9)\n"
    recipe.commit("job", f"printf %s {shlex.quote(cut_off)} >conftest.py")
    (recipe.stage.work / "cut").touch()
    assert recipe.task_check("job").returncode != 0
    (recipe.stage.work / "cut").unlink()
    assert recipe.task_check("job").returncode == 0
    assert (recipe.project / "conftest.py").exists()


def test_a_task_with_any_name_is_told_a_branch_that_merges(recipe):
    task = '-n "it\'s" $(touch ../ran) *~1'
    branch = re.fullmatch(r"Commit your work to task/(\S+)\.\n", recipe.task_check(task).stdout)[1]
    recipe.commit(branch, "touch a")
    assert recipe.task_check(task).returncode == 0
    assert not (recipe.stage.work / "ran").exists()
