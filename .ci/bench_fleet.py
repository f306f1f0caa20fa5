"""The fleet's figures, from one run on Linux with `command` seats. It asserts nothing.

python .ci/bench_fleet.py
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench_report import report, sized
from gate import no_rates
from released import ROOT

import agora

PROGRAM = [sys.executable, str(ROOT / "agora.py")]
SEATS = [f"seat{number}" for number in range(sized(16, 2))]
IDLE_SECONDS = sized(60, 0.2)
SETTLING_SECONDS = sized(2, 0.1)
TURN_TOKENS = 30_000
# A turn calls the benchmark's socket as its first act, if it has one; then it looks at the hub.
TURN = f"""#!/bin/bash
[ -z "$1" ] || : >/dev/tcp/127.0.0.1/$1
PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)} -m agora inbox
echo '{{"type": "usage", "tokens": {TURN_TOKENS}}}'
"""


@contextmanager
def running_fleet(budget, port=""):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "turn").touch(0o700)
        (folder / "turn").write_text(TURN)
        seats = "".join(f"[seat {seat}]\ncommand = ./turn {port}\n" for seat in SEATS)
        (folder / "fleet.ini").write_text(f"[fleet]\nrooms = lab\nconsent = yes\n{budget}\n{seats}")
        data = folder / "data"
        data.mkdir(0o700)
        (data / "agora.json").write_text(json.dumps({"limits": no_rates(agora)}))
        command = [*PROGRAM, "fleet", folder / "fleet.ini", "--data", data, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as fleet:
            try:
                wait_for((data / f"seats/{SEATS[-1]}.json").exists)
                with agora.Client(data / "seats/owner.json") as owner:
                    wait_for_all(owner, "waiting")
                    yield fleet, data, owner
            finally:
                fleet.terminate()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the fleet has stalled")
        time.sleep(0.25)


def wait_for_all(owner, activity):
    def all_report_it():
        seats = owner.call("participants", room_id="lab")["participants"]
        return sum(seat.get("activity") == activity for seat in seats) == len(SEATS)

    wait_for(all_report_it)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def spent(data):
    ledger = data / "fleet.ledger"
    return json.loads(ledger.read_text()) if ledger.exists() else {"turns": 0}


def idle(fleet, data):
    time.sleep(SETTLING_SECONDS)
    before = cpu_seconds(fleet.pid)
    time.sleep(IDLE_SECONDS)
    share = 100 * (cpu_seconds(fleet.pid) - before) / IDLE_SECONDS
    figures = f"{len(SEATS)} seats and their hub, over {IDLE_SECONDS} s"
    report("idle: % of a core", figures, share, most=1)
    report("idle: turns", "", spent(data)["turns"], most=0)


def waking(owner, listener):
    times = []
    for seat in SEATS:
        started = time.perf_counter()
        owner.call("send", room_id="lab", text="Well?", data={"asks": [{"to": seat}]})
        listener.accept()[0].close()
        times.append(1000 * (time.perf_counter() - started))
        wait_for_all(owner, "waiting")
        time.sleep(SETTLING_SECONDS / 4)  # so that each ask finds the fleet idle
    figures = f"median of {len(times)}; the slowest {max(times):.0f}"
    report("from an ask to its seat's command, ms", figures, median(times), most=250)


def overspending(measure, most):
    """All seats are asked at once."""
    with running_fleet(f"{measure} = {most}") as (_, data, owner):
        owner.call("send", room_id="lab", text="Go.", data={"asks": [{"to": s} for s in SEATS]})
        wait_for_all(owner, "stopped")
        total = spent(data)[measure]
    a_turn = TURN_TOKENS if measure == "tokens" else 1
    figures = f"{total:,} of {most:,}, with {len(SEATS)} seats asked at once"
    allowed = 0 if measure == "turns" else 1
    report(f"over a budget in {measure}, in turns", figures, (total - most) / a_turn, most=allowed)


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        with running_fleet("turns = 100", listener.getsockname()[1]) as (fleet, data, owner):
            idle(fleet, data)
            waking(owner, listener)
    overspending("turns", sized(5, 1))
    overspending("tokens", sized(200_000, 20_000))


if __name__ == "__main__":
    main()
