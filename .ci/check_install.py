"""Installed outside the checkout, `agora` serves, and does all that the README shows."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from check_readme import Terminal, follow_the_readme

from test_agora import ROOT, fetch, hub_process


def pip(command, *words):
    """In the environment of that command."""
    return subprocess.check_output([command.with_name("pip"), *words], cwd=ROOT, text=True)


@pytest.fixture
def command(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    return tmp_path / "env/bin/agora"


def test_the_wheel_needs_nothing_and_serves(command, tmp_path):
    pip(command, "wheel", "-q", "--no-deps", "-w", tmp_path, ".")
    pip(command, "install", "-q", *tmp_path.glob("agora_onefile-*.whl"))
    assert len(pip(command, "freeze").splitlines()) == 1
    with hub_process("--port", 0, cwd=tmp_path, program=[command]) as hub:
        assert fetch(hub.port, "GET", "/agora.json")[2] == (ROOT / "agora.json").read_bytes()
        assert fetch(hub.port, "GET", "/agora-client.zip")[0] == 200


def test_the_readme_with_the_installed_command(command, tmp_path):
    pip(command, "install", "-q", ".", "pytest")  # which the README's project is tested with
    with ExitStack() as resources:
        follow_the_readme(Terminal(tmp_path / "home", resources, installed=command))
