"""A stage for Claude Code, Codex and Gemini CLI, with the stand-in as their model. Linux only.

They come from `npm install --prefix .ci`, or from the directory that AGORA_HOSTS names. Each gets a
scratch home, a made-up key, and the stand-in as its proxy, which lets nothing through.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from stand_in import StandIn, strings_in

import agora
from test_agora import agora_process, ledger_of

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
    "general": {"enableAutoUpdate": False, "maxAttempts": 1},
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


def processes_in(folder):
    """The command lines of all that run there, by process id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder:
                found[int(process.name)] = (process / "cmdline").read_text()
    return found


def kill_turn_in(folder):
    """With no warning, as when memory runs out. A turn's processes all carry AGORA_TURN."""
    for pid in processes_in(folder):
        with suppress(OSError):
            if b"AGORA_TURN=" in Path(f"/proc/{pid}/environ").read_bytes():
                os.kill(pid, signal.SIGKILL)


def look(seat):
    """The script of the least turn that ends well."""
    yield "inbox", {}


class Stage:
    """A folder with an awkward name, a stand-in that plays `script`, and seats to run."""

    def __init__(self, folder, resources):
        self.resources = resources
        self.work = folder / "my work [2026]"
        self.work.mkdir()
        self.data = self.work / "agora-data"
        self.home = folder / "home"
        self.script = look
        self.machine = []  # the words that run a command as another kind of user
        self.model = resources.enter_context(closing(StandIn(lambda seat: self.script(seat))))
        self.environment = scratch_environment(self.home, self.model.url)

    def agora(self, *words):
        options = {"cwd": self.work, "env": self.environment, "machine": self.machine}
        return agora_process(*words, seconds=150, **options)

    def fleet(self, seats, *flags, arguments=None, dollars=50):
        text = f"[fleet]\nrooms = lab\nconsent = yes\nturns = 60\ndollars = {dollars}\n"
        for name, host in seats.items():
            text += f"[seat {name}]\nhost = {host}\nargs = {(arguments or {}).get(name, '')}\n"
        (self.work / "fleet.ini").write_text(text)
        return self.agora("fleet", "fleet.ini", "--port", 0, *flags)

    def need_codex_sandbox(self):
        command = ["codex", "sandbox", "--", "true"]
        if subprocess.run(command, cwd=self.work, env=self.environment, timeout=60).returncode:
            pytest.skip("Codex's sandbox needs user namespaces")

    def call(self, seat, operation, **fields):
        """Not for `inbox`, which would take from the seat's own reading."""
        with agora.Client(self.data / f"seats/{seat}.json") as client:
            return client.call(operation, **fields)

    def say(self, text, **fields):
        return self.call("owner", "send", room_id="lab", text=text, **fields)

    def ledger(self, seat):
        return ledger_of(self.data / "seats" / seat)

    def log(self, seat):
        return (self.data / f"seats/{seat}.log").read_text()

    def processes(self):
        return list(processes_in(self.work).values())


class LoneSeat:
    """A hub, and one seat that has its host's name and gets one turn at a time from `drive`."""

    def __init__(self, stage, host):
        self.stage = stage
        self.host = host
        self.told_file = stage.home / "told"
        self.told_file.touch()
        stage.resources.enter_context(agora.serve(stage.data, port=0))
        for name in host, "owner":
            agora._admit_seat(stage.data, name, ["lab"], operator=name == "owner", consent=True)
        stage.call(host, "join", room_id="lab")
        stage.say("Are you there?", data={"asks": [{"to": host}]})

    def driver(self, script, *flags):
        self.stage.script = script
        self.stage.call("owner", "ring", fellow_id=self.host)
        words = ["drive", "--once", "--seat", self.host, "--host", self.host]
        return self.stage.agora(*words, "--notify", f"tee -a '{self.told_file}'", *flags)

    def turn(self, script, *flags):
        """Returns the driver's line on how the last turn of its pass ended."""
        with self.driver(script, *flags) as driver:
            printed = driver.stdout.read()
        print(printed)
        return re.findall(r"Z turn-(.*)", printed)[-1]

    def shown(self):
        seats = agora._as_steward(self.stage.data, "overview")["seats"]
        return next(seat for seat in seats if seat["fellow_id"] == self.host)

    def told(self):
        """The texts that `notify` got."""
        return [json.loads(line)["text"] for line in self.told_file.read_text().splitlines()]

    def ledger(self):
        return self.stage.ledger(self.host)

    def served(self):
        return self.stage.model.tokens[self.host]

    def last_request(self):
        """All of its text: the conversation, and the tools."""
        return "\n".join(strings_in(self.stage.model.requests[self.host]))

    def prompts(self):
        """For each turn, how many its conversation held."""
        return self.stage.model.prompts[self.host]


@pytest.fixture
def stage(tmp_path):
    assert sys.platform == "linux"
    assert all((PROGRAMS / host).exists() for host in HOSTS), "run `npm install --prefix .ci`"
    with ExitStack() as resources:
        yield Stage(tmp_path, resources)


@pytest.fixture(params=HOSTS)
def seat(stage, request):
    return LoneSeat(stage, request.param)


def only(*hosts):
    """For a test of `seat` that not every host can take."""
    return pytest.mark.parametrize("seat", hosts, indirect=True)
