"""What a keeper and the fence add to a run of a command that does nothing."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import agora

SEATS = 8  # each with a directory beside the fleet file, which the fence must keep writable


def seconds_of(orders: agora._Orders) -> float:
    began = time.perf_counter()
    ran = agora._run_to_end(orders, agora._TurnLog(Path(orders.lock)), 60)
    assert ran.ending.kind == "good", ran.output
    return time.perf_counter() - began


def measure(tiny: bool) -> dict[str, str]:
    if why := agora._why_no_fence():
        return {"The fence": f"not measured: {why}"}
    runs = 3 if tiny else 200
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder)
        for name in "data/seats", *map(str, range(SEATS)):
            (top / name).mkdir(parents=True)
        seat_file = top / "data/seats/ann.json"
        protected = [top / "fleet.ini", top / "check.sh"]
        for file in seat_file, *protected:
            file.touch()
        fence = agora._fence_around(top / "data", "required", protected).for_turn(seat_file)
        lock = str(seat_file.with_suffix(".turn"))
        bare = agora._Orders([shutil.which("true")], "", folder, dict(os.environ), lock)
        pairs = [(seconds_of(bare), seconds_of(bare._replace(fence=fence))) for _ in range(runs)]
    added = statistics.median(fenced - unfenced for unfenced, fenced in pairs)
    return {
        "What the fence adds to a turn (median)": f"{added * 1000:.1f} ms",
        f"{runs} fenced runs of `true`": f"{sum(fenced for _, fenced in pairs):.1f} s",
    }


if __name__ == "__main__":
    for label, figure in measure(tiny="--tiny" in sys.argv).items():
        print(f"{label}: {figure}")
