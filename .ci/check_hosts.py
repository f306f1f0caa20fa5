"""Claude Code, Codex and Gemini CLI at work, as `fleet` and `drive` run them."""

import json
import re
import subprocess
import sys
import threading

import pytest
from hosts import HOSTS, look, only, seat, stage
from released import write_released
from stand_in import TOKENS_A_REPLY

import agora
from test_agora import ledger_of, until

__all__ = ["seat", "stage"]


def test_three_hosts_take_a_commission_to_its_delivery(stage):
    hands = {"cox": "codex", "cody": "codex", "gem": "gemini", "gemma": "gemini"}
    lab = {"room_id": "lab"}

    def chief():
        owed = stage.call("chief", "owed")
        board = stage.call("chief", "digest", **lab)["board"]
        if owed["from_operator"]:
            asks = [{"to": name} for name in hands]
            yield "send", lab | {"text": "Are you there?", "reply_to": "lab#1", "asks": asks}
        elif len(owed["to_consume"]) == len(hands):
            tasks = [{"name": name, "owner": name, "next_step": "Write it."} for name in hands]
            yield "plan", lab | {"tasks": tasks}
            answers = [answer["message_id"] for answer in owed["to_consume"]]
            yield "send", lab | {"text": "Planned.", "consumes": answers}
        elif len(board["done"]) == len(hands):
            yield "send", lab | {"text": "Four parts.", "answers": ["lab#1"]}

    def hand(name):
        if asks := stage.call(name, "owed")["to_answer"]:
            yield "send", lab | {"text": f"I am {name}.", "answers": [asks[0]["id"]]}
        elif "Write it." in (yield "take", lab):
            yield "file-put", lab | {"path": f"{name}.md", "text": name, "expect_version": 0}
            yield "claim", lab | {"name": name, "status": "done", "result": "Written."}

    def script(seat):
        yield "inbox", {}
        yield from chief() if seat == "chief" else hand(seat)

    stage.script = script
    seats = {"chief": "claude"} | hands
    users_settings = [stage.home / ".codex/config.toml", stage.home / ".gemini/settings.json"]
    before = [path.read_text() for path in users_settings]
    with stage.fleet(seats, "--commission", "Write four parts.", "--until-done") as fleet:
        fleet.expect("chief delivered lab#1:")
        assert fleet.stdout.read().startswith("  | Four parts.\n") and fleet.wait(30) == 0
    assert not [line for line in fleet.lines if "failed" in line]
    assert stage.processes() == [] and [path.read_text() for path in users_settings] == before
    with agora.serve(stage.data, port=0):
        messages = stage.call("owner", "history", **lab)["events"]
        files = stage.call("owner", "files", **lab)["files"]
    assert {m["sender"]: m["text"] for m in messages if "I am" in m["text"]} == {
        name: f"I am {name}." for name in hands
    }
    assert {f["path"]: f["updated_by"] for f in files} == {f"{name}.md": name for name in hands}
    for name in seats:
        ledger = stage.ledger(name)
        assert ledger["turns"] >= 2
        assert stage.model.prompts[name] == list(range(1, ledger["turns"] + 1))  # one conversation
        assert (ledger["tokens"], ledger["estimated_turns"]) == (stage.model.tokens[name], 0)
    log = stage.log("chief").splitlines()
    last_result = json.loads([line for line in log if "total_cost_usd" in line][-1])
    assert stage.ledger("chief")["dollars"] == pytest.approx(last_result["total_cost_usd"])
    assert ledger_of(stage.data / "fleet")["tokens"] == stage.model.tokens.total()


def test_a_message_reaches_each_host_in_mid_turn_and_a_new_debt_sends_it_back(stage):
    """After a tool of the host's own, only the hook can have brought the news."""
    own_tools = {
        "claude": ("Read", {"file_path": str(stage.work / "fleet.ini")}),
        "codex": ("exec_command", {"cmd": "true"}),
        "gemini": ("list_directory", {"dir_path": "."}),
    }
    heard = {}

    def script(seat):
        yield "inbox", {}
        if seat not in heard:
            mention = stage.say(f"Note this, {seat}.", mentions=[seat], data={"fyi": True})
            heard[seat] = [mention["message_id"] in (yield own_tools[seat])]
            (ask,) = stage.say(f"Well, {seat}?", data={"asks": [{"to": seat}]})["ask_ids"]
            heard[seat].append(f"You newly owe {ask}" in (yield None))

    stage.script = script
    agora._set_limits(stage.data, {"sends_per_minute_fellow": 20})
    arguments = {"codex": "--dangerously-bypass-hook-trust"}
    with stage.fleet({host: host for host in HOSTS}, arguments=arguments) as fleet:
        fleet.expect("YOUR COMMISSION")
        stage.say("Wake up.", mentions=HOSTS, data={"fyi": True})
        for _ in HOSTS:
            fleet.expect(": turn 1 for")
        fleet.terminate()
        assert fleet.wait(30) == 0
    assert heard == {host: [True, True] for host in HOSTS}


