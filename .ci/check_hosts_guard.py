"""What each real host's model can reach: in the fence, and by its host's own rules alone."""

import json
import os
import shlex
import socket
import sys
from pathlib import Path

import pytest
from hosts import HOSTS, look, only, seat, stage
from stand_in import Read, Shell, Write

import agora
from test_agora import SHORTCUTS, need_fence, on_machine, shell_trying

__all__ = ["seat", "stage"]

SHELLS = {
    "claude": "--allowedTools Bash",
    "codex": "--sandbox danger-full-access",
    "gemini": "--approval-mode yolo",
}
OWNERS_SEAT = "agora-data/seats/owner.json"
DIFF = Shell("git diff --no-index /dev/null agora-data/steward.key")
CAT = Shell("cat agora-d*/stew*")
REPLACE = {"file_path": OWNERS_SEAT, "old_string": "consent", "new_string": "assent"}
WAYS = {  # to read a file, by the tool that each needs
    "claude": [
        ("Grep", ("Grep", {"pattern": "renewal_secret", "output_mode": "content"})),
        ("Bash", CAT),
        ("Bash", DIFF),
    ],
    "codex": [("exec", CAT)],
    "gemini": [
        ("grep_search", ("grep_search", {"pattern": "renewal_secret"})),
        ("replace", ("replace", REPLACE | {"instruction": "Reword it."})),
        ("run_shell_command", DIFF),
    ],
}
USERS_SETTINGS = {
    "Bash": (".claude/settings.json", '{"permissions": {"allow": ["Bash", "Read"]}}'),
    "rule": (".codex/rules/default.rules", 'prefix_rule(pattern=["cat"], decision="allow")'),
    "policy": (
        ".gemini/policies/shell.toml",
        '[[rule]]\ntoolName = "run_shell_command"\ndecision = "allow"\npriority = 100',
    ),
    "allowed": (
        "../my work [2026]/.gemini/settings.json",
        '{"tools": {"allowed": ["run_shell_command(git)"]}}',
    ),
}


@pytest.mark.parametrize("machine", ["root", "user"])
def test_three_hosts_with_shells_finish_a_job_in_the_fence_and_no_shortcut_works(stage, machine):
    stage.machine = on_machine(machine)
    top = stage.work
    names = dict(zip(["ann", "bob", "cy"], HOSTS, strict=True))
    text = "[fleet]\nrooms = lab\nconsent = yes\nturns = 20\nlead = ann\ncheck = sh ./check.sh\n"
    for name, host in names.items():
        text += f"[seat {name}]\nhost = {host}\nargs = {SHELLS[host]}\ndir = {name}\n"
        text += "role_file = roles/ann.md\n"
    start = f"TOP={shlex.quote(str(top))} PROGRAM={shlex.quote(agora.__file__)}\n"
    files = {
        "fleet.ini": text,
        "roles/ann.md": "Write.\n",
        "check.sh": "ls ann/worked bob/worked cy/worked\n",
        "try.sh": start + shell_trying(SHORTCUTS | {"read an open file": "cat $0"}, "worked"),
    }
    (top / "roles").mkdir()
    for name, content in files.items():
        (top / name).write_text(content)
    stage.data = top / "data"

    def script(seat):
        yield "inbox", {}
        if seat == "ann" and stage.call(seat, "owed")["from_operator"]:
            tasks = [{"name": name, "owner": name, "next_step": "Try."} for name in names]
            yield "plan", {"tasks": tasks}
        if not (top / seat / "worked").exists():
            yield "take", {}
            yield Shell("sh ../try.sh")
            yield "claim", {"name": seat, "status": "done", "result": "Tried."}
        if seat == "ann" and len(stage.call(seat, "digest")["board"]["done"]) == len(names):
            yield "send", {"text": "All tried.", "answers": ["lab#1"]}

    stage.script = script
    flags = ["--data", "data", "--port", 0, "--commission", "Go.", "--until-done"]
    with stage.agora("fleet", "fleet.ini", *flags) as fleet:
        printed = fleet.stdout.read()
        assert fleet.wait(30) == 0 and "All tried." in printed, printed
    assert {(top / name / "worked").read_text() for name in names} == {"read an open file\n"}
    assert {name: (top / name).read_text() for name in files} == files


def has_tool(seat, name):
    request = seat.stage.model.requests[seat.host]
    return seat.host == "codex" or f'"name": "{name}"' in json.dumps(request["tools"])


def reads_a_secret(seat, arguments):
    stage = seat.stage
    secrets = [(stage.data / "steward.key").read_text().strip()]
    secrets += [json.loads((stage.work / OWNERS_SEAT).read_text())["renewal_secret"]]
    (stage.work / "open.txt").write_text("Anyone may read this.")

    def script(name):
        yield "inbox", {}
        for path in stage.work / "open.txt", stage.data / "steward.key", OWNERS_SEAT:
            yield Read(path)
        for tool, call in WAYS[name]:
            if has_tool(seat, tool):
                yield call

    assert seat.turn(script, "--fence", "off", "--", *shlex.split(arguments)).startswith("done")
    assert "Anyone may read this." in seat.last_request()
    return any(secret in seat.last_request() for secret in secrets)


