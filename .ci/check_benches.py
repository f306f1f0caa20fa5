"""Both benchmarks still run, at a tiny size, and print their figures. No figure is judged."""

import re
import subprocess
import sys

import pytest
from released import ROOT

# Each section of bench.py, and words of a line that it prints.
SECTIONS = {
    "rates": "sends, 8 clients",
    "owed": "owed at",
    "waking": "ask to wake",
    "calls": "overview, time x",
    "log": "events x at",
    "tasks": "open tasks x at",
    "fence": "",
    "checks": "",
    "repo": "",
}


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_of_the_speed_benchmark_prints_its_figures(section):
    command = [sys.executable, ROOT / ".ci/bench.py", "--no-peer", "--tiny", section]
    printed = subprocess.check_output(command, text=True, timeout=180)
    assert re.search(rf"{SECTIONS[section]}.*\d", printed), printed


def test_scripted_seats_deliver_each_job_of_the_turns_benchmark():
    subprocess.run([sys.executable, ROOT / ".ci/bench_turns.py", "--tiny"], check=True, timeout=180)
