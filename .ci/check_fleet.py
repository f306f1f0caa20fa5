"""Real processes, some of which are killed: driven seats finish a job, and a fleet that exits 0
has left in `out` what its check passed. This file is the driven seats' command.
"""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import agora  # noqa: E402

SEATS = ["ann", "bob", "cat"]


def scripted_turn(seat_file):
    """Writes the parts that the seat holds. ann takes hers, says so, and hangs."""
    with agora.Client(seat_file) as seat:
        owed = seat.call("owed")
        for claim in owed["claims"] + owed["ready"]:
            part = {"room_id": "lab", "name": claim["id"]}
            seat.call("claim", **part, next_step="writing")
            if seat_file.stem == "ann":
                seat_file.with_suffix(".hung").touch()
                time.sleep(60)
            edit = {"old": f"<{claim['id']}>", "new": seat_file.stem}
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
            command += ["--fence", "off", "--", sys.executable, __file__]
            drivers[name] = stack.enter_context(subprocess.Popen(command))
            stack.callback(drivers[name].terminate)
        until(lambda: all((data / f"seats/{name}.ledger").exists() for name in SEATS), 60)
        boss.call("file-put", room_id="lab", path="doc.md", text="<0> <1> <2>", expect_version=0)
        for n, name in enumerate(SEATS):
            heirs = {"hand_to": name, "deputy": SEATS[n - 1]}
            boss.call("claim", room_id="lab", name=str(n), next_step="write it", **heirs)
        until((data / "seats/ann.hung").exists)
        drivers["ann"].kill()
        until(lambda: len(boss.call("digest", room_id="lab")["board"]["done"]) == 3, 40)
        assert boss.call("file", room_id="lab", path="doc.md")["text"] == "cat bob cat"


RESTLESS_SEAT = """
import random
place = call("inbox")["next_cursor"].partition(".")[2]
chance = random.Random(f"{SEED} {os.environ['AGORA_SEAT'][-8:]} {place}")

def scribble(bad):
    time.sleep(chance.random() / 20)
    word = "bad" if chance.random() < bad else "good"
    put(chance.choice(["a", "b/c"]), f"{word} {chance.random()}")

try:
    if job:
        for path in "a", "b/c":
            put(path, f"good {chance.random()}")
        for _ in range(chance.choice([1, 1, 2])):
            scribble(bad=0.25)
            deliver()
    for _ in range(chance.randrange(3)):
        scribble(bad=0.8)
except agora.Refusal as refusal:  # the other seat, the check or the owner came between
    print(refusal)
"""
NOTING_CHECK = """
import json, random
files = {p.relative_to(out).as_posix(): p.read_text() for p in out.rglob("*") if p.is_file()}
chance = random.Random(str(files))
if chance.random() < 0.5:
    (out / chance.choice(["a", "litter"])).write_text("reformatted")
time.sleep(chance.random() / 3)
if "bad" in str(files):
    sys.exit("There is a bad file.")
with open("passed", "a") as passed:
    print(json.dumps(files), file=passed)
"""


def meddle(fleet, chance):
    """Corrects or sends back. Returns the number of a correction that the fleet must heed."""
    with suppress(agora.Refusal):  # as when there is no delivery to send back
        if chance.random() < 0.5:
            fleet.call("owner", "verdict", ref="lab#1", accept=False, reason="Again.")
            return 0
        reply = fleet.call("owner", "send", text="Make it blue.", reply_to="lab#1")
        has_finished = (fleet.overview()["fleet"] or {}).get("state") == "finished"
        return 0 if has_finished else int(reply["message_id"].partition("#")[2])
    return 0


@pytest.mark.parametrize("seed", range(40 if os.environ.get("AGORA_LONG") else 3))
def test_exit_0_means_that_this_very_work_passed(tmp_path, seed):
    from test_agora import JOB, NO_RATES, FleetFolder, write_config

    chance = random.Random(seed)
    fleet = FleetFolder(tmp_path)
    seat = f"SEED = {seed}{RESTLESS_SEAT}"
    terms = "out = out\nturns_per_hour = 999"
    fleet.write(terms, turns=999, ann=seat, bob=seat, check=NOTING_CHECK)
    moves, corrected, successes = 6, 0, 0
    with agora.serve(fleet.data, port=0, config=write_config(fleet.data, **NO_RATES)):
        while moves > 0 or not successes:
            with fleet.start(*JOB, seconds=120) as process:
                process.expect("The commission is")
                while moves > 0 and process.poll() is None:
                    time.sleep(chance.random() * 1.5)
                    moves -= 1
                    if chance.random() < 0.3:
                        process.kill()
                        process.wait()
                    else:
                        corrected = meddle(fleet, chance) or corrected
                printed = process.stdout.read()
                status = process.wait()
            if status == 0:
                successes += 1
                passed = list(map(json.loads, (tmp_path / "passed").read_text().splitlines()))
                assert {path: text.decode() for path, text in fleet.result().items()} in passed
                deliveries = [news["id"] for news in fleet.told() if news["kind"] == "delivered"]
                assert corrected < int(deliveries[-1].partition("#")[2])
            else:
                assert status == -9 or "WHAT TO CHANGE" in printed, printed
            if status >= 0:
                meddle(fleet, chance)


if __name__ == "__main__":
    scripted_turn(Path(os.environ["AGORA_SEAT"]))
