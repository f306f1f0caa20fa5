"""Installed outside the checkout, `agora` serves."""

import subprocess
import sys

import pytest

from test_agora import ROOT, fetch, hub_process


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_serves(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/agora"
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("agora_onefile-*.whl")
    subprocess.run([pip, "install", "-q", target], check=True)
    installed = subprocess.check_output([pip, "freeze"], text=True).splitlines()
    assert len(installed) == 1
    with hub_process("--port", 0, cwd=tmp_path, program=[command]) as hub:
        assert fetch(hub.port, "GET", "/agora.json")[2] == (ROOT / "agora.json").read_bytes()
        assert fetch(hub.port, "GET", "/agora-client.zip")[0] == 200
        subprocess.run([command, "admit", "ann", "--rooms", "lab"], cwd=tmp_path, check=True)
