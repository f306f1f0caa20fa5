"""Each way in which a turn fails, as each real host says it: what it costs, and what follows."""

import json
import re
import shlex
import shutil
import threading
import time

import pytest
import stand_in
from hosts import HOSTS, PROGRAMS, kill_turn_in, look, only, seat, stage
from stand_in import (
    REJECTION,
    BadLogin,
    Barred,
    Blocked,
    Down,
    ExpiredKey,
    Hang,
    MidStreamLimit,
    NoCredit,
    OutOfCredits,
    Overloaded,
    RateLimit,
    Rejected,
    TooLarge,
    TooLong,
    UsageLimit,
)

from test_agora import ledger_of, until

__all__ = ["seat", "stage"]

NOTHING = {"turns": 0, "tokens": 0, "dollars": 0, "estimated_turns": 0}
CONVERSATIONS = {  # where each host keeps them
    "claude": "home/.claude/projects",
    "codex": "home/.codex/sessions",
    "gemini": "my work [2026]/agora-data/seats/gemini.home/.gemini/tmp",
}


def refused(failure, after=0):
    """A script that fails, after so many good requests."""

    def script(name):
        for _ in range(after):
            yield "inbox", {}
        raise failure

    return script


def subscribe(seat):
    """Only a subscription is told of Claude's limits."""
    del seat.stage.environment["ANTHROPIC_API_KEY"]
    seat.stage.environment["CLAUDE_CODE_OAUTH_TOKEN"] = "made-up"


def has_the_guide(seat):
    return "Start each turn with" in seat.last_request()


# ---- The provider refuses ----


