"""Each benchmark still runs, at a tiny size, and prints its figures. No figure is judged."""

import os
import re
import subprocess
import sys

import pytest
from released import LATEST, ROOT

# The start of each line that a benchmark prints.
MEASURES = {
    "bench.py --no-peer": [
        *(f"sends, 1 client, speed x {LATEST}", "sends, 8 clients", "empty polls"),
        *("50-event pages", "owed at", "ask to wake", "idle", "idle", "longest wait behind a file"),
    ],
    "bench_work.py": ["sweep of", "owed at", "wake at", "digest at", "take at", "plan of"],
    "bench_fleet.py": [
        *("idle: % of a core", "idle: turns", "from an ask to its seat's command"),
        *("over a budget in turns", "over a budget in tokens"),
    ],
    "bench_page.py": ["first screen", "a send with the page open", "a poll and its read"],
}
YEAR = ["small: seconds", "small: MB", "large: seconds", "large: MB"]
GROWTH = [
    *("start-up", "memory", "events", "inbox", "wake", "inbox with no", "wake with no", "owed"),
    *("overview", "send", "take", "digest", "scorecard", "timeline"),
    *(f"peak memory of {job}" for job in ("search", "verify", "export", "migration")),
]


def assert_prints(measures, script, *words):
    command = [sys.executable, ROOT / ".ci" / script, *words]
    environment = os.environ | {"AGORA_BENCH_TINY": "1"}
    printed = subprocess.check_output(command, env=environment, text=True, timeout=180)
    for measure, line in zip(measures, printed.splitlines(), strict=True):
        assert re.match(rf"{re.escape(measure)}.* -?\d+\.\d\d\b", line), printed


@pytest.mark.parametrize("command", MEASURES)
def test_a_benchmark_prints_its_figures(command):
    assert_prints(MEASURES[command], *command.split())


def test_a_year_is_written_and_its_growth_is_measured(tmp_path):
    assert_prints(YEAR, "bench_year.py", tmp_path)
    assert_prints([f"released-{line}" for line in YEAR], "bench_year.py", tmp_path, "--released")
    assert_prints(GROWTH, "bench_growth.py", tmp_path)


def test_scripted_seats_deliver_each_job_of_the_turns_benchmark():
    subprocess.run([sys.executable, ROOT / ".ci/bench_turns.py", "--tiny"], check=True, timeout=180)
