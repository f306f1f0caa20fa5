"""A stand-in model on loopback that speaks the three providers' streaming formats.

It has no wit of its own: a test gives it one generator a turn, which yields tool calls and is sent
each result, or raises a Failure, which each provider words in its own way. It counts the usage that
it reports, so that a ledger can be checked against it.
"""

import json
import re
import shlex
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 200, 30
TOKENS_A_REPLY = INPUT_TOKENS + CACHED_TOKENS + OUTPUT_TOKENS
REJECTION = "The request makes no sense."
PROMPT = re.compile(r"You are the seat ([\w-]+) in an Agora hub")


class Failure(Exception):
    """What a provider answers in place of a reply. It reports no usage."""


@dataclass
class BadLogin(Failure):
    message: str = "That API key is revoked."


class RateLimit(Failure):
    """A 429 that names no time."""


@dataclass
class UsageLimit(Failure):
    """A subscription's 429."""

    resets_at: float  # as time.time() counts

    def seconds_left(self):
        return max(1, round(self.resets_at - time.time()))


class NoCredit(Failure):
    """An account that pays by the token has nothing left."""


class OutOfCredits(Failure):
    """A subscription's own credits are used up. It names a reset, four days off."""


class Barred(Failure):
    """An organisation that is disabled, or a key that was reported as leaked."""


class ExpiredKey(Failure):
    """Google's 400. Elsewhere it is a BadLogin."""


class MidStreamLimit(Failure):
    """A limit for this minute, which comes in a stream that began with a 200."""


class TooLarge(Failure):
    """A 413."""


class Blocked(Failure):
    """Google's safety filter ends the reply. Elsewhere the request is Rejected."""


class Down(Failure):
    """A 500."""


class Overloaded(Failure):
    """A 529, or a 503."""


class TooLong(Failure):
    """The conversation has outgrown the model's context."""


class Rejected(Failure):
    """A 400 that no host has a name for."""


@dataclass
class Hang(Failure):
    """No answer. The line is dropped after `seconds`, or when the stand-in is closed."""

    seconds: float = 60


@dataclass
class Read:
    """This and the next two are calls of whichever tool the host has for the purpose."""

    path: str


@dataclass
class Write:
    path: str
    text: str


@dataclass
class Shell:
    command: str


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


def as_json(status, body, headers=None):
    return status, {"Content-Type": "application/json"} | (headers or {}), json.dumps(body)


def as_stream(events):
    frames = [f"data: {json.dumps(event)}\n\n" for event in events]
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    return 200, {"Content-Type": "text/event-stream"}, "".join(map(str.__add__, names, frames))


def unified(**limit):
    """The headers in which Anthropic tells a subscriber of its limits."""
    prefix = "anthropic-ratelimit-unified-"
    return {prefix + key.replace("_", "-"): value for key, value in limit.items()}


def subscription_spent(overage_status):
    """This week's allowance is used up. Extra usage pays for more if it is `allowed`."""
    week = {"status": "rejected", "reset": int(time.time()) + 96 * 3600}
    return unified(**week, representative_claim="seven_day", overage_status=overage_status)


