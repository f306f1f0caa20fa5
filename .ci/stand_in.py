"""A stand-in model on loopback that speaks the three providers' streaming formats.

It has no wit of its own: a test gives it one generator a turn, which yields tool calls and is sent
each result. It counts the usage that it reports, so that a ledger can be checked against it.
"""

import json
import re
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 200, 30
TOKENS_A_REPLY = INPUT_TOKENS + CACHED_TOKENS + OUTPUT_TOKENS
PROMPT = re.compile(r"You are the seat ([\w-]+) in an Agora hub")


def strings_in(value):
    """Every string of a JSON value, in order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def tool_named(operation, names):
    """Each host puts its own prefix before an operation's name, and some replace its hyphen."""
    pattern = r"(.*agora.*_)?" + operation.replace("-", "[-_]")
    return next(name for name in names if re.fullmatch(pattern, name))


class Anthropic:
    history = "messages"

    def events(self, request, call, number):
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": "Done."}
        if call:
            name = tool_named(call[0], [tool["name"] for tool in request["tools"]])
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        usage = {"input_tokens": INPUT_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
        message |= {"model": request["model"], "usage": usage | {"output_tokens": 0}}
        ending = {"stop_reason": "tool_use" if call else "end_turn"}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}},
            {"type": "message_stop"},
        ]


class OpenAI:
    history = "input"

    def events(self, request, call, number):
        text = [{"type": "output_text", "text": "Done."}]
        item = {"type": "message", "role": "assistant", "id": f"msg_{number}", "content": text}
        if call:
            # Codex's default model reaches MCP tools through a line of JavaScript.
            name = call[0].replace("-", "_")
            function = f"(tools.mcp__agora__{name} ?? tools.{name})"
            code = f"text(await {function}({json.dumps(call[1])}))"
            item = {"type": "custom_tool_call", "call_id": f"call_{number}"}
            item |= {"namespace": "functions", "name": "exec", "input": code}
        usage = {
            "input_tokens": INPUT_TOKENS + CACHED_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": TOKENS_A_REPLY,
        }
        return [
            {"type": "response.created", "response": {"id": f"resp_{number}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}},
        ]


class Google:
    history = "contents"

    def events(self, request, call, number):
        part = {"text": "Done."}
        if call:
            names = [tool["name"] for tool in request["tools"][0]["functionDeclarations"]]
            part = {"functionCall": {"name": tool_named(call[0], names), "args": call[1]}}
        usage = {
            "promptTokenCount": INPUT_TOKENS + CACHED_TOKENS,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": TOKENS_A_REPLY,
        }
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return [{"candidates": [candidate], "usageMetadata": usage}]


PROVIDERS = {"/messages": Anthropic(), "/responses": OpenAI(), ":streamGenerateContent": Google()}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        providers = [provider for end, provider in PROVIDERS.items() if path.endswith(end)]
        if not providers:
            return self.send_error(404)
        try:
            events = self.server.answer(providers[0], json.loads(body))
        except PermissionError as refusal:
            error = {"type": "authentication_error", "code": 401, "message": str(refusal)}
            return self.reply(401, "application/json", json.dumps({"error": error}))
        frames = [f"data: {json.dumps(event)}\n\n" for event in events]
        names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
        self.reply(200, "text/event-stream", "".join(map(str.__add__, names, frames)))

    def reply(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        with suppress(ConnectionError):  # the host was stopped while it waited
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *words):
        pass


class StandIn(ThreadingHTTPServer):
    """`script(seat)` makes a turn's generator. It yields (tool, arguments), or None to end its
    reply, and is sent the text that the host has added since. Its PermissionError is a 401."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.numbers = count(1)
        self.turns = {}  # seat: the generator of its latest turn
        self.lengths = {}  # seat: how many items its conversation had at the last request
        self.prompts = defaultdict(list)  # seat: for each turn, how many its conversation held
        self.tokens = Counter()  # seat: the usage reported
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, provider, request):
        history = request[provider.history]
        seats = PROMPT.findall("\n".join(strings_in(history)))
        has_tools = request.get("tools") or any("tools" in item for item in history)
        if not (seats and has_tools):  # a host's own errand, such as naming the conversation
            return provider.events(request, None, next(self.numbers))
        seat = seats[-1]
        added = "\n".join(strings_in(history[self.lengths.get(seat, 0) :]))
        if not added or PROMPT.search(added):
            self.prompts[seat].append(len(seats))
            self.turns[seat] = self.script(seat)
            added = None
        self.lengths[seat] = len(history)
        try:
            call = self.turns[seat].send(added)
        except StopIteration:
            call = None
        self.tokens[seat] += TOKENS_A_REPLY
        return provider.events(request, call, next(self.numbers))

    def close(self):
        self.shutdown()
        self.server_close()
