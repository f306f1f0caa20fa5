"""Follows the README, in order and word for word, in a scratch home, as a new user would.

A block or a command that this file neither runs nor lists as skipped fails the check.
"""

import configparser
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest

import agora
from test_agora import ROOT, fetch, git_in, hub_process, until, write_files

README = (ROOT / "README.md").read_text("utf-8")
AGORA = r"python3? ((\S*/)?agora\.py|-m agora)"
STARTS_A_HUB = rf"{AGORA}( serve)?( --(?!help|version).*)?"
IS_RUN = rf"({AGORA}|install|python3 -m compileall)( .*)?"
FENCE = "optional" if agora._why_no_fence() else "required"  # as the README advises
# What is not run, and why.
SKIPPED = {
    r"python -m venv \.venv .*": "it is the test suite, and .ci/run runs this very line",
    rf"{AGORA} (drive|attach) .*--host .*": "it needs a model; check_hosts.py has a stand-in",
    r"sudo (useradd|systemctl) .*": "it would change this machine; the unit is checked instead",
}
# What is changed in a command before it is judged and run, and why.
REPLACED = {
    r" drive (?=.* -- )": (f" drive --once --fence {FENCE} ", "it would never end"),
    r"^sudo (?=install |python3 )": ("", "the check has one user"),
    r"(?<= )/(opt|var)/": (r"\1/", "the service's folders are moved into the scratch folder"),
}
HOSTS = ["claude", "codex", "gemini"]
FABLE = ["end.md", "middle.md", "start.md", "title.md"]
PROJECT = {
    "one.py": "ONE = 1\n",
    "test_one.py": "import one\n\ndef test_it():\n    assert one.ONE\n",
}
# Stands in for the models of the fleet that writes code. check_hosts_repo.py runs the real hosts.
CODER = """
import os, pathlib, sys
sys.path.append({folder!r})
import agora
call = agora.Client(os.environ["AGORA_SEAT"]).call
owed = call("owed")
if owed["from_operator"]:
    call("plan", tasks=[{{"name": "flag", "next_step": "Add it."}}])
elif name := call("take").get("name"):
    pathlib.Path("flag.py").write_text("JSON = True")
    call("claim", name=name, status="done")
for job in owed["commissions"]:
    if "settle" in job:
        call("send", **job["settle"]["fields"] | {{"text": "It is added."}})
"""


class Block(NamedTuple):
    language: str
    text: str
    file_name: str  # the last that the README quotes since the block before


def blocks_of(markdown):
    found = re.finditer(r"^( *)```(\w*)\n(.*?)^\1```$", markdown, re.MULTILINE | re.DOTALL)
    blocks = []
    for fence in found:
        prose = markdown[: fence.start()].rpartition("```")[2]
        names = re.findall(r"`\S*?([\w-]+\.(?:ini|json|service|py))`", prose)
        blocks.append(Block(fence[2], textwrap.dedent(fence[3]), "".join(names[-1:])))
    assert 2 * len(blocks) == len(re.findall(r"^ *(?:```|~~~)", markdown, re.MULTILINE))
    return blocks


