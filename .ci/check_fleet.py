"""Driven seats, as real processes, finish a job while one is killed. This file is their command."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import agora  # noqa: E402

SEATS = ["ann", "bob", "cat"]


def scripted_turn(seat_file):
    """Writes the parts that the seat holds. ann takes hers, says so, and hangs."""
    with agora.Client(seat_file) as seat:
        owed = seat.call("owed")
        for claim in owed["claims"] + owed["open_claims"]:
            part = {"room_id": "lab", "name": claim["name"]}
            seat.call("claim", **part, next_step="writing")
            if seat_file.stem == "ann":
                seat_file.with_suffix(".hung").touch()
                time.sleep(60)
            edit = {"old": f"<{claim['name']}>", "new": seat_file.stem}
            seat.call("file-edit", room_id="lab", path="doc.md", edits=[edit])
            seat.call("claim", **part, status="done")


def test_the_job_is_finished_while_a_seat_is_killed(tmp_path):
    from test_agora import NO_RATES, cli, hub_process, until, write_config

    data = tmp_path / "data"
    # A turn's last sign of life keeps its claim for claim_accept_seconds.
    config = write_config(data, claim_ttl_seconds=10, claim_accept_seconds=10, **NO_RATES)
    with hub_process("--data", data, "--port", 0, "--config", config), ExitStack() as stack:
        cli("admit", *SEATS, "--rooms", "lab", "--consent", "--data", data)
        cli("admit", "boss", "--operator", "--rooms", "lab", "--consent", "--data", data)
        boss = stack.enter_context(agora.Client(data / "seats/boss.json"))
        drivers = {}
        for name in SEATS:
            command = [sys.executable, ROOT / "agora.py", "drive", "--seat", name, "--data", data]
            command += ["--", sys.executable, __file__]
            drivers[name] = stack.enter_context(subprocess.Popen(command))
            stack.callback(drivers[name].terminate)
        until(lambda: all((data / f"seats/{name}.ledger").exists() for name in SEATS), 60)
        boss.call("file-put", room_id="lab", path="doc.md", text="<0> <1> <2>", expect_version=0)
        for n, name in enumerate(SEATS):
            heirs = {"hand_to": name, "deputy": SEATS[n - 1]}
            boss.call("claim", room_id="lab", name=str(n), next_step="write it", **heirs)
        until((data / "seats/ann.hung").exists)
        drivers["ann"].kill()
        until(lambda: not boss.call("digest", room_id="lab")["claims"], 40)
        assert boss.call("file", room_id="lab", path="doc.md")["text"] == "cat bob cat"


if __name__ == "__main__":
    scripted_turn(Path(os.environ["AGORA_SEAT"]))
