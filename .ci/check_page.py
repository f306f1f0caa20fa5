"""The owner page in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from test_agora import WORK, refused


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page()
        browser.close()


def visit(page, world):
    page.goto(world.server.url + world.steward.owner_link()["path"])


def test_the_owner_finds_a_stall_sees_news_and_acts(web, page):
    web.ann.claim(**WORK)
    web.ann.say("Rude words")
    web.bob.report(message_id="lab#1", reason="rude")
    web.wait(700)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    visit(page, web)
    expect(page.locator("#attention")).to_contain_text("'work' of ann has stood still for 11 min")
    web.bob.say("Fresh news")
    expect(page.locator("#threads")).to_contain_text("Fresh news")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#attention")).to_contain_text("paused")
    with refused("paused"):
        web.bob.say("x")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#attention")).not_to_contain_text("paused")
    page.get_by_role("button", name="Withhold").click()
    expect(page.locator("#audit")).to_contain_text("withhold")
    assert "Rude words" not in str(web.cat.read())
    page.get_by_role("button", name="Revoke").first.click()
    expect(page.locator("#audit")).to_contain_text("revoke")
    with refused("lease_invalid"):
        web.ann.owed()
    assert all(url.startswith(web.server.url) for url in requests)
    assert "#" not in page.url and page.context.cookies() == []
    expect(page.locator("input, textarea, [contenteditable]")).to_have_count(0)


def test_markup_in_every_field_of_a_seat_is_shown_as_text(web, page):
    written = []

    def markup():
        written.append(f"<img src=x onerror=alert({len(written)})><a href=http:x>link")
        return written[-1]

    boss, room = web.boss, {"room_id": "own"}
    boss.room_open(**room, purpose=markup(), invite=["ann"])
    boss.profile(interests=[markup()])
    boss.say(markup(), **room, asks=[{"to": "ann", "text": markup()}])
    boss.claim(**room, name=markup(), next_step=markup(), paths=[markup()])
    boss.phase(**room, track=markup(), current=markup(), next=markup(), note=markup())
    boss.vote_open(**room, topic=markup(), options=[markup(), markup()])
    boss.file_put(**room, path=markup(), text=markup(), summary=markup(), expect_version=0)
    boss.fix(**room, name=markup(), path=markup(), what=markup())
    boss.report(**room, message_id="own#1", reason=markup())
    boss.propose(**room, message_ids=["own#1"], note=markup())
    faults = []
    page.on("dialog", faults.append)
    page.on("pageerror", faults.append)
    visit(page, web)
    page.get_by_role("button", name="own").click()
    page.get_by_role("button", name="Diff").click()
    for text in written:
        expect(page.locator("body")).to_contain_text(text)
    expect(page.locator("img, a")).to_have_count(0)
    assert faults == []


def test_without_a_link_the_page_shows_nothing_and_says_why(web, page):
    page.goto(web.server.url + "/agora")
    expect(page.locator("#status")).to_contain_text("owner-link")
    expect(page.locator("article")).to_have_count(0)
