"""What the owner page says is so, and the commands that it shows work as copied."""

import re
import shutil
import subprocess
from contextlib import closing
from functools import partial

import pytest
from page_owner import PHONE, SHELL, owner, paste, tab
from playwright.sync_api import expect

import agora
from test_agora import POLL, World, cli, write_config

__all__ = ["owner", "tab"]


def deliver(web, is_checked=True):
    """ann does so in one turn, which costs $1.25."""
    web.steward.room_check(deliveries=is_checked)
    commission = web.boss.say("Name a colour.\n" * 20)["message_id"]
    web.ann.seat_status(activity="working", turns=0, begins={})
    web.ann.plan(tasks=[{"name": "choose", "next_step": "Choose"}])
    web.ann.claim(name=web.ann.take()["name"], status="done")
    web.ann.say("It is blue.", answers=[commission])
    web.ann.seat_status(activity="waiting", turns=1, cents=125)
    web.wait(1)
    return commission


def judge(web, outcome, reason="So."):
    """As a fleet's check does. Returns the call, for more on the same work."""
    (work,) = web.steward.pulse()["checking"]
    call = partial(web.steward.check_result, task_id=work["task_id"], version=work["version"])
    call(outcome=outcome, reason=reason)
    return call


def status_of(world):
    (commission,) = world.steward.overview()["commissions"]
    return commission["status"]


# ---- What needs the owner ----


def test_a_finished_exchange_and_a_revoked_seats_ask_need_nobody(web, owner):
    web.bob.say("Yes.", answers=[web.ann.ask("bob")])
    web.cat.ask("boss", "May we?")
    owner.visit(web)
    expect(owner.tile("Needs you")).to_have_text("Needs you1")
    web.steward.revoke(fellow_id="cat")
    web.wait(600)
    expect(owner.tile("Needs you")).to_have_text("Needs younothing")


def test_an_offline_seat_is_named_with_what_it_owes_and_since_when(web, owner):
    ask = web.ann.ask("bob")
    web.wait(300)
    owner.visit(web)
    expect(owner.item("is offline")).to_contain_text(re.compile(rf"bob.*{ask}.*for \d min"))


def test_work_that_nobody_takes_needs_the_owner_once(web, owner):
    web.bob.claim(name="essay", next_step="Write")
    web.wait(3000)
    owner.visit(web)
    expect(owner.panel("Needs you").locator("article", has_text="essay")).to_have_count(1)


