"""How the benchmarks time a job and print a figure beside its target.

With AGORA_BENCH_TINY=1 each runs at a size that shows only that it still works.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median

Job = Callable[[], object]


def sized(full: float, tiny: float) -> float:
    return tiny if os.environ.get("AGORA_BENCH_TINY") else full


def report(measure: str, figures: str, value: float, least: float = 0, most: float = -1) -> None:
    if least:
        verdict = f"{'met' if value >= least else 'MISSED':7}(at least {least})"
    elif most >= 0:
        verdict = f"{'met' if value <= most else 'MISSED':7}(at most {most})"
    else:
        verdict = ""
    print(f"{measure:48}{value:8.2f}  {verdict:21}  {figures}".rstrip(), flush=True)


def seconds_of(job: Job) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each, taken in turns so that the machine's moods hit all alike."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(each) for each in zip(*taken, strict=True)]


def report_ratio(measure: str, rounds: int, small: Job, large: Job, most: float = -1) -> None:
    low, high = in_turns(rounds, partial(seconds_of, small), partial(seconds_of, large))
    report(measure, f"{high * 1000:.2f} ms against {low * 1000:.2f}", high / low, most=most)
