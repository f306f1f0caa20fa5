"""A real fleet is brought to each way in which it can stop. Its hub stops with it, and the work
goes on by exactly the commands that the page shows."""

import re
import signal
import subprocess

import pytest
from page_owner import SHELL, owner, tab
from playwright.sync_api import expect

from test_agora import DELIVERS, JOB, FleetFolder

__all__ = ["owner", "tab"]

# No turn does anything until the page is open.
AWAITS_PAGE = """
give_up = time.monotonic() + 60
while not os.path.exists({!r}) and time.monotonic() < give_up:
    time.sleep(0.05)
"""
ASKS_FIRST = """
if owed["to_consume"]:
    call("send", room_id=room, data={"consumes": [owed["to_consume"][0]["id"]]})
    call("send", room_id=room, text="Made.", data={"answers": ["lab#1"]})
elif job:
    ask = {"asks": [{"to": "owner"}]}
    call("send", room_id=room, text="Which colour?", reply_to=job["id"], data=ask)
"""
FAILS_ONCE = "sys.exit(first)"


@pytest.fixture
def fleet(tmp_path):
    return FleetFolder(tmp_path)


def watch_until_it_ends(owner, fleet, seat=DELIVERS, end=None, **terms):
    opened = fleet.folder / "opened"
    fleet.write(fence="off", ann=AWAITS_PAGE.format(str(opened)) + seat, **terms)
    with fleet.start(*JOB) as process:
        owner.page.goto(re.search(r"http\S+", process.expect("/agora#"))[0])
        expect(owner.main).to_contain_text("Make it.")
        expect(owner.page.get_by_role("alert")).to_have_count(0)
        if end:
            process.send_signal(end)
        else:
            opened.touch()
        process.stdout.read()
    opened.touch()
    expect(owner.header).to_contain_text("What you see is")


def go_on(within, fleet):
    for line in within.locator("code").all_text_contents():
        subprocess.run(line, check=True, timeout=60, **SHELL)
    assert fleet.commission()["status"] == "delivered"


def test_a_finished_fleet_keeps_its_delivery_in_view_and_it_can_be_sent_back(owner, fleet):
    watch_until_it_ends(owner, fleet, check="")
    expect(owner.header).to_contain_text("The fleet has finished. Its hub is off")
    expect(owner.header.locator(".bad")).to_have_count(0)
    delivery = re.compile("delivered.*Made.*acceptedby the fleet's check")
    expect(owner.panel("Commissions")).to_contain_text(delivery)
    expect(owner.tile("Spent")).to_contain_text("1 of 40 turns")
    expect(owner.tile("Needs you")).to_contain_text("nothing")
    go_on(owner.unfold("Send it back"), fleet)
    assert fleet.commission()["sent_back"] == 1


def test_after_six_failed_checks(owner, fleet):
    watch_until_it_ends(owner, fleet, check="sys.exit(not os.path.exists('mended'))")
    expect(owner.tile("Work")).to_contain_text("halted")
    (fleet.folder / "mended").touch()
    go_on(owner.panel("Needs you"), fleet)


def test_after_a_spent_budget(owner, fleet):
    watch_until_it_ends(owner, fleet, turns=1, check=FAILS_ONCE)
    expect(owner.panel("Needs you")).to_contain_text(f"Raise it in {fleet.path}")
    fleet.edit("turns = 1", "turns = 2")
    go_on(owner.panel("Needs you"), fleet)


def test_after_a_check_that_could_not_run(owner, fleet):
    watch_until_it_ends(owner, fleet, check="sys.exit(0 if os.path.exists('mended') else 127)")
    expect(owner.panel("Needs you")).to_contain_text("exit=127")
    (fleet.folder / "mended").touch()
    go_on(owner.panel("Needs you"), fleet)
    assert [verdict["by"] for verdict in fleet.commission()["verdicts"]] == ["(check)"]


def test_after_a_question_to_the_owner(owner, fleet):
    watch_until_it_ends(owner, fleet, ASKS_FIRST)
    expect(owner.panel("Needs you")).to_contain_text("Which colour?")
    go_on(owner.panel("Needs you"), fleet)


def test_after_ctrl_c(owner, fleet):
    watch_until_it_ends(owner, fleet, end=signal.SIGINT)
    expect(owner.header).to_contain_text("The fleet has stopped.")
    go_on(owner.panel("Needs you"), fleet)
