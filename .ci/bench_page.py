"""The owner page's figures, from one run in Chromium. It asserts nothing.

python .ci/bench_page.py
"""

import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import count, cycle
from pathlib import Path
from statistics import median

import busy_hub
from browsers import launch
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parent.parent))

import agora
from test_agora import World, hub_process, write_config

EVENTS = 10_000
LIMITS = {"events": 10**6, "idempotency_records": 10**6, "database_bytes": 2**30}
LOADS = 9
ROUNDS = 8
ROUND_SECONDS = 4.2  # two of the page's polls
# Resolves in the frame after the first screen is drawn, with the time since navigation began.
FIRST_SCREEN = """new Promise(resolve => {
  const look = () => document.querySelector(".tile")
    ? requestAnimationFrame(() => resolve(performance.now())) : requestAnimationFrame(look);
  look();
})"""


def report(measure, value, most, figures):
    verdict = "met" if value <= most else "MISSED"
    print(f"{measure:44}{value:8.2f}  {verdict:7}(at most {most})  {figures}", flush=True)


@contextmanager
def busy_hub_process(folder):
    """16 seats, 200 tasks and 10,000 events, in a process of its own. Yields a link and a seat."""
    data = folder / "data"
    with closing(World(data, "", **LIMITS)) as world:
        world.clock.wall = time.time() - 95 * 60  # so that its afternoon ends about now
        for name in *busy_hub.SEATS, "boss":
            world.admit(name)
        busy_hub.fill(world)
        names = cycle(busy_hub.SEATS)
        for _ in range(EVENTS - world.steward.overview()["capacity"]["events"]["used"]):
            world.seats[next(names)].say("The flow at the narrows peaks at 3.1 m/s. " * 5)
        path = world.steward.owner_link()["path"]
    config = write_config(data, **world.limits)
    with hub_process("serve", "--data", data, "--config", config, "--port", 0) as hub:
        with agora.Client(world.seat_file("ada", hub.url)) as seat:
            yield hub.url + path, seat


def first_screen(browser, link):
    times = []
    for _ in range(LOADS):
        with closing(browser.new_page()) as page:
            page.goto(link, wait_until="commit")
            times.append(page.evaluate(FIRST_SCREEN))
    figures = f"median of {LOADS} loads; the slowest {max(times):.0f}"
    report("first screen, ms", median(times), 1000, figures)


def seconds_per_send(seat):
    """The mean, which unlike the median shows the few sends that a read holds up."""
    started = time.perf_counter()
    for sent in count(1):
        seat.call("send", room_id="lab", text="A line of talk.")
        if (elapsed := time.perf_counter() - started) > ROUND_SECONDS:
            return elapsed / sent


def sends_beside_a_page(browser, link, seat):
    """Nobody touches the page, but each of its polls finds a change: its dearest case."""
    alone = []
    watched = []
    with closing(browser.new_page()) as page:
        for _ in range(ROUNDS):
            page.goto("about:blank")
            alone.append(seconds_per_send(seat))
            page.goto(link)
            page.evaluate(FIRST_SCREEN)
            watched.append(seconds_per_send(seat))
    ratios = [with_page / without for with_page, without in zip(watched, alone, strict=True)]
    figures = f"{1000 * median(watched):.2f} ms against {1000 * median(alone):.2f}"
    figures += f"; {ROUNDS} rounds, from {min(ratios):.2f} to {max(ratios):.2f}"
    report("a send with the page open, x without", median(ratios), 1.05, figures)


def main():
    with tempfile.TemporaryDirectory() as folder, busy_hub_process(Path(folder)) as (link, seat):
        with sync_playwright() as playwright, closing(launch(playwright, "chromium")) as browser:
            first_screen(browser, link)
            sends_beside_a_page(browser, link, seat)


if __name__ == "__main__":
    main()