class Anthropic:
    history = "messages"

    def own_tool(self, call):
        match call:
            case Read(path):
                return "Read", {"file_path": str(path)}
            case Write(path, text):
                return "Write", {"file_path": str(path), "content": text}
            case Shell(command):
                return "Bash", {"command": command}
        return call

    def refusal(self, failure):  # noqa: C901 (one flat case for each failure)
        def error(status, kind, message, headers=None):
            body = {"type": "error", "error": {"type": kind, "message": message}}
            return as_json(status, body, headers)

        limited = "This request would exceed your account's rate limit. Please try again later."
        match failure:
            case BadLogin(message):
                return error(401, "authentication_error", message)
            case ExpiredKey():
                return self.refusal(BadLogin())
            case NoCredit():
                message = "Your credit balance is too low to access the Anthropic API."
                return error(400, "invalid_request_error", message)
            case OutOfCredits():
                headers = subscription_spent(overage_status="rejected")
                headers |= unified(overage_disabled_reason="out_of_credits")
                return error(429, "rate_limit_error", limited, headers)
            case Barred():
                return error(400, "invalid_request_error", "This organization has been disabled.")
            case MidStreamLimit():
                fault = {"type": "rate_limit_error", "message": limited}
                return as_stream([{"type": "error", "error": fault}])
            case TooLarge():
                return error(413, "request_too_large", "Request exceeds the maximum size")
            case RateLimit():
                return error(429, "rate_limit_error", limited)
            case UsageLimit(resets_at):
                headers = unified(status="rejected", reset=int(resets_at))
                headers |= unified(representative_claim="five_hour", overage_status="rejected")
                headers["retry-after"] = failure.seconds_left()
                return error(429, "rate_limit_error", limited, headers)
            case Down():
                return error(500, "api_error", "Internal server error")
            case Overloaded():
                return error(529, "overloaded_error", "Overloaded")
            case TooLong():
                message = "prompt is too long: 1000431 tokens > 1000000 maximum"
                return error(400, "invalid_request_error", message)
            case Rejected() | Blocked():
                return error(400, "invalid_request_error", REJECTION)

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

    def own_tool(self, call):
        match call:
            case Read(path):
                return "exec_command", {"cmd": f"cat {shlex.quote(str(path))}"}
            case Write(path, text):
                lines = "".join(f"+{line}\n" for line in text.splitlines())
                return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch"
            case Shell(command):
                return "exec_command", {"cmd": command, "yield_time_ms": 30_000}
        return call

    def refusal(self, failure):  # noqa: C901 (one flat case for each failure)
        def error(status, message, **fields):
            return as_json(status, {"error": {"message": message, **fields}})

        def in_stream(code, message):
            response = {"error": {"code": code, "message": message}}
            return as_stream([{"type": "response.failed", "response": response}])

        match failure:
            case ExpiredKey():
                return self.refusal(BadLogin())
            case NoCredit():
                return in_stream("insufficient_quota", "You exceeded your current quota.")
            case OutOfCredits():
                fields = {"type": "usage_limit_reached", "plan_type": "business"}
                status, headers, body = error(429, "The usage limit has been reached", **fields)
                headers["x-codex-rate-limit-reached-type"] = "workspace_owner_credits_depleted"
                return status, headers, body
            case Barred():
                return error(403, "This organization has been disabled.", code="account_disabled")
            case MidStreamLimit():
                message = "Rate limit reached on tokens per min (TPM). Please try again in 11.054s."
                return in_stream("rate_limit_exceeded", message)
            case TooLarge():
                return error(413, "Request too large.")
            case BadLogin(message):
                return error(401, message, type="invalid_request_error", code="invalid_api_key")
            case RateLimit():
                message = "Rate limit reached on tokens per min (TPM)."
                return error(429, message, type="tokens", code="rate_limit_exceeded")
            case UsageLimit(resets_at):
                fields = {"type": "usage_limit_reached", "plan_type": "plus"}
                fields |= {"resets_at": int(resets_at), "resets_in_seconds": failure.seconds_left()}
                return error(429, "The usage limit has been reached", **fields)
            case Down():
                message = "The server had an error while processing your request."
                return error(500, message, type="server_error")
            case Overloaded():
                return error(503, "The server is overloaded.", code="server_is_overloaded")
            case TooLong():
                message = "Your input exceeds the context window of this model."
                return in_stream("context_length_exceeded", message)
            case Rejected() | Blocked():
                return error(400, REJECTION, type="invalid_request_error")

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

    def own_tool(self, call):
        match call:
            case Read(path):
                return "read_file", {"file_path": str(path)}
            case Write(path, text):
                return "write_file", {"file_path": str(path), "content": text}
            case Shell(command):
                return "run_shell_command", {"command": command}
        return call

    def refusal(self, failure):  # noqa: C901 (one flat case for each failure)
        def error(code, status, message, **fields):
            fields |= {"code": code, "message": message, "status": status}
            return as_json(code, {"error": fields})

        match failure:
            case BadLogin(message):
                return error(401, "UNAUTHENTICATED", message)
            case ExpiredKey():
                return error(400, "INVALID_ARGUMENT", "API key expired. Please renew the API key.")
            case NoCredit() | OutOfCredits():
                return error(402, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted.")
            case Barred():
                message = "Your API key was reported as leaked. Please use another API key."
                return error(403, "PERMISSION_DENIED", message)
            case TooLarge():
                return error(413, "INVALID_ARGUMENT", "Request payload size exceeds the limit.")
            case Blocked():
                return as_stream([{"candidates": [{"finishReason": "SAFETY"}]}])
            case RateLimit() | MidStreamLimit():
                message = "Resource has been exhausted (e.g. check quota)."
                return error(429, "RESOURCE_EXHAUSTED", message)
            case UsageLimit():
                left = failure.seconds_left()
                span = f"{left // 3600}h{left // 60 % 60}m{left % 60}s"
                span = span.removeprefix("0h").removeprefix("0m")
                message = "You have exhausted your capacity on this model. "
                message += f"Your quota will reset after {span}."
                kind = "type.googleapis.com/google.rpc."
                cause = {"reason": "QUOTA_EXHAUSTED", "domain": "cloudcode-pa.googleapis.com"}
                details = [{"@type": kind + "ErrorInfo"} | cause]
                details += [{"@type": kind + "RetryInfo", "retryDelay": f"{left}s"}]
                return error(429, "RESOURCE_EXHAUSTED", message, details=details)
            case Down():
                return error(500, "INTERNAL", "An internal error has occurred.")
            case Overloaded():
                return error(503, "UNAVAILABLE", "The model is overloaded. Please try again later.")
            case TooLong():
                message = "The input token count (1048999) exceeds the maximum number of tokens "
                return error(400, "INVALID_ARGUMENT", message + "allowed (1048576).")
            case Rejected():
                return error(400, "INVALID_ARGUMENT", REJECTION)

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
            status, headers, text = as_stream(self.server.answer(providers[0], json.loads(body)))
            self.reply(status, headers | self.server.reply_headers, text)
        except Hang as hang:
            self.server.closing.wait(hang.seconds)
        except Failure as failure:
            self.reply(*providers[0].refusal(failure))

    def reply(self, status, headers, text):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.send_header("Content-Length", str(len(text.encode())))
        with suppress(ConnectionError):  # the host was stopped while it waited
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *words):
        pass


