"""The fleet's figures, from one run on Linux with `command` seats. It asserts nothing.

python .ci/bench_fleet.py
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from bench_report import in_turns, report, seconds_of

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import agora  # noqa: E402

PROGRAM = [sys.executable, str(ROOT / "agora.py")]
SEATS = [f"seat{number}" for number in range(16)]
IDLE_SECONDS = 60
TURN_TOKENS = 30_000
# A turn calls the benchmark's socket as its first act, if it has one; then it looks at the hub.
TURN = f"""#!/bin/bash
[ -z "$1" ] || : >/dev/tcp/127.0.0.1/$1
{agora._shell_line(agora._quick_command("main", "inbox"))}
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
        lifted = [limit for limit in agora._Limits._fields if limit.startswith("sends_per_minute")]
        agora._set_limits(data, dict.fromkeys(lifted, 1000))
        command = [*PROGRAM, "fleet", folder / "fleet.ini", "--data", data, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as fleet:
            try:
                await_line(fleet, "YOUR COMMISSION")
                with agora.Client(data / "seats/owner.json") as owner:
                    yield fleet, data, owner
            finally:
                fleet.terminate()
                fleet.stdout.read()


def await_line(fleet, text):
    next(line for line in fleet.stdout if text in line)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def spent(data):
    ledger = data / "fleet.ledger"
    return json.loads(ledger.read_text()) if ledger.exists() else {"turns": 0}


def idle(fleet, data):
    time.sleep(2)
    before = cpu_seconds(fleet.pid)
    time.sleep(IDLE_SECONDS)
    share = 100 * (cpu_seconds(fleet.pid) - before) / IDLE_SECONDS
    report("idle, 16 seats and their hub: % of a core", f"over {IDLE_SECONDS} s", share, most=1)
    report("idle: turns", "", spent(data)["turns"], most=0)


def waking(fleet, owner, listener):
    times = []
    for seat in SEATS:
        started = time.perf_counter()
        owner.call("send", room_id="lab", text="Well?", data={"asks": [{"to": seat}]})
        listener.accept()[0].close()
        times.append(1000 * (time.perf_counter() - started))
        await_line(fleet, f"{seat}: turn")
        time.sleep(0.5)  # so that each ask finds the fleet idle
    figures = f"median of {len(times)}; the slowest {max(times):.0f}"
    report("from an ask to its seat's command, ms", figures, median(times), most=250)


def seconds_to_run(command, stdin=b""):
    quiet = {"stdout": subprocess.DEVNULL, "check": True}
    return partial(seconds_of, partial(subprocess.run, command, input=stdin, **quiet))


def hook(data):
    """Against `owed` in release 1.0.0, if git has it."""
    seat = ["--seat", str(data / "seats/seat0.json")]
    first_release = data / "agora.py"
    source = subprocess.run(["git", "show", "f380834:agora.py"], cwd=ROOT, capture_output=True)
    first_release.write_bytes(source.stdout or (ROOT / "agora.py").read_bytes())
    against = "1.0.0's" if source.stdout else "this release's"
    event = b'{"hook_event_name": "PostToolUse"}'
    ours, owed = in_turns(
        15,
        seconds_to_run(agora._quick_command("main", "hook", *seat), event),
        seconds_to_run([sys.executable, first_release, "owed", *seat]),
    )
    figures = f"{1000 * ours:.0f} ms; {against} `owed` {1000 * owed:.0f} ms"
    report("`hook` with nothing new, x `owed`", figures, ours / owed, most=1)


def overspending(measure, most):
    """All 16 seats are asked at once."""
    with running_fleet(f"{measure} = {most}") as (fleet, data, owner):
        owner.call("send", room_id="lab", text="Go.", data={"asks": [{"to": s} for s in SEATS]})
        await_line(fleet, "No more turns start")
        time.sleep(3)  # for the turns that were running
        total = spent(data)[measure]
    a_turn = TURN_TOKENS if measure == "tokens" else 1
    figures = f"{total:,} of {most:,}, with 16 seats asked at once"
    allowed = 0 if measure == "turns" else 1
    report(f"over a budget in {measure}, in turns", figures, (total - most) / a_turn, most=allowed)


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        with running_fleet("turns = 100", listener.getsockname()[1]) as (fleet, data, owner):
            idle(fleet, data)
            waking(fleet, owner, listener)
            hook(data)
    overspending("turns", 5)
    overspending("tokens", 200_000)


if __name__ == "__main__":
    main()
