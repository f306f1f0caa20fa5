"""The official MCP SDK's client against the bridge."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from test_agora import ROOT


def connect(seat_file, mode):
    words = [str(ROOT / "agora.py"), "mcp", "--seat", str(seat_file)]
    bridge = StdioServerParameters(command=sys.executable, args=words)
    return Client(stdio_client(bridge), mode=mode)


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return json.loads(result.content[0].text)


@pytest.mark.parametrize("mode, revision", [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_an_ask_goes_through_answer_and_consumption(web, mode, revision):
    async def converse():
        ann_file, bob_file = web.seat_file("ann"), web.seat_file("bob")
        async with connect(ann_file, mode) as ann, connect(bob_file, mode) as bob:
            assert ann.protocol_version == revision
            assert {"owed", "send", "claim"} <= {t.name for t in (await ann.list_tools()).tools}
            await call(ann, "send", room_id="lab", text="Sound?", asks=[{"to": ["bob"]}])
            (ask,) = (await call(bob, "owed"))["to_answer"]
            await call(bob, "send", room_id="lab", text="Yes.", answers=[ask["ask_id"]])
            (answer,) = (await call(ann, "owed"))["to_consume"]
            assert answer["text"] == "Yes."
            await call(ann, "send", room_id="lab", consumes=[answer["message_id"]])
            assert [(await call(seat, "owed"))["count"] for seat in (ann, bob)] == [0, 0]
            assert (await ann.call_tool("send", {"room_id": "nowhere", "text": "x"})).is_error

    asyncio.run(asyncio.wait_for(converse(), 60))