class StandIn(ThreadingHTTPServer):
    """`script(seat)` makes a turn's generator. It yields (tool, arguments), a Read, a Write, a
    Shell, or None to end its reply, and is sent the text that the host has added since.

    It may raise a Failure; PermissionError is a BadLogin. When a host tries a turn's first request
    again, the script starts again. A later request fails the same way until the next turn."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.numbers = count(1)
        self.turns = {}  # seat: the generator of its latest turn
        self.lengths = {}  # seat: how many items its conversation had at the last request
        self.prompts = defaultdict(list)  # seat: for each turn, how many its conversation held
        self.requests = {}  # seat: its latest
        self.tokens = Counter()  # seat: the usage reported
        self.failures = {}  # seat: what ended its latest turn, after a good request
        self.errand_seconds = 0  # that a reply takes outside a seat's turn, as to a sub-agent
        self.reply_headers = {}  # for each good reply
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, provider, request):
        history = request[provider.history]
        seats = PROMPT.findall("\n".join(strings_in(history)))
        has_tools = request.get("tools") or any("tools" in item for item in history)
        if not (seats and has_tools):  # a host's own errand, such as naming the conversation
            self.closing.wait(self.errand_seconds)
            return provider.events(request, None, next(self.numbers))
        seat = seats[-1]
        self.requests[seat] = request
        length = self.lengths.get(seat, 0)
        if (
            seat in self.failures
            and len(history) >= length
            and len(seats) == self.prompts[seat][-1]
        ):
            raise self.failures[seat]
        added = "\n".join(strings_in(history[length:]))
        if self.failures.pop(seat, None) or not added or PROMPT.search(added):
            self.prompts[seat].append(len(seats))
            self.turns[seat] = self.script(seat)
            added = None
        self.lengths[seat] = len(history)
        call = self.next_call(seat, added)
        self.tokens[seat] += TOKENS_A_REPLY
        return provider.events(request, provider.own_tool(call), next(self.numbers))

    def next_call(self, seat, added):
        try:
            return self.turns[seat].send(added)
        except StopIteration:
            return None
        except (Failure, PermissionError) as error:
            failure = error if isinstance(error, Failure) else BadLogin(str(error))
            if added is None:
                self.lengths[seat] = 0  # a host may reword the request when it tries again
            else:
                self.failures[seat] = failure
            raise failure from None

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
