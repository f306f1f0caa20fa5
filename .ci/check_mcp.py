"""The official MCP SDK's client against the bridge."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from test_agora import ROOT

REVISIONS = [("auto", "2026-07-28"), ("legacy", "2025-11-25")]


def connect(seat_file, mode, *flags):
    words = [str(ROOT / "agora.py"), "mcp", "--seat", str(seat_file), *flags]
    bridge = StdioServerParameters(command=sys.executable, args=words)
    return Client(stdio_client(bridge), mode=mode)


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    assert len(result.content[0].text.encode()) <= 30_000
    return json.loads(result.content[0].text)


def finish(conversation):
    asyncio.run(asyncio.wait_for(conversation, 60))


@pytest.mark.parametrize("mode, revision", REVISIONS)
def test_an_ask_goes_through_answer_and_consumption(web, mode, revision):
    async def converse():
        async with (
            connect(web.seat_file("ann"), mode) as ann,
            connect(web.seat_file("bob"), mode, "--tools", "core") as bob,
        ):
            assert ann.protocol_version == revision
            await call(ann, "send", text="Sound?", asks=[{"to": ["bob"]}])
            (ask,) = (await call(bob, "inbox"))["owed"]["to_answer"]
            await call(bob, "send", text="Yes.", answers=[ask["id"]])
            (answer,) = (await call(ann, "owed"))["to_consume"]
            assert answer["text"] == "Yes."
            await call(ann, answer["settle"]["operation"], **answer["settle"]["fields"])
            assert "to_consume" not in await call(ann, "owed")
            assert [seat.wake()["owed"] for seat in (web.ann, web.bob)] == [0, 0]
            assert (await ann.call_tool("send", {"room_id": "nowhere", "text": "x"})).is_error

    finish(converse())


@pytest.mark.parametrize("mode, revision", REVISIONS)
def test_a_plan_is_taken_and_long_mail_comes_whole(web, mode, revision):
    texts = [f"{number:02}" + "x" * 3898 for number in range(15)]
    for text in texts:
        web.bob.say(text)

    async def converse():
        async with connect(web.seat_file("ann"), mode) as ann:
            assert {"inbox", "plan", "take"} <= {t.name for t in (await ann.list_tools()).tools}
            pages = [await call(ann, "events")]
            while read_on := pages[-1].get("continue"):
                pages.append(await call(ann, read_on["operation"], **read_on["fields"]))
            assert [event["text"] for page in pages for event in page["events"]] == texts
            await call(ann, "plan", tasks=[{"name": "draft", "next_step": "Write it."}])
            assert (await call(ann, "take"))["name"] == "draft"

    finish(converse())