def test_a_failing_seat_needs_the_owner_also_after_its_task_has_passed_on(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(1500)
    web.ann.wake()
    web.ann.seat_status(activity="failing", detail="The host is overloaded.")
    owner.visit(web)
    expect(owner.panel("Needs you")).to_contain_text(re.compile("ann is failing.*overloaded"))


def test_a_check_that_cannot_run_needs_the_owner_and_offers_no_acceptance(web, owner):
    deliver(web)
    web.boss.seat_status(fleet={"state": "running", "checks": True})
    judge(web, "not_judged", "No such program.")
    owner.visit(web)
    expect(owner.panel("Needs you")).to_contain_text("No such program.")
    expect(owner.panel("Needs you")).not_to_contain_text("--accept ")


# ---- Commands to copy ----


@pytest.fixture
def elsewhere(tmp_path):
    """A hub whose data directory is not the default, and needs quoting."""
    data = tmp_path / "the owner's $HOME" / "data"
    with closing(World(data, "ann boss", served=True, events=60)) as world:
        (data / "seats").mkdir(exist_ok=True)
        shutil.copy(world.seat_file("boss"), data / "seats")
        yield world


def test_the_commands_that_answer_accept_and_renew_work_whatever_a_tasks_name(elsewhere, owner):
    name = "-it's\\$(false);é"
    elsewhere.ann.ask("boss", "May we publish?")
    elsewhere.steward.room_check(tasks=True)
    elsewhere.ann.claim(name=name, next_step="Write")
    elsewhere.ann.claim(name=name, status="done")
    elsewhere.admit("dan", seconds=150)
    owner.visit(elsewhere)
    for words in "May we publish?", "awaits your verdict", "lease of dan":
        paste(owner.item(words))
    expect(owner.tile("Needs you")).to_have_text("Needs younothing")
    assert elsewhere.ann.owed()["to_consume"][0]["text"] == "YOUR ANSWER"
    assert elsewhere.steward.digest()["board_counts"]["done"] == 1


def test_capacity_needs_the_owner_when_it_is_near_and_its_command_makes_room(tmp_path, owner):
    with agora.serve(tmp_path, port=0):
        cli("limits", "audit_rows=20", "--data", tmp_path)
        owner.page.goto(cli("owner-link", "--data", tmp_path))
        expect(owner.tile("Needs you")).to_have_text("Needs younothing")
        for operation in ["pause", "resume"] * 9:
            agora.main([operation, "--data", str(tmp_path)])
        paste(owner.item("audit_rows"))
        expect(owner.tile("Needs you")).to_have_text("Needs younothing")


def test_a_hub_with_its_own_config_file_names_that_and_a_command_that_works(elsewhere, owner):
    for _ in range(55):
        elsewhere.ann.say("More")
    owner.visit(elsewhere)
    expect(owner.item("events is at")).to_contain_text("limits.json")
    write_config(elsewhere.data, events=120)
    paste(owner.item("events is at"))
    expect(owner.tile("Needs you")).to_have_text("Needs younothing")


def test_the_commands_that_send_back_and_cancel_work(elsewhere, owner):
    deliver(elsewhere, is_checked=False)
    owner.visit(elsewhere)
    paste(owner.unfold("Send it back"))
    assert elsewhere.ann.owed()["commissions"][0]["sent_back"] == 1
    owner.page.evaluate("() => { navigator.clipboard.writeText = text => { self.copied = text } }")
    owner.button("Copy", owner.unfold("Cancel it")).click()
    subprocess.run(owner.page.evaluate("copied"), check=True, timeout=60, **SHELL)
    assert status_of(elsewhere) == "closed"


def test_the_command_that_starts_the_hub_brings_the_same_link_back(elsewhere, owner):
    elsewhere.ann.say("Still here.")
    owner.visit(elsewhere)
    elsewhere.close()
    line = owner.unfold("To start the hub again").locator("code").text_content()
    owner.follow("talk")
    with subprocess.Popen(f"exec {line}", stdout=subprocess.DEVNULL, **SHELL) as hub:
        try:
            expect(owner.main).to_contain_text("Still here.")
        finally:
            hub.kill()


# ---- Deliveries, verdicts and spending ----


def test_a_phones_first_screen_has_the_delivery_its_author_verdict_and_cost(web, owner):
    web.boss.verdict(ref=deliver(web), accept=True)
    owner.page.set_viewport_size(PHONE)
    owner.visit(web)
    for words in "It is blue.", "ann handed in", "accepted", "by boss", "$1.25":
        assert owner.is_on_first_screen(owner.panel("Commissions").get_by_text(words)), words


def test_a_checks_verdict_is_not_a_persons_and_the_fleets_report_is_shown(web, owner):
    deliver(web)
    check_result = judge(web, "accepted", "It passed.")
    check_result(outcome="report", reason="The branch is agora/lab-1.")
    owner.visit(web)
    words = re.compile("acceptedby the fleet's check.*It passed.*agora/lab-1")
    expect(owner.panel("Commissions")).to_contain_text(words)


def test_a_delivery_leads_to_its_files_as_they_were(web, owner):
    web.ann.put("Blue.\n")
    deliver(web, is_checked=False)
    web.bob.put("Red.\n")
    web.bob.put("Later.\n", "other.md")
    owner.visit(web)
    expect(owner.panel("Commissions").locator(".chip")).to_have_text(["delivered", "not checked"])
    owner.follow("Files as delivered")
    expect(owner.panel("Files as delivered").locator("bdi")).to_have_text(["doc.md"])
    owner.follow("doc.md")
    expect(owner.main.locator(".line")).to_have_text(["1Blue."])


def test_only_a_delivery_that_stands_is_called_delivered(web, owner):
    def await_standing(words):
        expect(owner.tile("Work").locator("strong")).to_have_text(words)
        expect(owner.panel("Commissions").locator(".chip").first).to_have_text(words)

    commission = deliver(web)
    owner.visit(web)
    await_standing("awaits a verdict")
    web.boss.verdict(ref=commission, accept=False, reason="Too dark.")
    await_standing("sent back")
    expect(owner.panel("Commissions")).to_contain_text(re.compile("sent backby boss.*Too dark"))
    web.boss.seat_status(fleet={"state": "spent", "commands": ["go on"]})
    await_standing("stopped")
    expect(owner.panel("Needs you").locator("code")).to_have_text(["go on"])
    web.boss.seat_status(fleet={"state": "running"})
    web.ann.say("It is light blue.", answers=[commission])
    judge(web, "halted")
    await_standing("halted")
    web.boss.verdict(ref=commission, accept=True)
    await_standing("delivered")


def test_a_new_commission_starts_with_nothing_done(web, owner):
    deliver(web, is_checked=False)
    web.boss.say("Name a shape.")
    web.bob.plan(tasks=[{"name": "draw", "next_step": "Draw"}])
    owner.visit(web)
    expect(owner.tile("Work")).to_have_text("Workunder way0 of 1 task done")


def test_spending_outlasts_a_revoked_seat(web, owner):
    deliver(web)
    web.steward.revoke(fellow_id="ann")
    owner.visit(web)
    expect(owner.tile("Spent")).to_contain_text("$1.25")


# ---- The plan and the votes ----


def test_the_plan_tells_held_paths_cancelled_tasks_and_what_was_sent_back(web, owner):
    web.ann.claim(name="essay", next_step="Write", paths=["doc.md"])
    web.ann.claim(name="essay", status="done")
    web.boss.verdict(ref="essay", accept=False, reason="Too short.")
    web.bob.plan(tasks=[{"name": "polish", "next_step": "Polish", "paths": ["doc.md"]}])
    web.cat.claim(name="index", next_step="Sort")
    web.cat.claim(name="index", status="cancelled")
    owner.visit(web, "work")
    expect(owner.column("waiting")).to_contain_text(re.compile("waiting 1polish.*that ann holds"))
    expect(owner.column("ready")).to_have_text("ready 0")
    expect(owner.column("under_way")).to_contain_text(re.compile("sent backby boss.*Too short"))
    expect(owner.column("done")).to_have_text("done 0")
    expect(owner.column("cancelled")).to_contain_text("cancelled 1index")


def test_a_rejected_ballot_is_not_a_missing_one_and_an_unsealed_one_is_not_blank(web, owner):
    vote_id = web.ann.vote_open(**POLL, voters=["ann", "bob", "cat"])["vote_id"]
    web.ann.say(vote={"vote_id": vote_id, "choice": "b"})
    web.bob.say(vote={"vote_id": vote_id, "choice": "neither"})
    owner.visit(web, "work")
    turnout = re.compile("ballot rejected bob . no ballot cat$")
    expect(owner.item("sealed")).to_contain_text(turnout)
    web.ann.vote_close(vote_id=vote_id, force=True)
    expect(owner.item("winner")).to_contain_text(turnout)
    web.cat.say("Result of vote lab#1: 'mine'.")
    owner.go("talk")
    expect(owner.item("lab#2")).to_contain_text(re.compile(f"{vote_id} . choice b"))
    results = owner.main.locator("article", has=owner.page.locator(".chip.good"))
    expect(results.locator("h3")).to_have_text(["hub"])


# ---- The timeline ----


def bars(owner, seat):
    """Those of its last track, each with its word, and its start and width as shares."""
    track = owner.main.locator(f'article[data-key="{seat}"] .track').last
    whole = track.bounding_box()
    found = []
    for bar in track.locator(".spell").all():
        box = bar.bounding_box()
        shares = (box["x"] - whole["x"]) / whole["width"], box["width"] / whole["width"]
        found.append((bar.get_attribute("class").split()[-1], *(round(n, 2) for n in shares)))
    return found


def test_the_timeline_puts_each_spell_where_it_was(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(1800)
    web.bob.claim(name="essay", next_step="Write")
    web.wait(600)
    owner.visit(web, "timeline")
    assert bars(owner, "ann") == [("dropped", 0, 0.5)]
    assert bars(owner, "(nobody)") == [
        ("open", 0.5, 0.12),
        ("open", 0.62, 0.12),
    ]  # on offer, and then not
    assert bars(owner, "bob") == [("active", 0.75, 0.25)]
    expect(owner.unfold("ann")).to_contain_text(re.compile("droppedessayclaim.*20 min"))


def test_the_next_morning_a_commission_fills_its_timeline_and_a_pause_takes_no_room(web, owner):
    commission = web.boss.say("Name a colour.")["message_id"]
    web.ann.say("Mine.", commission)
    web.ann.phase(track="colours", current="draft", next="review")
    web.wait(300)
    web.steward.pause()
    web.wait(6000, step=3000)
    web.steward.resume()
    web.wait(300)
    web.ann.say("It is blue.", answers=[commission])
    web.wait(40_000, step=10_000)
    owner.visit(web, "timeline")
    expect(owner.main).to_contain_text("10 min in all")
    assert sum(width for _, _, width in bars(owner, "ann")) == pytest.approx(1, abs=0.02)


def test_a_paused_seat_is_not_drawn_as_working(web, owner):
    web.ann.claim(name="essay", next_step="Write")
    web.wait(300)
    web.steward.pause(fellow_id="ann")
    web.wait(300)
    owner.visit(web, "timeline")
    assert bars(owner, "ann") == [("active", 0, 0.5), ("paused", 0.5, 0.5)]


def test_the_longest_stall_is_named_and_may_be_a_halted_task(web, owner):
    web.steward.room_check(tasks=True)
    web.ann.claim(name="essay", next_step="Write")
    web.ann.claim(name="essay", status="done")
    judge(web, "halted")
    web.wait(3000, step=1000)
    owner.visit(web, "timeline")
    expect(owner.main).to_contain_text("Longest stall:essay50 min")
