"""The owner page through the end of a real fleet, whose hub stops with it."""

import re
import shlex
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest
from page_owner import owner, playwright, tab
from playwright.sync_api import expect

from test_agora import ROOT, agora_process, until

__all__ = ["owner", "playwright", "tab"]

# Begins its turn, and delivers once the test lets it.
SEAT = f"""
import os, pathlib, sys, time
sys.path.append({str(ROOT)!r})
import agora
folder = pathlib.Path(__file__).parent
(folder / "begun").touch()
give_up = time.monotonic() + 60
while not (folder / "go").exists() and time.monotonic() < give_up:
    time.sleep(0.05)
call = agora.Client(os.environ["AGORA_SEAT"]).call
for commission in call("owed")["from_operator"]:
    call("send", room_id="lab", text="It is blue.", data=dict(answers=[commission["thread_id"]]))
"""
# The page's timer is then slower than the hub's farewell. It also notes any banner of alarm.
HIDE = """() => {
  Object.defineProperty(document, "hidden", {value: true});
  document.dispatchEvent(new Event("visibilitychange"));
  self.alarms = [];
  new MutationObserver(() => {
    alarms.push(...[...document.querySelectorAll("header .bad")].map(node => node.textContent));
  }).observe(document.body, {subtree: true, childList: true, attributes: true});
}"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


@contextmanager
def running_fleet(folder):
    """Its process has the page's `link`, and `finish`, which waits until it has exited."""
    (folder / "seat.py").write_text(SEAT)
    seat = shlex.join([sys.executable, "./seat.py"])
    check = shlex.join([sys.executable, "-c", "pass"])
    (folder / "fleet.ini").write_text(
        f"[fleet]\nrooms = lab\nconsent = yes\nturns = 20\ncheck = {check}\n"
        f"[seat ann]\ncommand = {seat}\n"
    )
    flags = "--port", 0, "--commission", "Name a colour.", "--until-done"
    with agora_process("fleet", "fleet.ini", *flags, cwd=folder) as process:

        def finish():
            (folder / "go").touch()
            assert process.wait(30) == 0

        process.link = re.search(r"http\S+", process.expect("Watch"))[0]
        process.finish = finish
        until((folder / "begun").exists)
        yield process


def test_a_hidden_tab_says_that_the_fleet_finished_and_keeps_delivery_and_cost(owner, tmp_path):
    with running_fleet(tmp_path) as fleet:
        owner.page.goto(f"{fleet.link}/talk")
        expect(owner.main).to_contain_text("Name a colour.")
        owner.page.evaluate(HIDE)
        fleet.finish()
    owner.look_again()
    expect(owner.header).to_contain_text("The fleet has finished. Its hub is off")
    owner.follow("now")
    expect(owner.panel("Commissions")).to_contain_text(re.compile("delivered.*blue.*accepted"))
    expect(owner.tile("Spent")).to_contain_text("1 of 20 turns")
    expect(owner.tile("Needs you")).to_contain_text("Nothing")
    assert owner.page.evaluate("alarms") == []


def test_tabs_share_one_long_poll_and_all_learn_of_the_end(owner, tmp_path):
    if owner.browser_name != "chromium":
        pytest.skip("one browser will do")
    with running_fleet(tmp_path) as fleet, ExitStack() as stack:
        pages = [stack.enter_context(closing(owner.page.context.new_page())) for _ in range(3)]
        urls = []
        for page in pages:
            page.on("request", lambda request: urls.append(request.url))
            page.goto(fleet.link)
            expect(page.locator("main")).to_contain_text("Name a colour.")
            page.evaluate(HIDE)
        assert sum("wait=" in url for url in urls) == 1
        fleet.finish()
        for page in pages:
            expect(page.locator("header")).to_contain_text("The fleet has finished.")


def test_a_fleet_that_is_killed_is_not_said_to_have_finished(owner, tmp_path):
    with running_fleet(tmp_path) as fleet:
        owner.page.goto(fleet.link)
        expect(owner.main).to_contain_text("Name a colour.")
    owner.look_again()
    expect(owner.header).to_contain_text("The hub does not answer.")