def commands_of(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    commands = [re.sub(r"(^|\s+)# .*", "", line).strip() for line in lines]
    return [command for command in commands if command]


class Terminal:
    """In a folder with the two files or, given an `installed` command, in an empty one. Its hubs
    take a free port, so that no other hub is ever called."""

    def __init__(self, home, resources, installed=None):
        self.home = home
        self.folder = home / "agora"
        self.project = home / "project"
        self.resources = resources
        self.installed = installed
        self.printed = ""
        write_files(self.folder, {"my-agent": "#!/bin/sh\ncat\n"})
        (self.folder / "my-agent").chmod(0o755)
        for name in () if installed else ("agora.py", "agora.json"):
            shutil.copy(ROOT / name, self.folder)
        hosts = home / "bin"
        hosts.mkdir()
        for name in HOSTS:  # to be found, and never to reach a model
            (hosts / name).symlink_to(shutil.which("false"))
        python = Path(installed or sys.executable).parent
        self.environment = {"HOME": str(home), "PATH": f"{hosts}:{python}:{os.defpath}"}
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # for a quick start
        self.options = {"cwd": self.folder, "env": self.environment}

    def as_typed(self, command):
        return command.replace("python agora.py", "agora") if self.installed else command

    def run(self, command, status=0):
        words = "bash", "-eo", "pipefail", "-c", self.as_typed(command)
        done = subprocess.run(words, input=b"", capture_output=True, timeout=120, **self.options)
        printed = (done.stdout + done.stderr).decode()
        assert done.returncode == status, f"{command}\n{printed}"
        self.printed += printed
        return printed

    def start_hub(self, command):
        words = shlex.split(re.sub(r" --port \d+", "", self.as_typed(command)))
        return self.resources.enter_context(hub_process("--port", 0, program=words, **self.options))

    def type(self, command):
        for pattern, (replacement, _) in REPLACED.items():
            command = re.sub(pattern, replacement, command)
        if any(re.fullmatch(pattern, command) for pattern in SKIPPED):
            return
        assert re.fullmatch(IS_RUN, command), f"neither run nor listed as skipped: {command}"
        assert not re.search(r"[ =>]/", command), f"it would leave the scratch folder: {command}"
        if re.fullmatch(STARTS_A_HUB, command):
            self.start_hub(command)
        elif "code.ini" in command:
            self.run_coders(command)
        elif not (self.installed and "opt/agora" in command):  # which is for the two files
            self.run(command)

    def make_project(self, fleet_file):
        fleet_file = fleet_file.replace("[fleet]", f"[fleet]\nfence = {FENCE}")
        coder = CODER.format(folder=str(self.folder))
        write_files(self.project, PROJECT | {"code.ini": fleet_file})
        write_files(self.home / "tools", {"coder.py": coder})
        for words in ["init", "-q"], ["add", *PROJECT], ["commit", "-qm", "Begin"]:
            git_in(self.project, *words)

    def run_coders(self, command):
        """The file as it is written is tried, and then run with a script in place of each host."""
        self.run(f"{command} --check")
        file = self.project / "code.ini"
        file.write_text(re.sub("host = .*", "command = python ~/tools/coder.py", file.read_text()))
        self.run(command)

    def check_unit(self, block):
        """systemd finds no fault in it, and its ExecStart serves, with its paths moved here."""
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string(block.text)
        start = unit["Service"]["ExecStart"]
        if shutil.which("systemd-analyze"):
            moved = block.text.replace(start.split()[0], sys.executable)
            (self.folder / block.file_name).write_text(moved)
            assert not self.run(f"systemd-analyze verify ./{block.file_name}")
        self.type(start.replace(start.split()[0], "python3"))

    def follow(self, block):
        if block.language == "sh":
            for command in commands_of(block):
                self.type(command)
        elif block.file_name in ("seat.py", "demo.ini"):
            (self.folder / block.file_name).write_text(block.text)
        elif block.file_name == "code.ini":
            self.make_project(block.text)
        elif block.language == "python":
            self.run(shlex.join(["python", "-c", block.text]))
        else:
            assert block.file_name.endswith(".service"), f"neither run nor skipped: {block}"
            self.check_unit(block)

    def title(self):
        return (self.folder / "fable/title.md").read_text()


def follow_the_readme(terminal):
    for block in blocks_of(README):
        terminal.follow(block)
    assert re.search(r"(?s)The check failed.*The check passed.*ann delivered", terminal.printed)
    assert sorted(os.listdir(terminal.folder / "fable")) == FABLE
    assert terminal.title() == "A Fable, draft 3\n"  # sent back by the check, and by the owner
    assert git_in(terminal.project, "diff", "--name-only", "HEAD", "agora/code-1") == "flag.py"
    assert git_in(terminal.project, "status", "--short") == "?? code.ini"
    for words in "  | Is the plan sound?", "  | Yes.", "head hash", " lab#1\n":
        assert words in terminal.printed


@pytest.fixture
def terminal(tmp_path):
    with ExitStack() as resources:
        yield Terminal(tmp_path, resources)


def test_every_block_runs_or_is_listed_as_skipped(terminal):
    follow_the_readme(terminal)


@pytest.mark.parametrize(
    "block", ["```sh\nmake it\n```", "```sh\npython agora.py sned\n```", "```ruby\nputs 1\n```"]
)
def test_a_block_that_is_unknown_or_broken_fails(terminal, block):
    with pytest.raises(AssertionError):
        terminal.follow(*blocks_of(block))


def test_the_user_that_the_service_names_is_created():
    (user,) = re.findall(r"^ *User=(\w+)$", README, re.MULTILINE)
    assert re.search(rf"useradd .*\b{user}\b", README)


# ---- The owner's table of commands, on the demo ----

DEMO, DEMO_AGAIN = re.findall(r"(?m)^python agora.py fleet demo.ini .*", README)


def owners_commands(purpose):
    (row,) = re.findall(rf"(?m)^\| {purpose}.*", README)
    return [f"python agora.py {each} --data demo-data" for each in re.findall("`(.*?)`", row)]


@pytest.fixture
def demo(terminal):
    for block in blocks_of(README):
        if block.file_name in ("seat.py", "demo.ini") and block.language != "sh":
            terminal.follow(block)
    return terminal


def test_the_demo_goes_on_after_a_pause_and_a_correction_and_its_page_comes_back(demo):
    pause, resume = owners_commands("Stop all turns")
    overview = "python agora.py overview --json --data demo-data"
    with subprocess.Popen(shlex.split(DEMO), stdout=subprocess.PIPE, **demo.options) as fleet:
        try:
            link = fleet.stdout.readline().decode().split()[-1]
            until(lambda: re.search(r'"under_way": [1-9]', demo.run(overview)))
            demo.run(pause)
            assert any(b"paused" in line and b": turn " in line for line in fleet.stdout)
            demo.run(resume)
            assert fleet.wait(120) == 0
        finally:
            fleet.kill()
    assert sorted(os.listdir(demo.folder / "fable")) == FABLE
    demo.run(*owners_commands("Correct"))
    assert re.search(r"(?s): turn .*The check passed.*ann delivered", demo.run(DEMO_AGAIN))
    serve, owner_link = owners_commands("See the page")
    hub = demo.start_hub(serve)
    assert link.startswith(hub.url) and demo.run(owner_link).startswith(hub.url)
    assert fetch(hub.port, "GET", "/agora")[0] == 200


def test_work_that_waits_for_the_owner_is_accepted_or_cancelled(demo):
    for name, old, new in ("demo.ini", "title.md", "none.md"), ("seat.py", "sleep(3)", "sleep(0)"):
        (demo.folder / name).write_text((demo.folder / name).read_text().replace(old, new))
    assert "halted" in demo.run(DEMO, status=3)
    shutil.copytree(demo.folder / "demo-data", demo.home / "as-halted")
    demo.run(*owners_commands("Accept"))
    assert "The fable is written." in demo.run(DEMO_AGAIN)
    shutil.rmtree(demo.folder / "demo-data")
    (demo.home / "as-halted").rename(demo.folder / "demo-data")
    demo.run(*owners_commands("Cancel"))
    assert "story#1 was cancelled" in demo.run(DEMO_AGAIN, status=3)


# ---- What the prose names ----


def test_the_table_of_keys_has_each_key_and_no_other():
    rows = re.findall(r"(?m)^\| (`.*?) \| (both|fleet|seat) \|", README)
    listed = {key: place for keys, place in rows for key in re.findall("`(.*?)`", keys)}
    places = dict.fromkeys(agora._FLEET_KEYS, "fleet") | dict.fromkeys(agora._SEAT_KEYS, "seat")
    assert listed == places | dict.fromkeys(agora._SHARED_KEYS, "both")


def test_each_link_leads_somewhere():
    headings = re.findall(r"(?m)^#+ (.*)", README)
    anchors = {"#" + re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
    targets = re.findall(r"\]\((.*?)\)", README) + re.findall(r"\.ci/[\w.]+\w", README)
    assert targets and [each for each in targets if each not in anchors] == [
        each for each in targets if (ROOT / each).exists()
    ]


def test_the_hosts_are_tested_at_the_versions_that_it_names():
    pinned = (ROOT / ".ci/package.json").read_text()
    named = re.findall(r"(?m)^\| (?:Claude Code|Codex|Gemini CLI) ([\d.]+) \|", README)
    assert len(named) == 3 and all(f'"{version}"' in pinned for version in named)


def help_of(command):
    printed = StringIO()
    with redirect_stdout(printed), suppress(SystemExit):
        agora.main([command, "--help"])
    return printed.getvalue()


def test_every_flag_that_is_quoted_or_skipped_exists():
    """In the prose and tables too, where a command has placeholders and so cannot be run."""
    known = {*agora._COMMANDS, *(op.name for op in agora._OPERATIONS.values())}
    quoted = re.findall(r"(?<!`)`([^`]+)`(?!`)", re.sub(r"(?s)```.*?```", "", README))
    typed = [
        line for block in blocks_of(README) if block.language == "sh" for line in commands_of(block)
    ]
    checked = 0
    for text in quoted + typed:
        command, _, rest = re.sub(rf"^.*?{AGORA} ", "", text).partition(" ")
        if command in known:
            for flag in re.findall(r"--[a-z][\w-]*", re.sub(r'"[^"]*"| -- .*', "", rest)):
                assert re.search(rf"{flag}(?![\w-])", help_of(command)), f"{flag} in `{text}`"
                checked += 1
        else:
            assert not re.search(rf"{AGORA} [a-z]", text), f"no such command: `{text}`"
    assert checked
