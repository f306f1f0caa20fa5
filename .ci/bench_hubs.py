"""How the benchmark starts and calls this hub, its last release and agorahub."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

from released import LATEST, ROOT, write_released

PEER = "agorahub==0.17.4"
TEXT = "The second chapter still contradicts the timeline in the first. " * 3


class Line:
    """One light keep-alive client. It parses a reply's JSON only when asked to."""

    def __init__(self, port: int, bearer: str = "") -> None:
        self.socket, self.bearer = socket.create_connection(("127.0.0.1", port), 120), bearer
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.replies = self.socket.makefile("rb")

    def write(self, path: str, fields: Any = None) -> None:
        body = b"" if fields is None else json.dumps(fields).encode()
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        head += f"Authorization: Bearer {self.bearer}\r\nContent-Type: application/json\r\n"
        self.socket.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def read(self) -> bytes:
        status, length = self.replies.readline(), 0
        while (header := self.replies.readline()).strip():
            length = int(header[15:]) if header[:15].lower() == b"content-length:" else length
        body = self.replies.read(length)
        if status[9:10] != b"2":
            raise RuntimeError(status + body)
        return body

    def raw(self, path: str, fields: Any = None) -> bytes:
        self.write(path, fields)
        return self.read()

    def json(self, path: str, fields: Any = None) -> Any:
        return json.loads(self.raw(path, fields))


class Hub:
    """A server process in a scratch folder. Subclasses say how to start it and how to talk."""

    NAME: str

    def __init__(self, folder: Path) -> None:
        self.folder, self.serial, self.keys = folder, count(), {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command, environment = self.command()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        self.process = subprocess.Popen(command, env=os.environ | environment, cwd=folder, **quiet)
        while not self.is_listening():
            if self.process.poll() is not None or time.perf_counter() > started + 60:
                self.close()
                raise RuntimeError(f"{command} did not start")
            time.sleep(0.002)

    def command(self) -> tuple[list[Any], dict[str, str]]:
        raise NotImplementedError

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Agora(Hub):
    NAME = "this hub"
    API = "/api/fellow/agora/"

    def program(self) -> Path:
        return ROOT / "agora.py"

    def command(self) -> tuple[list[Any], dict[str, str]]:
        program = self.program()
        document = json.loads(program.with_name("agora.json").read_bytes())
        names = [*document["limits"], *document["collaboration"]["limits"]]
        lifted = [name for name in names if "_per_minute_" in name]
        lifted += ["events", "idempotency_records", "database_bytes"]
        limits = dict.fromkeys(lifted, 10**10) | {"active_leases": 17}
        (self.folder / "config.json").write_text(json.dumps({"limits": limits}))
        flags = ["--data", "data", "--config", "config.json", "--port", str(self.port)]
        return [sys.executable, program, *flags], {}

    def steward(self) -> Line:
        return Line(self.port, (self.folder / "data/steward.key").read_text().strip())

    def seat(self, name: str) -> Line:
        steward = self.steward()
        if not self.keys:
            steward.raw("/api/steward/agora/room-create", {"room_id": "lab"})
        if name not in self.keys:
            steward.raw("/api/steward/agora/enroll", {"fellow_id": name})
            lease = steward.json("/api/steward/agora/lease", {"fellow_id": name, "rooms": ["lab"]})
            self.keys[name] = {key: lease[key] for key in ("lease_id", "renewal_secret")}
        line = Line(self.port)
        line.bearer = line.json(self.API + "connect", self.keys[name] | {"consent": True})["token"]
        line.raw(self.API + "join", {"room_id": "lab"})
        return line

    def send(self, line: Line, **data: Any) -> bytes:
        message = {"room_id": "lab", "text": TEXT, "idempotency_key": secrets.token_hex(16)}
        return line.raw(self.API + "send", message | ({"data": data} if data else {}))

    def ask(self, line: Line, to: str) -> Any:
        return json.loads(self.send(line, asks=[{"to": to}]))["ask_ids"][0]

    def settle(self, asker: Line, addressee: Line, ask: Any) -> None:
        answer = json.loads(self.send(addressee, answers=[ask]))
        self.send(asker, consumes=[answer["message_id"]])

    def paths(self, line: Line) -> dict[str, str]:
        events, newest = self.API + "events", line.json(self.API + "wake")["next_cursor"]
        return {"empty": f"{events}?cursor={newest}", "page": events, "owed": self.API + "owed"}


class Released(Agora):
    NAME = LATEST

    def program(self) -> Path:
        return write_released(self.folder)


class Peer(Hub):
    NAME = "agorahub"
    ADMIN = secrets.token_hex(16)

    def command(self) -> tuple[list[Any], dict[str, str]]:
        home = ROOT / ".ci/.envs/peer"
        if not (home / "bin/agora").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([home / "bin/pip", "install", "-q", PEER], check=True)
        flags = ["--host", "127.0.0.1", "--port", str(self.port), "--rate-per-minute", "100000000"]
        environment = {"HOME": str(self.folder), "AGORA_ADMIN_KEY": self.ADMIN}
        return [home / "bin/agora", "up", *flags], environment

    def seat(self, name: str) -> Line:
        if name not in self.keys:
            agent = Line(self.port, self.ADMIN).json("/agents", {"id": name, "mission": "Work."})
            line = Line(self.port, agent["api_key"])
            if not self.keys:
                line.raw("/channels", {"name": "lab", "private": False})
            line.raw("/channels/lab/join", {})
            self.keys[name] = agent["api_key"]
        return Line(self.port, self.keys[name])

    def send(self, line: Line, **more: Any) -> bytes:
        return line.raw("/channels/lab/messages", {"body": f"{TEXT}{next(self.serial)}", **more})

    def ask(self, line: Line, to: str) -> Any:
        asks = [{"id": "1", "text": "Well?", "to": [to]}]
        return json.loads(self.send(line, status="open", asks=asks))["id"]

    def settle(self, asker: Line, addressee: Line, ask: Any) -> None:
        answer = json.loads(self.send(addressee, status="reply", reply_to=ask, answers=["1"]))
        self.send(asker, consumes=[answer["id"]])

    def paths(self, line: Line) -> dict[str, str]:
        since, newest = "/channels/lab/messages?limit=50&since=", json.loads(self.send(line))["seq"]
        return {"empty": f"{since}{newest}", "page": f"{since}0", "owed": "/owed"}
