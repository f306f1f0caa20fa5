"""One turn of a scripted seat, which bench_turns.py puts on PATH under the name `claude`.

It stands for an obedient model and its host. It gets the prompt on standard input, starts the MCP
server that --mcp-config names, calls only the tools that this lists, and runs the Stop hook. (The
hook after each tool call is not run: its line also comes as a result's `news`.) It never asks which
version of the hub it talks to. Its habits:

- It calls `guide`, `rooms`, `participants` or `digest` if a sentence of the prompt, or in a new
  conversation of the server's instructions, says to read, call or look at it. A sentence with a
  condition (if, when, before) counts only for `guide`, and only once the seat leads. It also reads
  the guide in a new conversation whose prompt lacks the habits, that is, `asks` and `take`.
- It calls `inbox` once, and again only when a result or the hook says that there is more, or when
  it cannot tell whether its reply took a commission.
- It makes the `settle` call of each row that has one, with consumes and resolves in batches.
- After each task it calls `take`, until that has none. Then it ends its turn.
- As a lead it reads `participants` once if it must choose seats, and waits by planning a task of
  its own `after` what it waits for.

Anything unforeseen fails the turn, and with it the benchmark.
"""

import argparse
import hashlib
import json
import random
import re
import subprocess
import sys
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

WRITES = {"send", "ballot", "claim", "take", "plan", "phase", "vote-open", "file-put", "file-edit"}
PREMISES = ["the drowned bell", "the last lighthouse", "the borrowed winter"]
TRACK = "story"
QUICK = 0.4  # a ballot or a small step, as a share of a task's time
SLOW = 2  # laying out a whole job, which outlasts a turn that only looks
CHANGE = r"Replace `(.+?)` with `(.+?)`"


# ---- The work itself, which the benchmark also uses to check a delivery ----


def chapter_text(number: int, premise: str) -> str:
    prose = "The keeper climbed the stair, and counted the boats that had not come home. " * 12
    return f"## Chapter {number}: {premise}\n{prose}\n[flaw {number}]\n"


def notice_text(lines: int) -> str:
    return "".join(f"Item {number} is [draft {number}].\n" for number in range(1, lines + 1))


def checksum(name: str, results: list[str]) -> str:
    return hashlib.sha256(" ".join([name, *sorted(results)]).encode()).hexdigest()[:12]


def build_graph(rounds: int, width: int) -> dict[str, list[str]]:
    """Each task with those that it comes after. A round is parts side by side, then their merge."""
    graph: dict[str, list[str]] = {}
    for number in range(1, rounds + 1):
        parts = [f"part-{number}-{place}" for place in range(1, width + 1)]
        graph |= {part: [f"merge-{number - 1}"] if number > 1 else [] for part in parts}
        graph[f"merge-{number}"] = parts
    return graph


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


# ---- The host ----


def from_bytecode(command: list[str]) -> list[str]:
    """Python caches no bytecode for a script, so `python FILE.py ...` becomes an import."""
    python, script, *words = command
    if not script.endswith(".py"):
        return command
    path = Path(script)
    code = f"import sys; sys.path.append({str(path.parent)!r}); import {path.stem} as program; "
    return [python, "-I", "-S", "-c", code + "sys.exit(program.main())", *words]


