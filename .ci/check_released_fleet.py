"""A fleet that a release began goes on in the new program, and its own runs on the new hub."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from released import LATER

import agora
from test_agora import cli

pytestmark = pytest.mark.parametrize("old", LATER, indirect=True)

NEEDS_A_PERSON = 3
FLEET = """\
[fleet]
rooms = story
# Every key is here but `host`, `args` and `dollars`, which are for a named host.
consent = yes
{fleet_budget}
turn_seconds = 60
turns_per_hour = 30
notify = ./notify

[seat writer]
command = ./turn --quietly
{seat_budget}
rooms = story
dir = desk
powers = ruling
role = Write what is asked,
  and deliver it.
"""
# Written against the release's client. It takes a commission in one turn and delivers in the next.
TURN = """\
#!{python}
import os, sys
sys.path.insert(0, {release!r})
import agora

print("turn", file=open("turns", "a"), flush=True)
with agora.Client(os.environ["AGORA_SEAT"]) as seat:
    seat.call("inbox")
    owed = seat.call("owed")
    for row in owed["from_operator"]:
        seat.call("send", room_id="story", text="On it.", reply_to=row["thread_id"])
    for row in owed["commissions"]:
        seat.call("send", room_id="story", text="The end.", data={{"answers": [row["thread_id"]]}})
print('{{"type": "usage", "tokens": 900}}')
"""


@pytest.fixture
def folder(old, tmp_path):
    turn = TURN.format(python=sys.executable, release=str(Path(old.__file__).parent))
    scripts = {"turn": turn, "notify": f"#!/bin/sh\n(cat; echo) >>'{tmp_path}/told'\n"}
    for name, text in scripts.items():
        (tmp_path / name).touch(0o700)
        (tmp_path / name).write_text(text)
    return tmp_path


def run_fleet(program, folder, fleet_budget="turns = 10", seat_budget=""):
    """Returns its exit status."""
    text = FLEET.format(fleet_budget=fleet_budget, seat_budget=seat_budget)
    (folder / "fleet.ini").write_text(text)
    command = [sys.executable, program.__file__, "fleet", "fleet.ini", "--data", "data"]
    command += ["--port", "0", "--commission", "Write a fable.", "--until-done"]
    return subprocess.run(command, cwd=folder, timeout=60).returncode


def turns_taken(folder):
    return len((folder / "desk/turns").read_text().split())


def test_a_fleet_goes_on_with_its_commission_and_with_what_it_has_spent(old, folder):
    assert run_fleet(old, folder, fleet_budget="turns = 1") == NEEDS_A_PERSON
    assert run_fleet(agora, folder, fleet_budget="tokens = 900") == NEEDS_A_PERSON
    assert turns_taken(folder) == 1, "the fleet's ledger was lost"
    assert run_fleet(agora, folder, seat_budget="turns = 1") == NEEDS_A_PERSON
    assert turns_taken(folder) == 1, "the seat's ledger was lost"
    assert run_fleet(agora, folder) == 0
    record = cli("export", "story", "--data", folder / "data")
    assert record.count("Write a fable.") == 1, "the commission was posted again"


def test_the_new_fleet_asks_for_a_restart_of_a_released_hub(old, folder, capfd):
    with old.serve(folder / "data", port=0):
        assert run_fleet(agora, folder) == 1
    assert "restart it" in capfd.readouterr().err
    assert not (folder / "data/seats").exists()


def test_a_released_fleet_delivers_on_the_new_hub_and_tells_its_owner(old, folder):
    with agora.serve(folder / "data", port=0):
        assert run_fleet(old, folder) == 0
    told = [json.loads(line) for line in (folder / "told").read_text().splitlines() if line]
    (delivery,) = (each for each in told if each["kind"] == "delivered")
    assert delivery.keys() >= {"text", "id", "room_id"}
