"""Runs the README's commands, in order, in one scratch folder, as a new user would.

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
from typing import NamedTuple

import pytest

import agora
from test_agora import ROOT, hub_process

README = (ROOT / "README.md").read_text("utf-8")
RECIPE = r"(?s)\n## A fleet that writes code\n.*?(?=\n## )"  # check_hosts_recipe.py runs it
AGORA = r"python3? ((\S*/)?agora\.py|-m agora)"
STARTS_A_HUB = rf"{AGORA}( serve)?( --(?!help|version).*)?"
IS_RUN = rf"({AGORA}|install|openssl|python3 -m compileall)( .*)?"
# What is not run, and why. The first that matches a whole command decides.
SKIPPED = {
    r"python -m venv \.venv .*": "it is the test suite, and .ci/run runs this very line",
    r"\.ci/run": "it is what runs this check",
    r"python \.ci/bench\w*\.py.*": "a benchmark takes minutes, and asserts nothing",
    r"(python -m )?pipx? install .*": "check_install.py installs the wheel and the clone",
    rf"{AGORA} (drive|attach) .*": "it needs a model and never ends; check_hosts.py has a stand-in",
    r"(claude|codex|gemini) .*": "it would change the settings of a host on this machine",
    r"sudo (useradd|systemctl) .*": "it would change this machine; the unit is checked instead",
}
# What is changed in a command before it is judged and run, and why.
REPLACED = {
    rf"^({AGORA} fleet fleet.ini) .*": (r"\1 --check", "that fleet needs a model, as `drive` does"),
    r"^sudo (-u \w+ |(?=install |python3 ))": ("", "the check has one user"),
    r"(?<= )/(opt|var)/": (r"\1/", "the service's folders are moved into the scratch folder"),
}
HOSTS = ["claude", "codex", "gemini"]
FABLE = ["end.md", "middle.md", "start.md", "title.md"]


class Block(NamedTuple):
    language: str
    text: str
    file_name: str  # the last that the README quotes before it


def blocks_of(markdown):
    found = re.finditer(r"^( *)```(\w*)\n(.*?)^\1```$", markdown, re.MULTILINE | re.DOTALL)
    blocks = []
    for fence in found:
        names = re.findall(r"`\S*?([\w-]+\.(?:ini|json|service|py))`", markdown[: fence.start()])
        blocks.append(Block(fence[2], textwrap.dedent(fence[3]), "".join(names[-1:])))
    assert 2 * len(blocks) == len(re.findall(r"^ *(?:```|~~~)", markdown, re.MULTILINE))
    return blocks


def commands_of(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    commands = [re.sub(r"(^|\s+)# .*", "", line).strip() for line in lines]
    return [command for command in commands if command]


class Terminal:
    """A clone of the project. Its hubs take a free port, so that no other hub is ever called."""

    def __init__(self, folder, resources):
        self.folder = folder
        self.resources = resources
        self.ran = []
        self.skipped = []
        self.printed = ""
        for name in "agora.py", "agora.json":
            shutil.copy(ROOT / name, folder)
        programs = folder / ".bin"
        programs.mkdir()
        for name in "python", "python3":
            (programs / name).symlink_to(sys.executable)
        for name in HOSTS:  # to be found, and never to reach a model
            (programs / name).symlink_to(shutil.which("false"))
        self.environment = {"HOME": str(folder), "PATH": f"{programs}:{os.defpath}"}

    def run(self, *words):
        done = subprocess.run(
            words,
            cwd=self.folder,
            env=self.environment,
            input="",
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, (words, done.stderr)
        return done.stdout

    def start_hub(self, command):
        words = re.sub(r" --port \d+", "", command)
        hub = hub_process(
            "--port", 0, program=shlex.split(words), cwd=self.folder, env=self.environment
        )
        return self.resources.enter_context(hub)

    def type(self, command):
        for pattern, (replacement, _) in REPLACED.items():
            command = re.sub(pattern, replacement, command)
        if any(re.fullmatch(pattern, command) for pattern in SKIPPED):
            self.skipped.append(command)
            return
        assert re.fullmatch(IS_RUN, command), f"neither run nor listed as skipped: {command}"
        assert not re.search(r"[ =>]/", command), f"it would leave the scratch folder: {command}"
        if re.fullmatch(STARTS_A_HUB, command):
            self.start_hub(command)
        else:
            self.printed += self.run("bash", "-eo", "pipefail", "-c", command)
        self.ran.append(command)

    def check_unit(self, block):
        """systemd finds no fault in it, and its ExecStart serves, with its paths moved here."""
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string(block.text)
        start = unit["Service"]["ExecStart"]
        if shutil.which("systemd-analyze"):
            moved = block.text.replace(start.split()[0], sys.executable)
            (self.folder / block.file_name).write_text(moved)
            assert not self.run("sh", "-c", f"systemd-analyze verify ./{block.file_name} 2>&1")
        self.type(start.replace(start.split()[0], "python3"))

    def follow(self, block):
        if block.language == "sh":
            for command in commands_of(block):
                self.type(command)
        elif block.language == "python" and block.file_name != "seat.py":
            self.run("python", "-c", block.text)
        elif block.language == "ini" and block.file_name.endswith(".service"):
            self.check_unit(block)
        elif block.file_name.endswith(block.language.replace("python", "py")):
            (self.folder / block.file_name).write_text(block.text)  # for a later command to read
        else:
            is_output = block.language == "text" and not re.search(AGORA, block.text)
            assert is_output, f"neither run nor listed as skipped: {block}"


@pytest.fixture
def terminal(tmp_path):
    with ExitStack() as resources:
        yield Terminal(tmp_path, resources)


def test_every_block_runs_or_is_listed_as_skipped(terminal):
    for block in blocks_of(re.sub(RECIPE, "", README)):
        terminal.follow(block)
    assert any(" send " in command for command in terminal.ran)
    assert re.search(r"(?s)The check failed.*The check passed.*ann delivered", terminal.printed)
    assert sorted(os.listdir(terminal.folder / "fable")) == FABLE
    print("Ran:", *terminal.ran, "Skipped:", *terminal.skipped, sep="\n")


@pytest.mark.parametrize(
    "block", ["```sh\nmake it\n```", "```sh\npython agora.py sned\n```", "```ruby\nputs 1\n```"]
)
def test_a_block_that_is_unknown_or_broken_fails(terminal, block):
    with pytest.raises(AssertionError):
        terminal.follow(*blocks_of(block))


def test_the_user_that_the_service_names_is_created():
    (user,) = re.findall(r"^ *User=(\w+)$", README, re.MULTILINE)
    assert re.search(rf"(useradd|adduser) .*\b{user}\b|DynamicUser=yes", README)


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
