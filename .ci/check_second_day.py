"""A fleet is brought to each way that it can stop, and goes on by the commands that it shows.

Each is run as copied, by a shell, in another directory and with no hub running.
"""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import agora  # noqa: E402
from test_agora import DELIVERS, JOB, WANTS_GOOD, FleetFolder, until  # noqa: E402

ASKS_FIRST = """
if owed["from_operator"]:
    call("send", text="Which colour?", reply_to=job["id"], data={"asks": [{"to": "owner"}]})
elif job:
    put("report.md", "good"); deliver()
"""
OBEYS = "if job: put('report.md', 'good' if 'WHAT TO' in str(job) else 'bad'); deliver()"


@pytest.fixture
def fleet(tmp_path):
    (tmp_path / "a fleet's folder").mkdir()
    return FleetFolder(tmp_path / "a fleet's folder")


def stopped(fleet, why, status=3, flags=JOB):
    with fleet.start(*flags) as process:
        printed = process.stdout.read()
        assert process.wait() == status and why in printed, printed
    return printed


def shown_under(heading, printed):
    lines = printed.rpartition(f"{heading}:\n")[2].splitlines()
    commands = []
    while lines and sys.executable in lines[0]:
        commands.append(lines.pop(0).strip())
    assert commands, printed
    return commands


def paste(commands):
    for command in commands:
        done = subprocess.run(
            f"exec {command}", shell=True, cwd="/", capture_output=True, timeout=90
        )
        assert done.returncode == 0, (command, done.stdout, done.stderr)


def go_on(fleet, printed, result=b"good"):
    """The page must show as many commands as the terminal: the hub's own, and then the fleet's."""
    commands = shown_under("To go on", printed)
    overview = fleet.overview()
    hubs_own = sum("settle" in need for need in overview["attention"])
    assert overview["fleet"]["commands"] == commands[hubs_own:]
    paste(commands)
    assert fleet.commission()["status"] == "delivered" and fleet.result()["report.md"] == result


def test_a_question(fleet):
    fleet.write("out = out", ann=ASKS_FIRST)
    go_on(fleet, stopped(fleet, "Which colour?"))
    assert [news["kind"] for news in fleet.told()] == ["question", "delivered"]


def test_a_spent_budget(fleet):
    fleet.write(
        "out = out", turns=1, ann=OBEYS.replace("'WHAT TO' in str(job)", "tries"), check=WANTS_GOOD
    )
    printed = stopped(fleet, f"Raise it in {fleet.path}")
    fleet.edit("turns = 1", "turns = 9")
    go_on(fleet, printed)


def test_six_failed_checks(fleet):
    fleet.write("out = out", ann=OBEYS, check=f"print('Never.\\nEver.'); {WANTS_GOOD}")
    printed = stopped(fleet, "| Never.\n    | Ever.\n")
    assert printed.count("of ann: The check failed (exit=1)") == 6 and "\ufffd" not in printed
    go_on(fleet, printed)


def test_six_failed_checks_and_the_owner_accepts(fleet):
    fleet.write("out = out", ann=OBEYS, check=WANTS_GOOD)
    printed = stopped(fleet, "The check failed")
    paste(shown_under("Or, to accept it as it is", printed) + shown_under("To go on", printed)[-1:])
    assert fleet.result() == {"report.md": b"bad"}


def test_a_check_that_cannot_run(fleet):
    fleet.write("out = out", ann=DELIVERS, check="sys.exit(0 if os.path.exists('tool') else 127)")
    printed = stopped(fleet, "exit=127")
    (fleet.folder / "tool").touch()
    go_on(fleet, printed)


def test_a_delivery_that_the_owner_sends_back_and_the_page_that_comes_back(fleet):
    fleet.write("out = out", ann=OBEYS)
    printed = stopped(fleet, "ann delivered", status=0)
    (serve,) = shown_under("To see the page again", printed)
    with subprocess.Popen(f"exec {serve}", shell=True, stdout=subprocess.PIPE, text=True) as hub:
        address = re.search(r"http://\S+", hub.stdout.readline())[0]
        hub.terminate()
    assert f"{address}/agora#" in printed
    assert fleet.overview()["fleet"]["commands"] == shown_under("And then", printed)
    paste(shown_under("To send it back", printed) + shown_under("And then", printed))
    assert fleet.result() == {"report.md": b"good"}


def test_a_cancelled_commission(fleet):
    fleet.write(
        "out = out", ann="if job and 'YOUR' in job['text']: put('report.md', 'good'); deliver()"
    )
    with fleet.start(*JOB) as process:
        process.expect("To cancel it:")
        paste([process.expect("--resolves")])
        printed = process.stdout.read()
        assert process.wait() == 3 and "lab#1 was cancelled" in printed
    go_on(fleet, printed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fleet_that_is_stopped_or_killed(fleet, number):
    waits = "if not os.path.exists('began'): os.mkdir('began'); time.sleep(50)\n"
    fleet.write("out = out", ann=(waits + DELIVERS, "dir = ann"))
    with fleet.start(*JOB) as process:
        until((fleet.folder / "ann/began").exists, 60)
        until(lambda: fleet.overview()["fleet"])
        process.send_signal(number)
        printed = process.stdout.read()
    if number == signal.SIGKILL:
        printed = "To go on:\n" + "\n".join(fleet.overview()["fleet"]["commands"])
    else:
        assert "Spent in all: 1 turn" in printed and "the commission lab#1 (open)" in printed
    go_on(fleet, printed)


def test_no_seat_is_left(fleet):
    fleet.write("out = out", ann=DELIVERS)
    with fleet.start() as process:
        process.expect("YOUR COMMISSION")
        fleet.steward("revoke", fellow_id="ann")
    go_on(fleet, stopped(fleet, "No seat can go on"))


def test_a_seats_own_budget(fleet):
    fleet.write("out = out", ann=("", "turns = 1"))
    printed = stopped(fleet, "ann's budget of 1 turn is spent")
    fleet.write("out = out", ann=(DELIVERS, "turns = 9"))
    go_on(fleet, printed)


def test_work_that_no_seat_takes(fleet):
    agora._set_limits(fleet.data, {"claim_ttl_seconds": 2, "claim_accept_seconds": 1})
    told = "any(m['text'] == 'WHAT TO DO' for m in call('history')['events'])"
    fleet.write("out = out", ann=f"if job and {told}: put('report.md', 'good'); deliver()")
    go_on(fleet, stopped(fleet, "lab#1 is not delivered"))


def test_a_full_hub(fleet):
    agora._set_limits(fleet.data, {"events": 30})
    fills = "if job and len(call('files')['files']) < 9:\n for n in range(40): put(str(n), 'x')\n"
    fleet.write("out = out", ann=fills + DELIVERS)
    go_on(fleet, stopped(fleet, "events"))


def test_a_paused_hub(fleet):
    fleet.write("out = out", ann=DELIVERS)
    with agora.serve(fleet.data, port=0):
        fleet.steward("pause")
    with fleet.start(*JOB) as process:
        process.expect("The hub is paused")
        paste([process.expect(" resume ")])
        process.expect("ann delivered lab#1")
