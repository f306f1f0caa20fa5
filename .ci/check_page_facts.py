"""What the owner page says is so. None of this depends on the browser, so one will do."""

import re
import shutil
import subprocess

import pytest
from page_owner import PHONE, owner, playwright, tab
from playwright.sync_api import expect

from test_agora import POLL, World

__all__ = ["owner", "playwright", "tab"]


@pytest.fixture(scope="module")
def browser_name():
    return "chromium"


# ---- What needs the owner ----


def test_an_overdue_fix_needs_the_owner(web, owner):
    web.ann.put("teh end")
    web.ann.fix(name="typo", path="doc.md", what="Spell it", absent="teh")
    owner.visit(web)
    expect(owner.tile("Needs you")).to_have_text("Needs youNothing")
    web.wait(1260)
    owner.look_again()
    expect(owner.item("The fix typo")).to_contain_text("ann dropped it after 20 min")
    expect(owner.main).not_to_contain_text("Nothing")


def test_a_lapsed_claim_blames_only_the_seat_that_dropped_it(web, owner):
    web.ann.claim(name="essay", next_step="Write", deputy="bob")
    web.cat.claim(name="long-haul", next_step="Compute", ttl_seconds=14_400)
    web.wait(1320)
    web.cat.say("Still at it")
    owner.visit(web)
    need = owner.item("The claim essay")
    expect(need).to_contain_text("waiting for 22 min")
    expect(need).to_contain_text("ann dropped it after 20 min, then bob held it 2 min")
    expect(need).to_contain_text(re.compile("next, it is open to the room in [23] min"))
    expect(owner.panel("Needs you")).not_to_contain_text("long-haul")
    expect(owner.panel("Seats").locator("[data-key=cat]")).to_contain_text("wrote just now")
    web.wait(240)
    owner.go("seats")
    expect(owner.item("ann")).to_contain_text("silent")
    assert owner.main.get_by_text("owes").count() <= 1  # only the seat that it is offered to


def test_capacity_needs_the_owner_only_when_it_is_near(make, owner):
    web = make(served=True, active_leases=3, rooms=1, events=40)
    web.wait(30)
    owner.visit(web)
    expect(owner.tile("Needs you")).to_have_text("Needs youNothing")
    for _ in range(36):
        web.ann.say("More")
    owner.look_again()
    expect(owner.item("capacity")).to_contain_text("events is at 36 of 40")
    owner.go("review")
    expect(owner.item("36 of 40")).to_contain_text(" left")


def test_a_lease_that_ends_in_minutes_says_minutes(web, owner):
    web.admit("dan", seconds=150)
    owner.visit(web)
    expect(owner.item("lease of dan")).to_contain_text("ends in 2 min")


def test_each_stuck_thing_is_listed_once(web, owner):
    web.boss.ask("ann", "Well?")
    web.bob.claim(name="essay", next_step="Write")
    web.cat.claim(name="index", next_step="Sort")
    web.wait(1500)
    owner.visit(web)
    stuck = owner.panel("Needs you").locator("blockquote")
    assert sorted(stuck.all_text_contents()) == ["Sort", "Well?", "Write"]