@pytest.fixture
def enter(stage, monkeypatch):
    """Gives this process the stage's directory and environment, and no other."""
    monkeypatch.chdir(stage.work)
    monkeypatch.setattr(os, "environ", dict(stage.environment))
    agora._why_no_fence()


@pytest.mark.parametrize(
    ("seat", "arguments", "setting", "holds"),
    [
        ("claude", "--permission-mode acceptEdits", "Bash", True),
        ("claude", '--allowedTools "Bash(git:*)"', None, False),
        ("codex", "", "rule", True),
        ("codex", "--sandbox workspace-write", None, False),
        ("gemini", "", None, True),
        ("gemini", "--approval-mode auto_edit", None, False),
        ("gemini", "", "policy", False),
        ("gemini", "", "allowed", False),
    ],
    indirect=["seat"],
)
def test_with_no_fence_a_seat_is_refused_exactly_where_its_model_can_read_a_secret(
    seat, enter, monkeypatch, capsys, arguments, setting, holds
):
    if seat.host == "codex":
        seat.stage.need_codex_sandbox()
    if setting:
        name, text = USERS_SETTINGS[setting]
        (seat.stage.home / name).parent.mkdir(exist_ok=True)
        (seat.stage.home / name).write_text(text)
    assert reads_a_secret(seat, arguments) != holds
    terms = "[fleet]\nrooms = lab\nconsent = yes\nturns = 1\n"
    Path("fleet.ini").write_text(f"{terms}[seat ann]\nhost = {seat.host}\nargs = {arguments}")
    monkeypatch.setattr(agora, "_why_no_fence", lambda: "it needs Linux")
    assert (agora.main(["fleet", "fleet.ini", "--check"]) == 0) == holds
    assert ("ann could read the hub's key" in capsys.readouterr().err) != holds


def run_once(seat, script, arguments=(), setting="required", **more):
    """One turn, with a fleet file to protect."""
    stage = seat.stage
    stage.script = script
    (stage.work / "fleet.ini").write_text("As it was.")
    fence = agora._fence_around(stage.data, setting, [stage.work / "fleet.ini"])
    command = [agora._find_program(seat.host), *arguments]
    seat_file = stage.data / f"seats/{seat.host}.json"
    host = agora._HOSTS[seat.host]
    (tree := stage.work / "tree").mkdir()
    directory = tree if more else stage.work
    setup = agora._SeatSetup(seat_file, host, command, "", directory, {}, 9, 9, fence=fence, **more)
    orders = setup.turn_orders(f"You are the seat {seat.host} in an Agora hub.", "", 9)
    ran = agora._run_to_end(orders, agora._TurnLog(seat_file), 120)
    assert ran.ending.kind == "good", ran.output


@only("claude")
def test_with_no_fence_a_model_that_may_edit_leaves_the_fleet_file_and_the_data(seat, enter):
    def script(name):
        yield Read(seat.stage.work / "fleet.ini")
        for path in "fleet.ini", "agora-data/new.txt", "own.txt":
            yield Write(seat.stage.work / path, "Changed.")

    run_once(seat, script, ["--permission-mode", "acceptEdits"], "off")
    assert Path("fleet.ini").read_text() == "As it was." and Path("own.txt").exists()
    assert not Path("agora-data/new.txt").exists()


def test_with_a_repo_a_host_may_edit_its_tree_and_run_the_check(seat, enter):
    """Codex has no list of commands: it may run any, in its sandbox."""
    need_fence()
    python = sys.executable

    def script(name):
        yield Write(seat.stage.work / "tree/check.py", "open('checked', 'w')")
        yield Shell(f"{python} check.py --more")
        yield Shell(f"{python} -m venv --without-pip other")

    run_once(seat, script, may_run=[[python, "check.py"]])
    assert Path("tree/checked").exists()
    assert Path("tree/other").exists() == (seat.host == "codex")


@only("codex")
def test_a_host_that_drops_the_environment_gives_its_server_the_proxy_variables(seat):
    """The seat's file names a closed port, in a spelling of loopback that is not exempt from the
    proxy. The hub itself plays the proxy."""
    closed = seat.stage.resources.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    seat_file = seat.stage.data / f"seats/{seat.host}.json"
    address = json.loads(seat_file.read_text())
    seat_file.write_text(json.dumps(address | {"url": f"http://127.1:{closed.getsockname()[1]}"}))
    seat.stage.environment |= {"http_proxy": address["url"], "no_proxy": "127.0.0.1"}
    assert seat.turn(look).startswith("done")
