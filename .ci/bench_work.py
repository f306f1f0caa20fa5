"""What sweeps, reads and the plan cost as a room's work grows. It asserts nothing.

python .ci/bench_work.py

Calls go to the gate in this process, with rates and the caps on the log lifted.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from bench_report import in_turns, report, report_ratio, seconds_of, sized
from gate import Caller, Hub, no_caps

import agora

LIMITS = agora._Limits()
NAMES = [f"seat{n}" for n in range(LIMITS.active_leases)]
ROUNDS = sized(5, 1)
CLAIMS = sized(250, 20)
FINISHED = sized(2000, 30)
TASKS = sized(200, 20)
serial = count()


@contextmanager
def room() -> Iterator[tuple[Hub, list[Caller]]]:
    with tempfile.TemporaryDirectory() as folder:
        with closing(Hub(agora, Path(folder), **no_caps(agora))) as hub:
            yield hub, hub.open_room("lab", *NAMES)


def claim_in_turns(seats: list[Caller], claims: int) -> None:
    for n in range(claims):
        seats[n % len(seats)].claim(name=f"claim{n}", next_step="Go on", paths=[f"src/{n}/"])


def sweeps() -> None:
    def sweep_of(claims: int) -> float:
        with room() as (hub, seats):
            claim_in_turns(seats, claims)
            hub.wait(LIMITS.claim_ttl_seconds - 1, step=LIMITS.claim_ttl_seconds - 1)
            hub.clock.advance(1)
            return seconds_of(hub.gate.tend) * 1000

    few, many = in_turns(ROUNDS, partial(sweep_of, CLAIMS // 10), partial(sweep_of, CLAIMS))
    figures = f"{many:.1f} ms against {few:.1f}"
    report(f"sweep of {CLAIMS} due claims, x of {CLAIMS // 10}", figures, many / few, most=12)


def live_rows() -> None:
    """The reader holds one claim in both rooms; the other rows are other seats'."""
    with room() as (_, few), room() as (_, many):
        for seats, rows in (few, CLAIMS // 10), (many, CLAIMS):
            seats[0].claim(name="mine", next_step="Go on")
            claim_in_turns(seats[1:], rows - 1)
        sizes = f"at {CLAIMS} live rows, x at {CLAIMS // 10}"
        for name in "owed", "wake":
            jobs = (partial(seats[0].raw, name) for seats in (few, many))
            report_ratio(f"{name} {sizes}", 40 * ROUNDS, *jobs, most=1.5)
        # It lists every row, so it may grow as its reply does.
        jobs = (partial(seats[0].raw, "digest") for seats in (few, many))
        report_ratio(f"digest {sizes}", 10 * ROUNDS, *jobs, most=10)


def new_tasks(number: int) -> list[dict[str, object]]:
    """A chain, in which each waits for the one before."""
    names = [f"task{next(serial)}" for _ in range(number)]
    return [
        {"name": name, "next_step": "Go on", "after": names[:n][-1:]}
        for n, name in enumerate(names)
    ]


def take_and_finish(seat: Caller) -> float:
    """Returns the seconds of the `take` alone."""
    taken = {}
    seconds = seconds_of(lambda: taken.update(seat.take()))
    seat.claim(name=taken["key"].removeprefix("claim:"), status="done", result="Done.")
    return seconds


def take() -> None:
    rounds = 20
    with room() as (_, few), room() as (_, many):
        for seat, finished in (few[0], 20 - rounds // 2), (many[0], FINISHED - rounds // 2):
            for _ in range(finished // 10):
                seat.plan(tasks=new_tasks(10))
                for _ in range(10):
                    take_and_finish(seat)
            seat.plan(tasks=new_tasks(rounds))
        low, high = in_turns(rounds, *(partial(take_and_finish, s[0]) for s in (few, many)))
    figures = f"{high * 1000:.2f} ms against {low * 1000:.2f}"
    report(f"take at {FINISHED:,} finished tasks, x at 20", figures, high / low, most=1.25)


def plan() -> None:
    def plan_of(tasks: int) -> float:
        with room() as (_, seats):
            seats[0].plan(tasks=new_tasks(2))  # so that its statements are compiled
            return seconds_of(partial(seats[0].raw, "plan", tasks=new_tasks(tasks))) * 1000

    few, many = in_turns(ROUNDS, partial(plan_of, TASKS // 10), partial(plan_of, TASKS))
    figures = f"{many:.1f} ms against {few:.1f}"
    report(f"plan of {TASKS} tasks, x of {TASKS // 10}", figures, many / few, most=12)


if __name__ == "__main__":
    for section in sweeps, live_rows, take, plan:
        section()