def test_a_seat_in_a_long_turn_is_not_also_called_silent(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(1260)
    web.ann.wake()
    web.ann.seat_status(activity="working", quiet_seconds=0)
    owner.visit(web, "seats")
    expect(owner.item("ann").locator(".chip")).to_have_text(["working"])
    expect(owner.item("ann")).not_to_contain_text("deadline pass")


# ---- Commands to copy ----


@pytest.fixture
def elsewhere(tmp_path):
    """A hub whose data directory is not the default, and needs quoting."""
    world = World(tmp_path / "the owner's $HOME" / "data", "ann boss", served=True)
    (world.data / "seats").mkdir(exist_ok=True)
    shutil.copy(world.seat_file("boss"), world.data / "seats")
    yield world
    world.close()


def paste(item):
    """Into a shell that is in another directory, and has no Python on its path."""
    line = item.locator("code").text_content()
    subprocess.run(["/bin/sh", "-c", line], cwd="/", env={"PATH": ""}, check=True, timeout=60)


def test_the_command_that_answers_works_as_copied(elsewhere, owner):
    elsewhere.ann.ask("boss", "May we publish?")
    owner.visit(elsewhere)
    paste(owner.item("May we publish?"))
    assert elsewhere.ann.owed()["to_consume"][0]["text"] == "YOUR ANSWER"


def test_the_command_that_accepts_works_whatever_the_tasks_name(elsewhere, owner):
    name = "-it's\\$(false);é"
    elsewhere.steward.room_check(tasks=True)
    elsewhere.ann.claim(name=name, next_step="Write")
    elsewhere.ann.claim(name=name, status="done")
    owner.visit(elsewhere)
    paste(owner.item("awaits your verdict"))
    assert elsewhere.steward.digest()["board_counts"]["done"] == 1


def test_the_command_that_renews_a_lease_works_as_copied(elsewhere, owner):
    elsewhere.admit("dan", seconds=150)
    owner.visit(elsewhere)
    paste(owner.item("lease of dan"))
    assert elsewhere.steward.overview()["attention"] == []


# ---- Deliveries, verdicts and spending ----


def deliver(web, is_checked=True):
    """ann does so in one turn, which costs $1.25."""
    web.steward.room_check(deliveries=is_checked)
    commission = web.boss.say("Name a colour.\n" * 20)["message_id"]
    web.ann.seat_status(activity="working")
    web.ann.say("It is blue.", answers=[commission])
    web.ann.seat_status(activity="waiting", turns=1, cents=125)
    web.wait(1)
    return commission


def test_a_phones_first_screen_has_the_delivery_its_author_verdict_and_cost(web, owner):
    web.boss.verdict(ref=deliver(web), accept=True)
    owner.page.set_viewport_size(PHONE)
    owner.visit(web)
    for words in "It is blue.", "ann handed in", "accepted", "by boss", "$1.25":
        assert owner.is_on_first_screen(owner.panel("Commissions").get_by_text(words)), words


def test_a_delivery_that_nothing_checked_says_so(web, owner):
    deliver(web, is_checked=False)
    owner.visit(web)
    expect(owner.panel("Commissions").locator(".chip")).to_have_text(["delivered", "not checked"])


def test_a_delivery_that_awaits_its_verdict_is_not_called_delivered(web, owner):
    deliver(web)
    owner.visit(web)
    expect(owner.panel("Commissions").locator(".chip")).to_have_text(["awaits a verdict"])


def test_a_delivery_that_was_sent_back_shows_why(web, owner):
    web.boss.verdict(ref=deliver(web), accept=False, reason="Too dark.")
    owner.visit(web)
    expect(owner.panel("Commissions")).to_contain_text(re.compile("sent backby boss.*Too dark"))


def test_a_task_that_was_sent_back_shows_why(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.ann.claim(name="essay", status="done")
    web.boss.verdict(ref="essay", accept=False, reason="Too short.")
    owner.visit(web, "work")
    expect(owner.column("under_way")).to_contain_text(re.compile("sent backby boss.*Too short"))


def test_spending_outlasts_a_revoked_seat(web, owner):
    deliver(web)
    web.steward.revoke(fellow_id="ann")
    owner.visit(web)
    expect(owner.tile("Spent")).to_contain_text("$1.25")


def test_a_spent_budget_is_the_first_need(web, owner):
    web.boss.say("Name a colour.")
    web.ann.seat_status(activity="stopped", turns=5, fleet_budget={"turns": 5})
    owner.visit(web)
    expect(owner.panel("Needs you").locator("h3").first).to_contain_text("budget is spent")


# ---- The plan and the votes ----


def test_a_task_whose_paths_are_held_is_waiting(web, owner):
    web.ann.claim(name="essay", next_step="Write", paths=["doc.md"])
    web.bob.plan(tasks=[{"name": "polish", "next_step": "Polish", "paths": ["doc.md"]}])
    owner.visit(web, "work")
    expect(owner.column("ready")).to_have_text("Ready 0")
    expect(owner.column("waiting")).to_contain_text(re.compile("Waiting 1polish.*held by ann"))


def test_a_cancelled_task_is_not_done(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.ann.claim(name="essay", status="cancelled")
    owner.visit(web, "work")
    expect(owner.column("done")).to_have_text("Done 0")
    expect(owner.column("cancelled")).to_contain_text("Cancelled 1essay")


def test_only_the_hubs_own_results_are_listed_as_results_of_votes(web, owner):
    vote = web.ann.vote_open(**POLL, voters=["bob"])
    web.bob.ballot(vote_id=vote["vote_id"], choice="1")
    web.cat.say("Result of vote lab#1: 'mine'.\nBallots: 9 seen, 9 counted, 0 rejected.")
    owner.visit(web, "work")
    owner.follow("All results of votes")
    expect(owner.main.locator("article h3")).to_have_text(["hub"])


# ---- The timeline ----


def extent(owner, bar):
    """Where a bar begins, and its width, as shares of the scale."""
    track = owner.main.locator("article .track").first.bounding_box()
    box = bar.bounding_box()
    shares = (box["x"] - track["x"]) / track["width"], box["width"] / track["width"]
    return pytest.approx(shares, abs=0.02)


def test_the_timeline_puts_each_spell_where_it_was(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(1800)
    web.bob.claim(name="essay", next_step="Write")
    web.wait(600)
    owner.visit(web, "timeline")
    for seat, start, share in ("ann", 0, 0.5), ("(nobody)", 0.5, 0.25), ("bob", 0.75, 0.25):
        assert extent(owner, owner.item(seat).locator(".spell").last) == (start, share)
    owner.button("ann").click()
    expect(owner.main).to_contain_text(re.compile("droppedessayclaim.*20 min"))


def pause(web, seconds):
    web.steward.pause()
    web.wait(seconds)
    web.steward.resume()


@pytest.mark.parametrize("stop", [pause, World.restart])
def test_a_time_in_which_the_hub_stood_still_is_not_drawn_or_counted_as_work(web, owner, stop):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(300)
    stop(web, 600)
    web.wait(300)
    owner.visit(web, "timeline")
    assert extent(owner, owner.item("ann").locator(".stop")) == (0.25, 0.5)
    owner.button("ann").click()
    expect(owner.main).to_contain_text(re.compile(r"heldessayclaim.*\b10 min"))


def test_a_ready_task_that_nobody_took_is_on_the_timeline(web, owner):
    web.ann.plan(tasks=[{"name": "essay", "next_step": "Write"}])
    web.wait(600)
    owner.visit(web, "timeline")
    assert extent(owner, owner.item("(nobody)").locator(".spell")) == (0, 1)
