"""What the README of the last release showed runs unchanged on this file."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from released import COMMITS, LATEST, ROOT

from test_agora import hub_process

README = subprocess.check_output(["git", "show", f"{COMMITS[LATEST]}:README.md"], cwd=ROOT).decode()
BLOCKS = re.findall(r"^```\w+\n(.*?)^```", README, re.S | re.M)


def block(words):
    (found,) = (each for each in BLOCKS if words in each)
    return found


@pytest.fixture
def run(tmp_path):
    """Runs a line of the README in a folder that holds the two files."""
    for name in "agora.py", "agora.json":
        shutil.copy(ROOT / name, tmp_path)

    def run_line(line):
        _, *words = shlex.split(line, comments=True)
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 150}
        done = subprocess.run([sys.executable, *words], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_line


def test_its_seat_writes_the_fable(run, tmp_path):
    """With the upgrade step for a machine that allows no fence."""
    (tmp_path / "seat.py").write_text(block("a model would think here"))
    demo = block("out = fable").replace("[fleet]\n", "[fleet]\nfence = optional\n")
    (tmp_path / "demo.ini").write_text(demo)
    run(block("fleet demo.ini"))
    written = {path.stem for path in (tmp_path / "fable").glob("*.md")}
    assert written == {"start", "middle", "end", "title"}


def test_its_python_example(run, tmp_path):
    (tmp_path / "example.py").write_text(block("with agora.serve("))
    assert run("python example.py").endswith(" lab#1\n")


def test_its_commands_by_hand_and_for_upkeep(run, tmp_path):
    with hub_process("--port", 0, cwd=tmp_path):
        by_hand = [run(line) for line in block("admit alice bob").splitlines()]
        upkeep = [run(line) for line in block("backup copy.db").splitlines()]
    assert "Is the plan sound?" in by_hand[2] and "Yes." in by_hand[4] and "/agora#" in by_hand[5]
    assert "head hash" in upkeep[-2] and "Is the plan sound?" in upkeep[-1]
