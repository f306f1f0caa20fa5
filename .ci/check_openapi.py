"""Schemathesis, seeded, over every operation: no 500, and every reply fits its schema.

What the schema calls valid must also pass validation, but for the few BEYOND_THE_SCHEMA.
"""

import json
import re

import hypothesis
import pytest
import schemathesis
from gate import no_caps
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

import agora
from test_agora import LONG, STEWARD, fetch

EXAMPLES = 200 if LONG else 8
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
# Refusals of what JSON Schema cannot rule out, or not briefly.
BEYOND_THE_SCHEMA = {
    r"bytes of (UTF-8|JSON)": "the schema counts characters, and has no size for a record",
    r"finite numbers below|levels deep": "the schema lets free-form JSON be anything",
}
# Things that exist, so that a random request gets past the gate and reaches its rule.
KNOWN = {
    "room_id": "lab",
    "fellow_id": "bob",
    "message_id": "lab#1",
    "thread_id": "lab#1",
    "vote_id": "lab#2",
    "path": "doc.md",
}


@pytest.fixture
def hub(make, tmp_path_factory):
    set_hypothesis_home_dir(tmp_path_factory.getbasetemp() / "hypothesis")
    hub = make("ann bob boss", served=True, wait_seconds=1, **no_caps(agora))
    hub.ann.ask("boss")
    hub.boss.vote_open(topic="Which?", options=["This", "That"], voters=["ann", "bob"])
    hub.ann.put("one\n")
    hub.ann.claim(name="0", next_step="Go")
    hub.ann.report(message_id="lab#1", reason="Why not")
    return hub


def fields_of(case):
    return case.body if case.method == "POST" else case.query


def aim_at_what_exists(fields):
    if isinstance(fields, dict):
        fields.update({name: value for name, value in KNOWN.items() if name in fields})


def fault_of_shape(op, case, limits):
    """The refusal that validation alone gives, before any rule or stored thing is looked at."""
    given = fields_of(case)
    given = given if isinstance(given, dict) else {}
    if op.method == "GET":
        given = agora._members_from_text(op.fields, given)
    try:
        agora._check_members(op.fields, given, "", limits)
    except agora.Refusal as refusal:
        if not re.search("|".join(BEYOND_THE_SCHEMA), refusal.message):
            return refusal.message
    return None


@pytest.mark.parametrize("path", agora._OPERATIONS)
def test_no_request_breaks_the_hub_or_its_schema(hub, path):
    op = agora._OPERATIONS[path]
    document = json.loads(fetch(hub.port, "GET", "/openapi.json")[2])
    operation = schemathesis.openapi.from_dict(document)[path][op.method]
    valid = operation.as_strategy(generation_mode=schemathesis.GenerationMode.POSITIVE)
    invalid = operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)
    is_invalidable = op.fields or op.method == "POST"
    statuses = []
    misjudged = set()

    @hypothesis.seed(1)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.data())
    def try_some(data):
        case = data.draw(valid)
        if fault := fault_of_shape(op, case, hub.hub.limits):
            misjudged.add(f"{fault} <- {fields_of(case)!a:.200}")
        send(case)
        aim_at_what_exists(fields_of(case))
        send(case)
        if is_invalidable:
            send(data.draw(invalid))

    def send(case):
        bearer = hub.key if path.startswith(STEWARD) else hub.boss.connect()
        if op.method == "GET" and case.query and type(case.query.get("wait")) is int:
            case.query["wait"] = min(case.query["wait"], 0)
        headers = {"Authorization": f"Bearer {bearer}"}
        response = case.call(base_url=hub.server.url, headers=headers)
        statuses.append(response.status_code)
        if response.status_code == 503:  # a paused or full hub, which is a refusal like any other
            case.validate_response(response, checks=CHECKS[1:])
        else:
            case.validate_response(response, checks=CHECKS)

    try_some()
    assert statuses
    assert not misjudged, "\n".join(misjudged)
