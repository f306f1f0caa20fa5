"""What checks and `out` cost, with a real fleet at the default rates. It asserts nothing.

python .ci/bench_checks.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import agora  # noqa: E402

SEAT = """
import os, sys
sys.path.append({root!r})
import agora
call = agora.Client(os.environ["AGORA_SEAT"], patience=90).call
owed = call("inbox")["owed"]
if owed["from_operator"] and {tasks}:
    call("plan", tasks=[{{"name": f"t{{n}}", "next_step": "go"}} for n in range({tasks})])
while name := call("take").get("name"):
    call("claim", name=name, status="done")
    if {one_a_turn}:
        break
owed = call("owed")
for job in owed["commissions"] + owed["from_operator"]:
    if "settle" in job:
        call("send", text="Made.", data={{"answers": [job["id"]]}})
"""


def seconds_to_deliver(
    folder: Path, seats: int, tasks: int, terms: str, one_a_turn: bool = True
) -> float:
    """From the posting of the commission until it has been handed over. Under a `task_check`, a
    seat can do only one task a turn."""
    folder.mkdir(exist_ok=True)
    (folder / "seat.py").write_text(SEAT.format(root=str(ROOT), tasks=tasks, one_a_turn=one_a_turn))
    lines = ["[fleet]", "rooms = lab", "consent = yes", "turns = 9999", "lead = s0", terms]
    lines += ["fence = optional"]
    lines += [f"[seat s{n}]\ncommand = '{sys.executable}' -S ./seat.py" for n in range(seats)]
    (folder / "fleet.ini").write_text("\n".join(lines))
    command = [sys.executable, str(ROOT / "agora.py"), "fleet", "fleet.ini", "--data", "data"]
    command += ["--port", "0", "--commission", "Go.", "--until-done"]
    moments = []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as fleet:
        assert fleet.stdout
        for line in fleet.stdout:
            if "The commission is" in line or " delivers lab#" in line:
                moments.append(time.monotonic())
    if fleet.returncode:
        raise RuntimeError(f"the fleet exited with {fleet.returncode}")
    return moments[1] - moments[0]


def share_files(folder: Path, count: int) -> None:
    """With the rates lifted, which the fleet that follows has again."""
    rates = {name: 10**9 for name in agora._Limits._fields if "_per_minute_" in name}
    (folder / "lifted.json").write_text(json.dumps({"limits": rates}))
    with agora.serve(folder / "data", port=0, config=folder / "lifted.json"):
        with agora.Client(
            agora._admit_seat(folder / "data", "owner", ["lab"], True, True)
        ) as owner:
            for n in range(count):
                text = f"File {n}.\n" * 100
                owner.call("file-put", path=f"{n % 10}/{n}.md", text=text, expect_version=0)


def measure(tiny: bool) -> dict[str, str]:
    seats, tasks, files = (2, 4, 10) if tiny else (16, 200, 1000)
    true = f"'{shutil.which('true')}'"
    with tempfile.TemporaryDirectory() as name:
        without = seconds_to_deliver(Path(name, "plain"), seats, tasks, "")
        at_once = seconds_to_deliver(Path(name, "at once"), seats, tasks, "", one_a_turn=False)
        under = seconds_to_deliver(Path(name, "checked"), seats, tasks, f"task_check = {true}")
        (shared := Path(name, "shared")).mkdir()
        share_files(shared, files)
        handed = seconds_to_deliver(shared, 1, 0, f"check = {true}\nout = out")
        written = sum(len(names) for _, _, names in os.walk(shared / "out"))
    return {
        f"{tasks} tasks by {seats} seats, under a check that does nothing": (
            f"{under:.1f} s, {under / without:.1f} times as long as unchecked with one task a "
            f"turn, and {under / at_once:.1f} times as long as with any number a turn"
        ),
        f"A commission whose {written:,} files are checked and reach `out`": f"{handed:.1f} s",
    }


if __name__ == "__main__":
    for label, figure in measure(tiny="--tiny" in sys.argv).items():
        print(f"{label}: {figure}")