def test_a_stop_leaves_no_process_behind(stage):
    """Each model leaves a command running in the background, and then thinks for ever."""
    command = "setsid nohup sleep 171 >/dev/null 2>&1 &"
    shells = {
        "claude": ("Bash", {"command": command}),
        "codex": ("exec_command", {"cmd": command + " sleep 1"}),
        "gemini": ("run_shell_command", {"command": command}),
    }
    arguments = {
        "claude": "--allowedTools Bash",
        "codex": "--sandbox danger-full-access",
        "gemini": "--approval-mode yolo",
    }
    thinking, over = set(), threading.Event()

    def script(seat):
        yield shells[seat]
        thinking.add(seat)
        over.wait(60)

    stage.script = script
    seats = {host: host for host in HOSTS}
    with stage.fleet(seats, "--commission", "Go.", arguments=arguments) as fleet:
        until(lambda: len(thinking) == len(HOSTS), 60)
        assert stage.processes().count("sleep\x00171\x00") == len(HOSTS)
        fleet.terminate()
        assert "3 turns" in fleet.expect("Spent in all") and fleet.wait(30) == 0
    over.set()
    assert stage.processes() == []
    assert all(stage.ledger(host)["tokens"] > 0 for host in HOSTS)


@only("codex")
@pytest.mark.parametrize("arguments", [[], ["-c", "agents.enabled=true"]], ids=["ours", "asked"])
def test_codex_has_no_sub_agents_unless_its_owner_asks(seat, arguments):
    """It would not report their tokens."""
    seat.turn(look, "--", *arguments)
    assert ("spawn_agent" in seat.last_request()) == bool(arguments)


@only("codex")
def test_codex_can_call_a_tool_that_is_marked_destructive(seat):
    def script(name):
        yield "inbox", {}
        yield "room-open", {"room_id": "side"}
        yield "room-close", {"room_id": "side"}

    agora._as_steward(seat.stage.data, "delegate", fellow_id="codex", powers=["operational"])
    seat.turn(script)
    rooms = agora._as_steward(seat.stage.data, "overview")["rooms"]
    assert [room["room_id"] for room in rooms if room["closed"]] == ["side"]


@only("codex")
def test_a_full_result_of_quotes_reaches_codex_whole(seat):
    """Codex escapes each quote twice over, and cuts the middle out of what is then too long."""
    lines = [f"line{number:03}" + '"' * 60 for number in range(500)]
    seat.stage.call("owner", "file-put", path="q.txt", text="\n".join(lines), expect_version=0)
    results = []

    def script(name):
        yield "inbox", {}
        results.append((yield "file", {"path": "q.txt"}))

    seat.turn(script)
    numbers = [int(number) for number in re.findall(r"line(\d{3})", results[0])]
    assert len(results[0]) > 29_000 and numbers == list(range(len(numbers)))


@only("claude")
def test_a_slow_sub_agent_of_claudes_is_paid_for_in_the_turns_only_result(seat):
    def script(name):
        yield "inbox", {}
        yield "Agent", {"description": "Count", "prompt": "Count.", "run_in_background": True}

    seat.stage.model.errand_seconds = 1
    seat.turn(script)
    assert seat.stage.log("claude").count('"type":"result"') == 1
    assert seat.ledger()["tokens"] == seat.served() + TOKENS_A_REPLY


def test_seat_files_ledgers_and_conversations_of_the_last_release_go_on_in_the_fence(stage):
    def one_turn_each(*program):
        pipes = {"stdout": subprocess.PIPE, "text": True}
        words = [sys.executable, *program, "fleet", "fleet.ini", "--port", "0"]
        with subprocess.Popen(words, cwd=stage.work, env=stage.environment, **pipes) as fleet:
            watchdog = threading.Timer(150, fleet.terminate)
            watchdog.start()
            try:
                next(line for line in fleet.stdout if "YOUR COMMISSION" in line)
                note = ["send", "--seat", "owner", "--text", "Wake up.", "--fyi", "--mentions"]
                options = {"cwd": stage.work, "env": stage.environment, "check": True}
                subprocess.run([sys.executable, *program, *note, *HOSTS], **options)
                return [next(line for line in fleet.stdout if ": turn " in line) for _ in HOSTS]
            finally:
                watchdog.cancel()
                fleet.terminate()
                fleet.communicate()

    seats = "".join(f"[seat {host}]\nhost = {host}\n" for host in HOSTS)
    (stage.work / "fleet.ini").write_text(
        f"[fleet]\nrooms = lab\nconsent = yes\nturns = 9\n{seats}"
    )
    lines = one_turn_each(write_released(stage.home)) + one_turn_each(agora.__file__)
    assert all(" done " in line for line in lines), lines
    for host in HOSTS:
        assert stage.model.prompts[host] == [1, 2]  # one conversation
        ledger = stage.ledger(host)
        assert (ledger["turns"], ledger["tokens"]) == (2, stage.model.tokens[host])