@pytest.mark.parametrize(
    ("seat", "failure", "told"),
    [
        ("claude", RateLimit(), "is failing"),
        ("claude", Hang(0), "is failing"),
        ("claude", NoCredit(), "has no credit"),
        ("claude", Barred(), "cannot log in"),
        ("claude", TooLarge(), "too large"),
        ("claude", Rejected(), REJECTION),
        ("codex", Down(), "is failing"),
        ("codex", MidStreamLimit(), "rate limit exceeded"),
        ("codex", NoCredit(), "has no credit"),
        ("codex", OutOfCredits(), "has no credit"),
        ("codex", Rejected(), REJECTION),
        ("gemini", RateLimit(), "is failing"),
        ("gemini", ExpiredKey(), "cannot log in"),
        ("gemini", Blocked(), "safety settings"),
    ],
    indirect=["seat"],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_refusal_costs_nothing_and_is_told_for_what_it_is(seat, failure, told):
    is_passing = not re.search("credit|log in", told)
    assert seat.turn(refused(failure)).endswith("in 30 s" if is_passing else "in 5 min")
    assert seat.ledger() == NOTHING
    assert seat.shown()["activity"] == ("failing" if is_passing else "stopped")
    (text,) = seat.told()
    assert told in text


@only("claude", "codex")
def test_a_host_that_tries_again_by_itself_in_vain_costs_nothing(seat):
    seat.stage.environment["CLAUDE_CODE_MAX_RETRIES"] = "3"
    settings = seat.stage.home / ".codex/config.toml"
    settings.write_text(settings.read_text().replace("retries = 0", "retries = 1"))
    line = seat.turn(refused(Overloaded() if seat.host == "claude" else Down()))
    assert len(seat.prompts()) > 1 and line.endswith("next try in 30 s")
    assert seat.host != "claude" or "Repeated 529" in line
    assert seat.ledger() == NOTHING


@only("claude")
def test_a_request_that_times_out_costs_nothing(seat):
    seat.stage.environment["API_TIMEOUT_MS"] = "1000"
    assert "timed out" in seat.turn(refused(Hang()))
    assert seat.ledger() == NOTHING


@only("codex")
def test_a_warning_before_a_refusal_is_no_work(seat):
    seat.turn(refused(BadLogin()), "--", "--model", "a-model-that-it-does-not-know")
    assert re.search('"item.completed".*"type":"error"', seat.stage.log("codex"))
    assert seat.ledger() == NOTHING


@only("claude")
def test_a_limit_that_extra_usage_pays_for_is_not_waited_out(seat):
    subscribe(seat)
    seat.stage.model.reply_headers = stand_in.subscription_spent(overage_status="allowed")
    assert seat.turn(refused(Down(), after=1)).endswith("next try in 30 s")
    assert '"isUsingOverage":true' in seat.stage.log("claude")


@only("claude")
def test_a_subscription_that_is_out_of_credits_stops_the_seat(seat):
    subscribe(seat)
    seat.turn(refused(OutOfCredits()))
    assert seat.shown()["activity"] == "stopped"
    assert seat.ledger() == NOTHING


@only("codex")
def test_codex_waiting_for_a_network_is_ended_and_costs_nothing(seat):
    seat.stage.model.close()
    assert "no sign of life" in seat.turn(look, "--idle-seconds", 5)
    assert seat.ledger() == NOTHING


def test_a_usage_limit_stops_the_seat_until_its_reset_and_costs_nothing(seat):
    seat.stage.environment["TZ"] = "JST-9"
    subscribe(seat)
    reset = time.time() + 2 * 3600
    seat.turn(refused(UsageLimit(reset)))
    shown = seat.shown()
    in_tokyo = [time.gmtime(reset + 9 * 3600 + late) for late in (0, 60)]
    assert shown["activity"] == "stopped"
    assert shown["detail"].startswith(
        tuple(time.strftime("it waits until %b %d %H:%M", each) for each in in_tokyo)
    )
    assert seat.told() == [f"{seat.host} has stopped: {shown['detail']}"]
    assert seat.ledger() == NOTHING


def test_a_bad_login_is_told_to_the_owner_costs_nothing_and_ends_the_run(stage):
    stage.script = refused(BadLogin("That API key is revoked."))
    with stage.fleet(
        {host: host for host in HOSTS}, "--commission", "Go.", "--until-done"
    ) as fleet:
        fleet.expect("lab#1 is not delivered. No seat can go on")
        for _ in HOSTS:
            fleet.expect("That API key is revoked.")
        assert fleet.wait(30) == 3
    told = re.findall(r"! (\w+) cannot log in. Log in to \1 again", "".join(fleet.lines))
    assert sorted(told) == HOSTS
    assert ledger_of(stage.data / "fleet") == NOTHING


def test_a_missing_login_stops_the_seat_and_is_told_with_its_remedy(seat):
    for key in "ANTHROPIC_API_KEY", "OPENAI_API_KEY":
        del seat.stage.environment[key]
    (seat.stage.home / ".gemini/.env").unlink()
    seat.turn(look)
    (told,) = seat.told()
    assert f"Log in to {seat.host} again" in told
    assert seat.shown()["activity"] == "stopped"
    assert seat.ledger() == NOTHING


# ---- The conversation ----


def test_a_conversation_that_is_too_long_gives_way_to_a_fresh_one_at_once(seat):
    def only_when_fresh(name):
        if seat.prompts()[-1] > 1:
            raise TooLong()
        yield "inbox", {}

    seat.turn(look)
    assert seat.turn(only_when_fresh).startswith("done")
    assert seat.prompts()[-1] == 1 and has_the_guide(seat)
    turns = 3 if seat.host == "claude" else 2  # which is served a try at compacting it
    assert (seat.ledger()["turns"], seat.ledger()["tokens"]) == (turns, seat.served())


def test_a_conversation_that_is_gone_gives_way_to_a_fresh_one_at_once(seat, tmp_path):
    seat.turn(look)
    shutil.rmtree(tmp_path / CONVERSATIONS[seat.host])
    assert seat.turn(look).startswith("done")
    assert seat.prompts() == [1, 1] and has_the_guide(seat)
    assert (seat.ledger()["turns"], seat.ledger()["tokens"]) == (2, seat.served())


def test_a_first_turn_whose_driver_is_killed_keeps_its_conversation(seat):
    is_thinking = threading.Event()

    def think(name):
        yield "inbox", {}
        is_thinking.set()
        raise Hang()

    memory = seat.stage.data / f"seats/{seat.host}.driver"
    with seat.driver(think) as driver:
        assert is_thinking.wait(60)
        until(lambda: json.loads(memory.read_bytes())["conversation"])  # it looks at intervals
        driver.kill()
    assert seat.turn(look).startswith("done")
    if seat.host != "gemini":  # which cannot resume such a turn, and so begins afresh
        assert seat.prompts() == [1, 2]


# ---- The host hangs ----


@only("claude")
def test_a_host_that_reports_its_result_and_stays_is_ended_and_its_result_stands(seat):
    wrapper = seat.stage.home / seat.host
    program = shlex.quote(str((PROGRAMS / seat.host).absolute()))
    wrapper.write_text(f'#!/bin/sh\n{program} "$@"\n[ -z "$AGORA_TURN" ] || sleep 171\n')
    wrapper.chmod(0o755)
    seat.stage.environment["PATH"] = f"{wrapper.parent}:{seat.stage.environment['PATH']}"
    assert seat.turn(look).startswith("done")
    assert seat.ledger()["tokens"] == seat.served()
    assert seat.stage.processes() == []


@only("claude", "codex")
def test_a_host_that_goes_quiet_is_ended_has_failed_and_is_charged_once(seat):
    line = seat.turn(refused(Hang(), after=1), "--idle-seconds", 5)
    assert line.startswith("failed") and "no sign of life for 5 s" in line
    assert seat.ledger()["turns"] == 1 and seat.ledger()["tokens"] >= seat.served()
    assert seat.stage.processes() == []
    seat.turn(look)
    assert (seat.ledger()["tokens"], seat.ledger()["estimated_turns"]) == (seat.served(), 0)


# ---- Money ----


def test_the_ledger_is_right_after_a_failed_turn_and_the_next_good_one(seat):
    assert seat.turn(refused(RateLimit(), after=2)).startswith("failed")
    assert seat.turn(look).startswith("done")
    assert (seat.ledger()["turns"], seat.ledger()["tokens"]) == (2, seat.served())


@only("claude")
def test_claudes_turns_are_booked_as_served_whether_or_not_its_totals_restart(seat):
    """Those of release 2.1.221 do; AGORA_HOSTS can name a directory that holds it."""
    for requests in 1, 2, 3:
        seat.turn(lambda name, requests=requests: (("inbox", {}) for _ in range(requests)))
    assert seat.prompts() == [1, 2, 3] and seat.ledger()["tokens"] == seat.served()


@only("claude", "codex")
def test_a_total_that_follows_a_killed_turn_pays_for_no_less_than_was_served(seat):
    """Codex's covers the killed turn, and Claude's does not. Gemini reports each turn alone."""

    def die(name):
        yield "inbox", {}
        kill_turn_in(seat.stage.work)
        raise Hang(0)

    seat.turn(look)
    assert seat.turn(die).startswith("failed")
    seat.turn(look)
    assert seat.ledger()["tokens"] >= seat.served()


def spend(name):
    while True:
        yield "inbox", {}


@pytest.fixture
def dear_requests(monkeypatch):
    """About 8 cents each."""
    monkeypatch.setattr(stand_in, "INPUT_TOKENS", 20_000)


def test_claude_goes_on_after_it_has_met_its_share(stage, dear_requests):
    def script(name):
        if name == "ann" and stage.model.prompts[name] == [1]:
            yield from spend(name)
        yield "inbox", {}
        if name == "ann":
            yield "send", {"text": "Gone.", "answers": ["lab#1"]}

    stage.script = script
    seats = dict.fromkeys(["ann", "bob"], "claude")
    with stage.fleet(seats, "--commission", "Go.", "--until-done", dollars=1.5) as fleet:
        assert "met its share" in fleet.expect("ann: turn 1 ")
        fleet.expect("ann delivered lab#1")
        assert fleet.wait(30) == 0
    assert not [line for line in fleet.lines if "fail" in line]
    assert stage.model.prompts["ann"] == [1, 2]


def test_claude_passes_a_budget_by_under_one_request_a_seat(stage, dear_requests):
    stage.script = spend
    seats = dict.fromkeys(["ann", "bob", "cy", "di"], "claude")
    with stage.fleet(seats, "--commission", "Go.", "--until-done", dollars=1) as fleet:
        fleet.expect("lab#1 is not delivered. No more turns start")
        assert fleet.wait(30) == 3
    dollars = ledger_of(stage.data / "fleet")["dollars"]
    requests = stage.model.tokens.total() / stand_in.TOKENS_A_REPLY
    print(f"${dollars} for {requests} requests")
    assert 1 <= dollars < 1 + len(seats) * dollars / requests
