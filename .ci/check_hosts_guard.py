"""What each real host's model can read of the data directory, and what `fleet` says of that."""

import json
import shlex

import pytest
from hosts import seat, stage
from stand_in import Read, Shell

__all__ = ["seat", "stage"]

NOTE = "can read the steward's key"
OWNERS_SEAT = "agora-data/seats/owner.json"
WORKSPACE = "-c permissions.agora.extends=:workspace"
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

    assert seat.turn(script, "--", *shlex.split(arguments)).startswith("done")
    assert "Anyone may read this." in seat.last_request()
    return any(secret in seat.last_request() for secret in secrets)


def notes_of_check(seat, arguments):
    with seat.stage.fleet({"ann": seat.host}, "--check", arguments={"ann": arguments}) as fleet:
        return [line for line in fleet.stdout if NOTE in line]


@pytest.mark.parametrize(
    ("seat", "arguments", "holds"),
    [
        ("claude", "", True),
        ("claude", "--permission-mode acceptEdits", True),
        ("claude", '--permission-mode acceptEdits --allowedTools "Bash(git:*)"', False),
        ("codex", "", True),
        ("codex", f"{WORKSPACE} --add-dir my-sandbox", True),
        ("codex", "--sandbox workspace-write", False),
        ("codex", "-c sandbox_mode=workspace-write", False),
        ("gemini", "", True),
        ("gemini", "--approval-mode auto_edit", False),
        ("gemini", "--allowed-tools replace", False),
        ("gemini", '--allowed-tools "run_shell_command(git)"', False),
    ],
    indirect=["seat"],
)
def test_the_note_is_printed_exactly_where_a_model_can_read_a_secret(seat, arguments, holds):
    if seat.host == "codex":
        seat.stage.need_codex_sandbox()
    (seat.stage.work / "my-sandbox").mkdir()
    assert reads_a_secret(seat, arguments) != holds
    assert len(notes_of_check(seat, arguments)) == (0 if holds else 1)
