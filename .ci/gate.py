"""A hub in this process on an injected clock, called at its gate. It takes any release's module."""

import json
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a script finds agora

SEAT = "/api/fellow/agora/"
STEWARD = "/api/steward/agora/"
OPERATOR = "boss"
HUGE = 10**12


class Clock:
    """Starts at the real time by default, so that a command on the real clock can follow it."""

    def __init__(self, start: float = 0) -> None:
        self.now = start or float(int(time.time()))

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        self.now += seconds


def no_rates(module: ModuleType) -> dict[str, int]:
    return {name: HUGE for name in module._Limits._fields if "_per_minute_" in name}


def no_caps(module: ModuleType) -> dict[str, int]:
    """Lifts the rates, and the caps on what only grows."""
    caps = ["events", "idempotency_records", "database_bytes", "audit_rows"]
    return no_rates(module) | dict.fromkeys(caps, HUGE)


class Caller:
    """`seat.file_put(path=...)` calls an operation, in the seat's first room by default."""

    def __init__(self, hub: "Hub", name: str, room: str, lease: dict[str, Any] | None) -> None:
        self.hub = hub
        self.name = name
        self.room = room
        self.credentials = lease  # None for the steward
        self.token = "" if lease else hub.steward_key

    def raw(self, operation: str, /, **fields: Any) -> bytes:
        op = self.hub.module._OPERATIONS[(SEAT if self.credentials else STEWARD) + operation]
        if op.room and "room_id" in op.fields:
            fields.setdefault("room_id", self.room)
        if operation == "send":
            fields.setdefault("idempotency_key", f"{self.hub.clock.now}-{next(self.hub.serial)}")
        try:
            return self.hub.gate.call(op, self.token, lambda: fields)
        except self.hub.module.Refusal as refusal:
            if refusal.code != "unauthorized" or not self.credentials:
                raise
        self.connect()
        return self.hub.gate.call(op, self.token, lambda: fields)

    def connect(self) -> None:
        op = self.hub.module._OPERATIONS[SEAT + "connect"]
        self.token = json.loads(self.hub.gate.call(op, "", lambda: self.credentials))["token"]

    def call(self, operation: str, /, **fields: Any) -> Any:
        return json.loads(self.raw(operation, **fields))

    def __getattr__(self, name: str) -> Any:
        return partial(self.call, name.replace("_", "-"))

    def ask(self, to: str, text: str = "Well?", **data: Any) -> str:
        return self.send(text=text, data={"asks": [{"to": to}], **data})["ask_ids"][0]


class Hub:
    def __init__(self, module: ModuleType, data: Path, start: float = 0, **limits: int) -> None:
        self.data = data
        self.clock = Clock(start)
        self.limits = limits
        self.serial = count()
        self.seats: dict[str, Caller] = {}
        self.start(module)
        self.steward_key = (data / "steward.key").read_text().strip()
        self.steward = Caller(self, "steward", "lab", None)

    def start(self, module: ModuleType) -> None:
        self.module = module
        self.gate = module._Hub(self.data, module._Limits(**self.limits), self.clock)

    def close(self) -> None:
        self.gate.close()

    def restart(self) -> None:
        self.close()
        self.start(self.module)

    def admit(self, name: str, *rooms: str) -> Caller:
        self.steward.enroll(fellow_id=name, operator=name == OPERATOR)
        lease = self.steward.lease(fellow_id=name, rooms=list(rooms))
        secrets = {key: lease[key] for key in ("lease_id", "renewal_secret")}
        seat = self.seats[name] = Caller(self, name, rooms[0], secrets | {"consent": True})
        for room in rooms:
            seat.join(room_id=room)
        return seat

    def open_room(self, room: str, *names: str) -> list[Caller]:
        self.steward.room_create(room_id=room)
        return [self.admit(name, room) for name in names]

    def wait(self, seconds: float, step: float = 30) -> None:
        """Lets time pass as a running hub sees it: with the sweeper's rounds."""
        self.gate.tend()
        while seconds > 0:
            self.clock.advance(min(step, seconds))
            self.gate.tend()
            seconds -= step