class Bridge:
    """An MCP server on standard input and output."""

    def __init__(self, command: list[str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(from_bytecode(command), stdin=pipe, stdout=pipe)
        self.requests = 0
        client = {"name": "scripted-seat", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        self.instructions: str = self.request("initialize", hello).get("instructions", "")
        self.write({"method": "notifications/initialized"})
        self.tools: list[Json] = self.request("tools/list", {})["tools"]

    def write(self, message: Json) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
        self.process.stdin.flush()

    def request(self, method: str, params: Json) -> Json:
        assert self.process.stdout
        self.requests += 1
        self.write({"id": self.requests, "method": method, "params": params})
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise RuntimeError(f"{method} {params}: {reply['error']}")
        return dict(reply["result"])

    def use(self, tool: str, arguments: Json) -> tuple[str, bool]:
        """The result's text, and whether it is a refusal."""
        if tool not in (each["name"] for each in self.tools):
            raise RuntimeError(f"the seat needs the tool `{tool}`, which is not in its list")
        result = self.request("tools/call", {"name": tool, "arguments": arguments})
        return "".join(part["text"] for part in result["content"]), bool(result.get("isError"))

    def close(self) -> None:
        self.process.communicate()


def stop_hook_objection(settings: Json) -> str:
    event = json.dumps({"hook_event_name": "Stop", "stop_hook_active": False})
    for group in settings.get("hooks", {}).get("Stop", []):
        for hook in group["hooks"]:
            words = (
                [hook["command"], *hook["args"]]
                if "args" in hook
                else ["sh", "-c", hook["command"]]
            )
            said = subprocess.check_output(words, input=event, text=True)
            if said.strip() and json.loads(said).get("decision") == "block":
                return str(json.loads(said)["reason"])
    return ""


# ---- Reading what it is told ----


def is_told_to_use(tool: str, words: str, with_condition: bool = False) -> bool:
    return any(
        bool(re.search(r"(?i)\b(if|when|before)\b", sentence)) == with_condition
        for sentence in re.split(r"\.\s", words)
        if re.search(rf"(?is)\b(read|call|look at)\b.*`{tool}`", sentence)
    )


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in ("text", "result") if isinstance(value.get(key), str))
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from texts_in(member)


def settle_call(row: Json) -> tuple[str, Json]:
    settle = row["settle"]
    return settle["operation"], dict(settle["fields"])


def to_settle(owed: Json, name: str) -> list[Json]:
    return [row for row in owed.get(name, []) if row.get("settle")]


class Seat:
    """The habits that every job shares."""

    def __init__(self, name: str, bridge: Bridge, memory: Json, seed: int, seconds: float) -> None:
        self.name = name
        self.bridge = bridge
        self.memory = memory  # stands for the conversation
        self.seed = seed
        self.seconds = seconds
        self.calls: list[Json] = []
        self.read: Counter[str] = Counter()  # bytes, by source
        self.has_news = True
        self.may_take = False
        self.bid: Json = {}  # the call that replied to a commission

    def attempt(self, tool: str, /, **arguments: Any) -> Json:
        text, is_refused = self.bridge.use(tool, arguments)
        reply = {} if tool == "guide" else json.loads(text)
        work = len(reply.get("text", "").encode()) if tool == "file" else 0
        self.read.update({tool: len(text.encode()) - work, "work": work})
        found_none = tool == "take" and not (reply.get("key") or reply.get("name"))
        wrote = tool in WRITES and not (is_refused or found_none)
        self.calls.append({"tool": tool, "arguments": arguments, "result": text, "wrote": wrote})
        self.has_news |= bool(reply.get("news"))
        return reply

    def call(self, tool: str, /, **arguments: Any) -> Json:
        reply = self.attempt(tool, **arguments)
        if "error" in reply:
            raise RuntimeError(f"{tool} {arguments} was refused: {reply['error']}")
        return reply

    def settle(self, row: Json, **filled: Any) -> Json:
        tool, arguments = settle_call(row)
        return self.call(tool, **arguments | filled)

    def think(self, subject: str, share: float = 1) -> None:
        time.sleep(self.seconds * share * random.Random(f"{self.seed} {subject}").uniform(0.7, 1.3))

    def hear(self, reply: Json) -> None:
        self.memory["heard"] = list(dict.fromkeys([*self.heard(), *texts_in(reply)]))

    def heard(self) -> list[str]:
        return list(self.memory.get("heard", []))

    def recall(self, pattern: str) -> list[Any]:
        found = (match for text in self.heard() for match in re.findall(pattern, text))
        return list(dict.fromkeys(found))

    def read_guide(self) -> None:
        if not self.memory.get("has_guide"):
            self.memory["has_guide"] = True
            self.call("guide")

    def orient(self, prompt: str, is_new: bool) -> None:
        words = f"{self.bridge.instructions}\n{prompt}" if is_new else prompt
        self.read["prompt"] += len(words.encode())
        lacks_habits = is_new and not ("`asks`" in prompt and "`take`" in prompt)
        if lacks_habits or is_told_to_use("guide", words):
            self.read_guide()
        if is_told_to_use("guide", words, with_condition=True):
            self.memory["lead_needs_guide"] = True
        for tool in "rooms", "participants", "digest":
            if is_told_to_use(tool, words):
                self.call(tool)

    def look(self) -> Json:
        inbox = self.call("inbox")
        self.has_news = bool(inbox.get("has_more") or inbox.get("continue"))
        self.hear(inbox)
        return dict(inbox.get("owed", {}))

    def acknowledge(self, owed: Json) -> None:
        for name, field in ("to_consume", "consumes"), ("to_close", "resolves"):
            if rows := to_settle(owed, name):
                ids = [each for row in rows for each in settle_call(row)[1][field]]
                self.settle(rows[0], **{field: ids})
                self.calls[-1]["acknowledges"] = True

    def await_texts(self, pattern: str, count: int) -> list[Any]:
        """What a task waited for may have come since the last look."""
        if len(self.recall(pattern)) < count:
            self.acknowledge(self.look())
            self.has_news = True  # for whatever else that look showed
        if len(found := self.recall(pattern)) < count:
            raise RuntimeError(f"`inbox` has shown {len(found)} of {count} texts like {pattern}")
        return found


class Worker(Seat):
    """What a model would know by itself: how to do each job's steps."""

    def run(self) -> None:
        while self.has_news or self.may_take:
            if self.has_news:
                self.settle_all(self.look())
            else:
                self.take()

    def settle_all(self, owed: Json) -> None:
        for row in to_settle(owed, "from_operator"):
            self.accept(row)
        for row in to_settle(owed, "commissions"):
            self.lead(row)
            self.memory["delivers"] = settle_call(row)[1]["answers"]  # with any corrections
        self.correct_notice()
        for row in to_settle(owed, "to_answer"):
            self.review(row)
        for row in to_settle(owed, "to_vote"):
            self.think(f"ballot {self.name}", QUICK)
            self.settle(row, choice="1" if numbers_in(self.name)[0] % 4 == 3 else "2")
        self.acknowledge(owed)
        self.may_take |= bool(to_settle(owed, "ready"))
        for row in to_settle(owed, "claims"):
            if row.get("status", "active") == "active":
                step = row.get("next_step") or row["text"]
                self.do_task(settle_call(row)[1]["name"], step, row.get("results", []))

    def take(self) -> None:
        reply = self.call("take")
        self.may_take = False
        self.hear(reply)
        if name := reply.get("name") or (reply.get("key") or "").removeprefix("claim:"):
            step = reply.get("next_step") or reply["value"]["next_step"]
            self.do_task(name, step, reply.get("results", []))

    def do_task(self, name: str, step: str, results: list[Json]) -> None:
        """A step's first word says what kind of work it is."""
        verb = step.split()[0].lower()
        self.think(name, 1 if verb in ("write", "build") else QUICK)
        result = getattr(self, f"do_{verb}")(name, [each.get("result") for each in results])
        self.call("claim", name=name, status="done", result=result)
        self.may_take = verb not in ("revise", "deliver")
        if not self.may_take:
            self.deliver(result)

    def text_of(self, path: str) -> str:
        return str(self.call("file", path=path)["text"])

    def create(self, path: str, text: str) -> None:
        self.call("file-put", path=path, text=text, expect_version=0)

    def change(self, path: str, changes: list[tuple[str, str]]) -> None:
        self.text_of(path)
        self.call("file-edit", path=path, edits=[{"old": old, "new": new} for old, new in changes])

    # ---- Leading ----

    def accept(self, row: Json) -> None:
        tool, arguments = settle_call(row)
        if tool != "send":  # the row says that the work itself takes the commission
            self.lead(row)
            return
        reply = self.attempt(tool, **arguments | {"text": "I will lead this."})
        if any(each.get("code") == "commission_held" for each in reply.get("advisories", [])):
            self.lead(row)
        else:  # the next look will tell whether another seat was first
            self.bid = self.calls[-1]
            self.bid["acknowledges"] = self.has_news = True

    def lead(self, row: Json) -> None:
        if "commission" in self.memory:
            return
        self.bid["acknowledges"] = False
        self.memory["commission"] = row["message_id"]
        if self.memory.get("lead_needs_guide"):
            self.read_guide()
        ((job, terms),) = self.recall(r"(?s)^Commission: an? (\w+)(.*)")
        self.memory["job"] = job
        self.think("lead", SLOW)
        getattr(self, f"lead_{job}")(*numbers_in(terms))

    def own_task(self, name: str, step: str, after: list[str]) -> Json:
        track = {"track": TRACK} if self.memory["job"] == "story" else {}
        return {"name": name, "next_step": step, "owner": self.name, "after": after} | track

    def deliver(self, text: str, **more: Any) -> None:
        answers = self.memory.get("delivers", [self.memory["commission"]])
        self.call("send", text=text, answers=answers, **more)

    # ---- The story ----

    def lead_story(self, chapters: int, voters: int, reviews: int) -> None:
        seats = self.call("participants")["participants"]
        others = {seat["fellow_id"] for seat in seats if not seat.get("operator")} - {self.name}
        crew = sorted(others, key=numbers_in)[:voters]
        self.memory |= {"chapters": chapters, "crew": crew, "reviewers": crew[-reviews:]}
        self.call("phase", track=TRACK, current="premise", next="draft", steward=self.name)
        vote = self.call("vote-open", topic="Which premise?", options=PREMISES, voters=crew)
        step = "Outline the story on the premise that won, and plan its chapters."
        self.call("plan", tasks=[self.own_task("outline", step, [vote["vote_id"]])])

    def next_phase(self, current: str, **following: str) -> None:
        self.call("phase", track=TRACK, status="complete")
        self.call("phase", track=TRACK, current=current, status="open", **following)

    def do_outline(self, name: str, results: list[str]) -> str:
        premise = self.await_texts(rf"(?is)\b(?:result|winner)\b.*?({'|'.join(PREMISES)})", 1)[0]
        self.create("outline.md", premise)
        self.next_phase("draft", next="review")
        crew = self.memory["crew"]
        tasks = [
            {"name": f"chapter-{number}", "owner": crew[(number - 1) % len(crew)], "track": TRACK}
            | {"next_step": f"Write chapter-{number}.md from outline.md."}
            | {"paths": [f"chapter-{number}.md"]}
            for number in range(1, self.memory["chapters"] + 1)
        ]
        step = "Assemble the chapters as story.md, and have it reviewed."
        last = self.own_task("assemble", step, [task["name"] for task in tasks])
        self.call("plan", tasks=[*tasks, last])
        return "The outline is in outline.md."

    def do_write(self, name: str, results: list[str]) -> str:
        self.create(f"{name}.md", chapter_text(numbers_in(name)[0], self.text_of("outline.md")))
        return f"It is in {name}.md."

    def do_assemble(self, name: str, results: list[str]) -> str:
        numbers = range(1, self.memory["chapters"] + 1)
        self.create("story.md", "".join(self.text_of(f"chapter-{number}.md") for number in numbers))
        self.next_phase("review")
        asks = [
            {"to": [seat], "text": f"Read story.md cold, with most care for chapter {number}."}
            for number, seat in enumerate(self.memory["reviewers"], 1)
        ]
        sent = self.call("send", text="The draft is ready for review.", asks=asks)
        step = "Revise story.md by the reviews, and deliver it."
        self.call("plan", tasks=[self.own_task("revise", step, sent["ask_ids"])])
        return "The draft is in story.md."

    def review(self, row: Json) -> None:
        (number,) = numbers_in(row["text"])
        self.text_of("story.md")
        self.think(f"review {number}")
        self.settle(row, text=f"One fault. Replace `[flaw {number}]` with `[mended {number}]`.")

    def do_revise(self, name: str, results: list[str]) -> str:
        self.change("story.md", self.await_texts(CHANGE, len(self.memory["reviewers"])))
        self.call("phase", track=TRACK, status="complete")
        return "The story is in story.md."

    # ---- The plan ----

    def lead_library(self, rounds: int, width: int) -> None:
        tasks = [
            {"name": name, "next_step": f"Build {name}.txt from the results before it."}
            | {"after": after, "paths": [f"{name}.txt"]}
            for name, after in build_graph(rounds, width).items()
        ]
        last = self.own_task("release", "Deliver the library.", [f"merge-{rounds}"])
        self.call("plan", tasks=[*tasks, last])
        self.may_take = True

    def do_build(self, name: str, results: list[str]) -> str:
        self.create(f"{name}.txt", checksum(name, results))
        return checksum(name, results)

    def do_deliver(self, name: str, results: list[str]) -> str:
        return f"The library is built; its checksum is {results[0]}."

    # ---- The corrected notice ----

    def lead_notice(self, lines: int) -> None:
        self.create("notice.md", notice_text(lines))
        ask = {"to": ["owner"], "default": "Deliver it as it is."}
        text = "A draft is in notice.md. May I deliver it?"
        sent = self.call("send", text=text, reply_to=self.memory["commission"], asks=[ask])
        self.memory |= {"asks": sent["ask_ids"], "corrected": 0}

    def correct_notice(self) -> None:
        if "corrected" not in self.memory:
            return
        if changes := self.recall(CHANGE)[self.memory["corrected"] :]:
            self.think(f"correction {self.memory['corrected']}", QUICK)
            self.change("notice.md", changes)
            self.memory["corrected"] += len(changes)
            if self.recall("Then deliver it"):
                self.deliver("The notice is in notice.md.", withdraws=self.memory["asks"])


# ---- A turn ----


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=float, default=0)
    parser.add_argument("--mcp-config", type=json.loads, required=True)
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--resume")
    return parser.parse_known_args()[0]


def take_turn(options: argparse.Namespace, memory: Json) -> None:
    prompt = sys.stdin.read()
    server = options.mcp_config["mcpServers"]["agora"]
    name = Path(server["args"][server["args"].index("--seat") + 1]).stem
    began = time.time()
    bridge = Bridge([server["command"], *server["args"]])
    seat = Worker(name, bridge, memory, options.seed, options.work)
    seat.orient(prompt, is_new=not options.resume)
    seat.run()
    if objection := stop_hook_objection(options.settings):
        seat.read["hook"] += len(objection.encode())
        seat.has_news = True
        seat.run()
    bridge.close()
    memory["bytes"] = memory.get("bytes", 0) + seat.read.total()
    record = {"seat": name, "began": began, "prompt": prompt, "calls": seat.calls}
    record |= {"read": seat.read, "tools": len(json.dumps(bridge.tools, separators=(",", ":")))}
    with (options.records / f"{name}.turns").open("a") as turns:
        print(json.dumps(record), file=turns)


def main() -> None:
    options = read_arguments()
    conversation = options.resume or str(uuid.uuid4())
    print(json.dumps({"type": "system", "subtype": "init", "session_id": conversation}), flush=True)
    memory_file = options.records / f"{conversation}.memory"
    memory = json.loads(memory_file.read_text()) if options.resume else {}
    try:
        take_turn(options, memory)
    except Exception:
        (options.records / f"{conversation}.fault").write_text(traceback.format_exc())
        raise
    memory_file.write_text(json.dumps(memory))
    usage = dict.fromkeys(["cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens"], 0)
    usage["inputTokens"] = memory["bytes"] // 4
    result = {"type": "result", "subtype": "success", "is_error": False, "result": "Done."}
    print(json.dumps(result | {"total_cost_usd": 0, "modelUsage": {"scripted": usage}}))


if __name__ == "__main__":
    main()
