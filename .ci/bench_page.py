"""The owner page's figures, from one run in Chromium. It asserts nothing.

python .ci/bench_page.py
"""

import http.client
import json
import sys
import tempfile
import time
import timeit
import uuid
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, cycle
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import busy_hub
from bench_report import report, sized
from browsers import launch
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parent.parent))

from test_agora import SEAT, STEWARD, World, fetch, hub_process, write_config

EVENTS = sized(10_000, 200)
TASKS = sized(200, 20)
MINUTES = sized(90, 2)
LIMITS = {"events": 10**6, "idempotency_records": 10**6, "database_bytes": 2**30}
LOADS = sized(9, 1)
ROUNDS = sized(12, 1)
ROUND_SECONDS = sized(4.2, 0.1)  # two of the page's polls
# Resolves in the frame after the first screen is drawn, with the time since navigation began.
FIRST_SCREEN = """new Promise(resolve => {
  const look = () => document.querySelector(".tile")
    ? requestAnimationFrame(() => resolve(performance.now())) : requestAnimationFrame(look);
  look();
})"""


def post(connection, operation, fields, token=""):
    headers = {"Authorization": f"Bearer {token}"}
    connection.request("POST", SEAT + operation, json.dumps(fields).encode(), headers)
    response = connection.getresponse()
    reply = json.load(response)
    if response.status != 200:
        raise RuntimeError(reply)
    return reply


def send(connection, token):
    """Without the client, whose own writes to disk would hide a slower hub."""
    fields = {"room_id": "lab", "text": "A line of talk.", "idempotency_key": uuid.uuid4().hex}
    post(connection, "send", fields, token)


@contextmanager
def busy_hub_process(folder):
    """16 seats, 200 tasks and 10,000 events, in a process of its own. Yields a link, and `send`."""
    data = folder / "data"
    with closing(World(data, "", **LIMITS)) as world:
        world.clock.wall = time.time() - (MINUTES + 5) * 60  # so that its afternoon ends about now
        for name in *busy_hub.SEATS, "boss":
            world.admit(name)
        busy_hub.fill(world, TASKS, MINUTES)
        names = cycle(busy_hub.SEATS)
        for _ in range(EVENTS - world.steward.overview()["capacity"]["events"]["used"]):
            world.seats[next(names)].say("The flow at the narrows peaks at 3.1 m/s. " * 5)
        path = world.steward.owner_link()["path"]
    config = write_config(data, **world.limits)
    with hub_process("serve", "--data", data, "--config", config, "--port", 0) as hub:
        with closing(http.client.HTTPConnection("127.0.0.1", hub.port)) as connection:
            lease = world.ada.credentials | {"consent": True}
            token = post(connection, "connect", lease)["token"]
            yield hub.url + path, partial(send, connection, token)


def first_screen(browser, link):
    times = []
    for _ in range(LOADS):
        with closing(browser.new_page()) as page:
            page.goto(link, wait_until="commit")
            times.append(page.evaluate(FIRST_SCREEN))
    figures = f"median of {LOADS} loads; the slowest {max(times):.0f}"
    report("first screen, ms", figures, median(times), most=1000)


def seconds_per_send(send_one):
    """The mean, which unlike the median shows the few sends that a read holds up."""
    started = time.perf_counter()
    for sent in count(1):
        send_one()
        if (elapsed := time.perf_counter() - started) > ROUND_SECONDS:
            return elapsed / sent


def sends_beside_a_page(browser, link, send_one):
    """Nobody touches the page, but each of its polls finds a change: its dearest case."""
    alone = []
    watched = []
    with closing(browser.new_page()) as page:
        for _ in range(ROUNDS):
            page.goto("about:blank")
            alone.append(seconds_per_send(send_one))
            page.goto(link)
            page.evaluate(FIRST_SCREEN)
            watched.append(seconds_per_send(send_one))
    ratios = [with_page / without for with_page, without in zip(watched, alone, strict=True)]
    figures = f"{1000 * median(watched):.2f} ms against {1000 * median(alone):.2f}"
    figures += f"; {ROUNDS} rounds, from {min(ratios):.2f} to {max(ratios):.2f}"
    report("a send with the page open, x without", figures, median(ratios), most=1.05)


def cost_of_a_poll(link):
    """A steadier view of the same: the share of the hub's time that the page's polls can take."""
    address = urlsplit(link)
    milliseconds = {}
    for operation in "pulse", "overview":
        call = partial(fetch, address.port, "GET", STEWARD + operation, bearer=address.fragment)
        milliseconds[operation] = 1000 * median(timeit.repeat(call, number=1, repeat=51))
    figures = ", ".join(f"{name} {value:.1f} ms" for name, value in milliseconds.items())
    share = sum(milliseconds.values()) / 20
    report("a poll and its read, % of the 2 s between", figures, share, most=5)


def main():
    with tempfile.TemporaryDirectory() as name, busy_hub_process(Path(name)) as (link, send_one):
        with sync_playwright() as playwright, closing(launch(playwright, "chromium")) as browser:
            first_screen(browser, link)
            sends_beside_a_page(browser, link, send_one)
        cost_of_a_poll(link)


if __name__ == "__main__":
    main()
