"""Claude Code, Codex and Gemini CLI, as `fleet` runs them, against the stand-in model. Linux only.

They come from `npm install --prefix .ci`, or from the directory that AGORA_HOSTS names. Each gets a
scratch home, a made-up key, and the stand-in as its proxy, which lets nothing through.
"""

import json
import os
import shutil
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from stand_in import StandIn

import agora
from test_agora import agora_process, ledger_of, until

PROGRAMS = Path(os.environ.get("AGORA_HOSTS") or Path(__file__).parent / "node_modules/.bin")
HOSTS = ["claude", "codex", "gemini"]
CODEX_SETTINGS = """
model_provider = "stand-in"
check_for_update_on_startup = false
analytics.enabled = false
[model_providers.stand-in]
name = "stand-in"
base_url = "{}/v1"
wire_api = "responses"
env_key = "OPENAI_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""
GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False},
    "model": {"name": "gemini-2.5-pro"},
}


def scratch_environment(home, url):
    for folder in ".codex", ".gemini":
        (home / folder).mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url))
    (home / ".gemini/settings.json").write_text(json.dumps(GEMINI_SETTINGS))
    # A Gemini seat has a home of its own. Its login is found there only if the link to it works.
    (home / ".gemini/.env").write_text("GEMINI_API_KEY=made-up\n")
    return {
        "HOME": str(home),
        "PATH": f"{PROGRAMS.absolute()}:{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        "NO_PROXY": "127.0.0.1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        **dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], "made-up"),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], url),
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], url),
        **dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"], "1"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


class Stage:
    """A folder with a space in its name, a stand-in that plays `script`, and a fleet to run."""

    def __init__(self, folder, resources):
        self.work = folder / "my work"
        self.work.mkdir()
        self.data = self.work / "agora-data"
        self.home = folder / "home"
        self.script = None
        self.model = resources.enter_context(closing(StandIn(lambda seat: self.script(seat))))
        self.environment = scratch_environment(self.home, self.model.url)

    def fleet(self, seats, *flags, arguments=None):
        text = "[fleet]\nrooms = lab\nconsent = yes\nturns = 60\ndollars = 50\n"
        for name, host in seats.items():
            text += f"[seat {name}]\nhost = {host}\nargs = {(arguments or {}).get(name, '')}\n"
        (self.work / "fleet.ini").write_text(text)
        words = ["fleet", "fleet.ini", "--port", 0, *flags]
        return agora_process(*words, cwd=self.work, env=self.environment, seconds=150)

    def call(self, seat, operation, **fields):
        """Beside the seat's own reading, of which it takes nothing."""
        with agora.Client(self.data / f"seats/{seat}.json") as client:
            return client._request(operation, fields)

    def say(self, text, **fields):
        return self.call("owner", "send", room_id="lab", text=text, idempotency_key=text, **fields)

    def ledger(self, seat):
        return ledger_of(self.data / "seats" / seat)

    def processes(self):
        """The command lines of all that run in the folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cwd").readlink() == self.work:
                    found.append((process / "cmdline").read_text())
        return found


@pytest.fixture
def stage(tmp_path):
    assert sys.platform == "linux"
    assert all((PROGRAMS / host).exists() for host in HOSTS), "run `npm install --prefix .ci`"
    with ExitStack() as resources:
        yield Stage(tmp_path, resources)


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
            yield "send", lab | {"text": f"I am {name}.", "answers": [asks[0]["ask_id"]]}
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
        assert fleet.stdout.read() == "  | Four parts.\n" and fleet.wait(30) == 0
    assert not [line for line in fleet.lines if "failed" in line]
    assert stage.processes() == [] and [path.read_text() for path in users_settings] == before
    with agora.serve(stage.data, port=0):
        messages = stage.call("owner", "history", **lab)["events"]
        files = stage.call("owner", "files", **lab)["files"]
    assert {m["sender"]: m["text"] for m in messages if "I am" in m["text"]} == {
        name: f"I am {name}." for name in hands
    }
    assert {f["path"]: f["updated_by"] for f in files} == {f"{name}.md": name for name in hands}
    for seat in seats:
        ledger = stage.ledger(seat)
        assert ledger["turns"] >= 2
        assert stage.model.prompts[seat] == list(range(1, ledger["turns"] + 1))  # one conversation
        assert (ledger["tokens"], ledger["estimated_turns"]) == (stage.model.tokens[seat], 0)
    log = (stage.data / "seats/chief.log").read_text().splitlines()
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


def test_a_401_shows_with_its_reason_and_a_lost_conversation_starts_anew(stage):
    def refuse(seat):
        raise PermissionError("That API key is revoked.")
        yield

    def look(seat):
        yield "inbox", {}

    seats = {host: host for host in HOSTS}
    stage.script = refuse
    with agora.serve(stage.data, port=0):
        with stage.fleet(seats, "--commission", "Go.", "--until-done") as fleet:
            fleet.expect("no seat can go on")
            assert fleet.wait(30) == 3
        for seat in agora._as_steward(stage.data, "overview")["seats"]:
            if seat["fellow_id"] in HOSTS:
                assert seat["activity"] == "failing" and "API key is revoked" in seat["detail"]
        for host in HOSTS:
            with agora.Client(stage.data / f"seats/{host}.json") as client:
                lost = {"conversation": "11111111-1111-4111-8111-111111111111"}
                client._remember("driver", client._recall("driver") | lost)
        stage.script = look
        with stage.fleet(seats) as fleet:
            for _ in HOSTS:
                assert "operator done" in fleet.expect(": turn 2 ")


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
