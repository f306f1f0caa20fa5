"""The owner page in WebKit, the engine of every browser on an iPhone: each view, and each thing
that the page asks of a browser."""

import re
from contextlib import closing

import busy_hub
import pytest
from browsers import webkit
from check_page import LEFT_TO_RIGHT, LINES_AS_SEEN, SMALL_TARGETS

from test_agora import World, until

# WebKit's window is never narrower than its toolbar, which is still a phone's width to the style.
WIDTH_ON_A_PHONE = "document.body.style.width = '360px', document.body.scrollWidth"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with webkit(tmp_path_factory.mktemp("webkit")) as running:
        running.call("/window/rect", width=360, height=700)
        yield running


@pytest.fixture
def browser(session):
    yield session
    session.call("/url", url="about:blank")


def await_text(browser, words):
    until(lambda: words in browser.evaluate("document.getElementById('page').textContent"))


def visit(browser, world, view, words):
    browser.call("/url", url=f"{world.server.url}{world.steward.owner_link()['path']}/{view}")
    until(lambda: browser.evaluate(f"!!document.querySelector('[data-key=\"#{view}\"]')"))
    await_text(browser, words)


def test_every_view_shows_the_hub_and_fits_a_phone(browser, tmp_path):
    seats = " ".join([*busy_hub.SEATS, "boss"])
    with closing(World(tmp_path / "data", seats, served=True)) as world:
        busy_hub.fill(world, minutes=10)
        for view, words in busy_hub.VIEWS.items():
            visit(browser, world, view, words)
            text = browser.evaluate("document.querySelector('main').innerText")
            assert not re.search(r"undefined|NaN|\[object|cannot be drawn", text), view
            assert browser.evaluate(WIDTH_ON_A_PHONE) <= 360, view
            assert browser.evaluate(SMALL_TARGETS.strip()) == [], view


def test_a_button_acts(browser, web):
    visit(browser, web, "now", "Needs you")
    browser.click("//button[.='Pause']")
    await_text(browser, "The hub is paused.")
    assert web.steward.overview()["paused"]


def test_back_and_news_keep_the_readers_place(browser, web):
    for number in range(40):
        web.ann.say(f"Old message {number}.")
    visit(browser, web, "talk", "Old message 39.")
    message = "document.querySelector('[data-key=\"lab#10\"]')"
    browser.evaluate(f"{message}.scrollIntoView({{block: 'center'}})")
    top = browser.evaluate(f"{message}.getBoundingClientRect().top")
    browser.click("//*[@data-key='lab#10']//a[.='Thread']")
    await_text(browser, "Latest messages")
    web.bob.say("A new message.")
    browser.call("/back")
    await_text(browser, "A new message.")
    assert browser.evaluate(f"{message}.getBoundingClientRect().top") == pytest.approx(top, abs=1)


def test_hidden_characters_are_marked_and_right_to_left_text_is_in_order(browser, web):
    web.ann.put("\n".join(["\u202e", *LINES_AS_SEEN]))
    visit(browser, web, "files?path=doc.md&version=1", "U+202E")
    lines = "[...document.querySelectorAll('.line + .line > :last-child')]"
    assert browser.evaluate(f"{lines}.map({LEFT_TO_RIGHT})") == list(LINES_AS_SEEN.values())
