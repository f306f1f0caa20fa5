"""Using the owner page against a real hub."""

import http.client
import json
import re
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import busy_hub
import pytest
from page_owner import DESK, PHONE, owner, paste, tab
from playwright.sync_api import expect

import agora
from test_agora import SEAT, STEWARD, World, cli, fetch, refused, until

__all__ = ["owner", "tab"]

AXE = (files("axe_playwright_python") / "axe.min.js").read_text("utf-8")


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    seats = " ".join([*busy_hub.SEATS, "boss"])
    with closing(World(tmp_path_factory.mktemp("busy") / "data", seats, served=True)) as world:
        busy_hub.fill(world)
        yield world


class SubPathProxy(BaseHTTPRequestHandler):
    """Serves the test's hub under /team/hub, and nothing elsewhere."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.thawed.wait(30)
        if not self.path.startswith("/team/hub/"):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.hub_port)) as hub:
            hub.request(self.command, self.path.removeprefix("/team/hub"), body, self.headers)
            reply = hub.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())

    do_POST = do_GET


@pytest.fixture
def proxy(web):
    with ThreadingHTTPServer(("127.0.0.1", 0), SubPathProxy) as server:
        server.hub_port = web.port
        server.url = f"http://127.0.0.1:{server.server_port}/team/hub"
        server.paths = []
        server.thawed = threading.Event()
        server.thawed.set()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.thawed.set()
        server.shutdown()


def report_two(web):
    for text in "First insult", "Second insult":
        web.bob.report(message_id=web.ann.say(text)["message_id"], reason="rude")


def holds(file, text):
    with suppress(FileNotFoundError):  # a browser renames a download when it is complete
        return file.read_bytes() == text.encode()


def audited(web, operation):
    return [row for row in web.steward.audit()["audit"] if row["operation"] == operation]


# ---- Every view ----

# An id within a sentence is as high as its line.
SMALL_TARGETS = """
[...document.querySelectorAll("a:not(.id), button, input, summary")].filter(node => {
  const box = node.getBoundingClientRect();
  return node.checkVisibility() && Math.min(box.width, box.height) < 43.9;
}).map(node => node.outerHTML)"""
VIOLATIONS = """axe.run({resultTypes: ["violations"]}).then(found =>
  found.violations.map(rule => `${rule.id}: ${rule.nodes[0].html}`))"""


@pytest.mark.parametrize("size, scheme", [(PHONE, "dark"), (DESK, "light")])
def test_every_view_shows_the_hub_fits_the_screen_and_passes_axe(busy, owner, size, scheme):
    owner.page.set_viewport_size(size)
    owner.page.emulate_media(color_scheme=scheme)
    owner.visit(busy)
    owner.page.evaluate(f"() => {{ {AXE} }}")
    for view in busy_hub.VIEWS:
        check_view(owner, view)
        assert owner.page.evaluate(VIOLATIONS) == [], view


def check_view(owner, view):
    owner.go(view)
    expect(owner.main).to_contain_text(busy_hub.VIEWS[view])
    assert not re.search(r"undefined|NaN|null\b(?!,)|\[object", owner.main.text_content()), view
    assert not owner.spills_sideways(), view
    assert owner.page.evaluate(SMALL_TARGETS) == [], view


def test_a_phones_first_screen_has_needs_progress_and_cost(busy, owner):
    owner.page.set_viewport_size(PHONE)
    owner.visit(busy)
    needs = len(busy.steward.overview()["attention"])
    done = busy.steward.digest()["board_counts"]["done"]
    tiles = owner.main.locator(".tile")
    expect(tiles).to_contain_text([f"Needs you{needs}", f"{done} of 80 tasks", "$38.85 of $60.00"])
    for part in *tiles.all(), owner.item("asks you").locator("blockquote"):
        assert owner.is_on_first_screen(part)
    assert owner.page.title() == f"({needs}) Agora"


def test_an_empty_hub_and_a_wrong_address_are_explained(make, owner):
    owner.visit(make("", served=True))
    expect(owner.tile("Needs you")).to_have_text("Needs younothing")
    for view in "work", "timeline", "talk", "files", "seats", "review":
        owner.go(view)
    owner.go("talk?thread=lab%2399")
    expect(owner.main).to_contain_text("lab#99 is no thread")
    expect(owner.page.get_by_role("alert")).to_have_count(0)


# ---- Old data ----


def test_a_stopped_hub_is_said_with_the_age_of_the_data(web, owner):
    web.ann.say("Good night.")
    web.boss.seat_status(fleet={"state": "running"})  # and is then killed
    owner.visit(web)
    web.close()
    expect(owner.header).to_contain_text(re.compile(r"does not answer.*What you see is \d+ s old"))
    assert owner.page.title() == "The hub does not answer."
    owner.page.evaluate("state.confirmedAt -= 3 * 3600e3")  # as if it had been off for so long
    expect(owner.item("ann")).to_contain_text("wrote 3 h ago")
    owner.follow("files")
    expect(owner.main).to_contain_text("This view needs the hub")
    web.start()
    owner.await_view("files?room=lab")
    expect(owner.page.get_by_role("alert")).to_have_text("The fleet has stopped.")


def test_a_link_that_expires_takes_the_data_off_the_screen_and_out_of_back(web, owner):
    web.ann.say("A secret.", mentions=["bob"], private=True)
    owner.visit(web, "talk")
    owner.go("talk?query=secret")
    web.clock.advance(86_401)
    expect(owner.header).to_contain_text("needs a new link")
    assert "secret" not in owner.main.text_content()
    owner.page.go_back()
    expect(owner.main).to_have_text(re.compile(r"^\S+ \S+ owner-link --data=\S+Copy$"))
    paste(owner.main)
    owner.visit(web)
    expect(owner.page.get_by_role("alert")).to_have_count(0)


def test_an_older_or_a_wrong_link_in_one_tab_leaves_the_others_signed_in(web, owner):
    older = web.steward.owner_link()["path"]
    web.clock.advance(80_000)
    owner.visit(web)
    with closing(owner.page.context.new_page()) as other:
        with other.expect_response(lambda response: not response.ok):
            other.goto(web.server.url + "/agora#9999999999.wrong")
        other.goto(f"{web.server.url}{older}/seats")
        expect(other.locator("main")).to_contain_text("lease to")
        with other.expect_response(lambda response: not response.ok):
            web.clock.advance(10_000)
        expect(other.locator("main")).to_contain_text("lease to")  # by the newer link
    owner.page.reload()
    owner.await_view("now")


def test_a_frozen_hub_is_said_too(web, proxy, owner):
    owner.visit(web, base=proxy.url)
    proxy.thawed.clear()
    owner.look_again()
    expect(owner.header).to_contain_text(re.compile(r"does not answer.* s old"))


def test_without_a_link_the_page_shows_nothing_and_says_why(web, owner):
    owner.page.goto(web.server.url + "/agora")
    expect(owner.page.get_by_role("alert")).to_contain_text(re.compile("new link.*owner-link"))
    expect(owner.main).to_be_empty()


# ---- Acting ----


def test_a_double_click_acts_once(web, owner):
    report_two(web)
    owner.visit(web, "review")
    owner.button("Withhold").dblclick(delay=100)
    expect(owner.main).to_contain_text("decided: withhold")
    owner.await_rest()
    assert owner.questions == ["Withhold lab#1 of ann? This cannot be undone."]
    assert "First insult" not in str(web.cat.read())
    assert "Second insult" in str(web.cat.read())
    owner.button("Pause").dblclick(delay=150)
    expect(owner.header).to_contain_text("The hub is paused.")
    owner.await_rest()
    assert (len(audited(web, "pause")), len(audited(web, "resume"))) == (1, 0)


def test_a_seat_is_paused_by_keyboard_and_revoked_only_after_a_yes(web, owner):
    owner.visit(web, "seats")
    card = owner.item("ann")
    owner.button("Pause", card).focus()
    for _ in range(2):
        owner.page.keyboard.press("Enter")
    expect(owner.button("Resume", card)).to_be_focused()
    owner.await_rest()
    with refused("paused"):
        web.ann.say("Hello")
    owner.page.keyboard.press("Tab")
    owner.agrees = False
    owner.page.keyboard.press("Enter")
    assert len(owner.questions) == 1 and not audited(web, "revoke")
    owner.agrees = True
    owner.page.keyboard.press("Enter")
    expect(owner.page.get_by_role("status")).to_have_text("Revoke ann, and pass its work on: done.")
    with refused("lease_invalid"):
        web.ann.owed()


def test_review_names_authors_works_while_paused_and_pages_the_audit_log(make, owner):
    web = make(served=True, list_rows=20)
    report_two(web)
    web.cat.propose(message_ids=[web.bob.say("A fine idea")["message_id"]], note="Keep it")
    for _ in range(10):
        web.steward.resume()
        web.steward.pause()
    owner.visit(web, "review")
    expect(owner.item("First insult")).to_contain_text("ann wrote in lab#1")
    expect(owner.item("Keep it")).to_contain_text("bob wrote in lab#3A fine idea")
    owner.button("Withhold").click()
    log = owner.panel("Audit log")
    expect(log.locator("article").first).to_contain_text(re.compile("withhold.*message id lab#1"))
    expect(log).not_to_contain_text("withheld")  # a place in the log, which is no message's number
    expect(owner.item("First insult")).to_contain_text(re.compile("decided: withhold.*rude"))
    expect(owner.item("First insult").get_by_role("button")).to_have_count(0)
    expect(log.locator("article:visible")).to_have_count(4)
    owner.unfold("Show all 20")
    expect(log.locator("article:visible")).to_have_count(20)
    owner.follow("Earlier page")
    expect(owner.panel("Audit log")).to_contain_text("room-create")
    owner.follow("talk")
    expect(owner.item("First insult")).to_contain_text("withheld from seats")
    expect(owner.item("Second insult")).not_to_contain_text("withheld")


# ---- Finding things ----


def test_a_file_is_read_compared_and_downloaded(web, owner):
    texts = ["one\nsame\n", "\ufefftwo\r\nsame\n", "three\nsame\n"]
    for seat, text in zip([web.ann, web.bob, web.cat], texts, strict=True):
        seat.put(text)
    owner.visit(web, "files")
    owner.follow("doc.md")
    expect(owner.main.locator(".line")).to_have_text(["1three", "2same"])
    owner.follow("All versions")
    owner.item("Changes in version 2").get_by_role("link", name="doc.md").click()
    expect(owner.panel("Version 2")).to_contain_text("not the latestbob")
    owner.button("Download").click()
    until(lambda: [file for file in owner.downloads.iterdir() if holds(file, texts[1])])
    owner.page.get_by_label("From").fill("1")
    owner.button("Compare").click()
    expect(owner.main.locator(".line")).to_have_text(
        ["@@ -1,2 +1,2 @@", "-one", "+U+FEFFtwoU+000D", "same"]
    )


def test_on_a_phone_a_long_files_versions_come_first_and_its_lines_have_pages(web, owner):
    web.ann.put("".join(f"line {number}\n" for number in range(1, 2003)))
    owner.page.set_viewport_size(PHONE)
    owner.visit(web, "files?path=doc.md&version=1")
    for words in "All versions", "Compare", "line 1":
        assert owner.is_on_first_screen(owner.main.get_by_text(words, exact=True)), words
    owner.main.get_by_text("Next page").click()
    expect(owner.main.locator(".line")).to_have_text(["2001line 2001", "2002line 2002"])


def test_threads_search_back_and_reload(make, owner):
    web = make(served=True, page_events=5)
    first = web.ann.say("The opening")["message_id"]
    web.cat.say("A needle, aside")
    for number in range(11):
        web.bob.say(f"Reply {number}", reply_to=first)
    messages = owner.main.locator("article")
    owner.visit(web, "talk")
    owner.follow("Earlier messages")
    expect(messages.first).to_contain_text("Reply 5")
    owner.follow("Thread")
    expect(messages).to_have_count(12)
    owner.page.get_by_label("Words to find").fill("NEEDLE")
    owner.page.keyboard.press("Enter")
    expect(messages).to_have_text([re.compile("A needle, aside")])
    owner.page.evaluate("history.back()")
    expect(messages).to_have_count(12)
    owner.page.reload()
    expect(messages).to_have_count(12)
    assert owner.page.evaluate("location.hash") == "#talk?room=lab&thread=lab%231"


def test_a_question_is_shown_with_its_message(web, owner):
    web.ann.say("The figures are unpublished.", asks=[{"to": "boss", "text": "May we?"}])
    owner.visit(web)
    expect(owner.item("May we?")).to_contain_text("The figures are unpublished.")


def test_a_hit_deep_in_a_message_is_shown(web, owner):
    web.ann.say("Hay.\n" * 200 + "Here is the needle at last.\n" + "Hay.\n" * 200)
    owner.visit(web, "talk?query=NEEDLE")
    expect(owner.main.locator("blockquote:visible")).to_contain_text("needle at last.")


def test_a_search_goes_through_the_whole_room_and_a_hit_leads_both_ways(make, owner):
    web = make(served=True, page_events=3, search_scan_bytes=1)
    for text in ["one", "two", "three", "needle", *map(str, range(5, 20))]:
        web.ann.say(text)
    texts = owner.main.locator("blockquote")
    owner.visit(web, "talk?query=needle")
    owner.follow("lab#4")
    expect(texts).to_have_text(["two", "three", "needle", "5", "6"])
    owner.follow("Later messages")
    expect(texts).to_have_text(["needle", "5", "6", "7", "8"])
    owner.follow("Earlier messages")
    expect(texts).to_have_text(["three", "two", "one"])


def test_a_search_that_stops_short_says_so_and_goes_on(make, owner):
    web = make(served=True, search_scan_bytes=1)
    for text in ["needle", *["hay"] * 55]:
        web.ann.say(text)
    owner.visit(web, "talk?query=needle")
    expect(owner.main).to_contain_text("None so far.")
    owner.follow("Earlier messages")
    expect(owner.main.locator("blockquote")).to_have_text(["needle"])


def test_ids_are_links_wherever_they_stand(web, owner):
    ask = web.ann.ask("bob")
    web.bob.say("Yes.", answers=[ask])
    web.cat.claim(name="essay", next_step="See lab#2, and not issue#3.")
    web.cat.report(message_id="lab#1", reason="Rude")
    for view, ref in {"talk": ask, "work": "lab#2", "now": "lab#1", "review": "lab#1"}.items():
        owner.visit(web, view)
        expect(owner.main.get_by_role("link", name="issue#3")).to_have_count(0)
        owner.follow(ref)
        expect(owner.item("this one")).to_have_attribute("data-key", ref.partition(".")[0])


def test_a_long_proposal_opens_to_its_end(web, owner):
    message = web.bob.say("A fine idea. " * 300 + "The end.")
    web.cat.propose(message_ids=[message["message_id"]])
    owner.visit(web, "review")
    owner.unfold("The whole text")
    expect(owner.main.locator("blockquote:visible")).to_contain_text("The end.")


def test_work_shows_decisions_asks_votes_tests_and_results(busy, owner):
    owner.visit(busy, "work")
    expect(owner.item("decision:currency")).to_contain_text("All costs are in euros.")
    expect(owner.item("fay asks hana")).to_contain_text("Can you check my sums?")
    expect(owner.item("Which design?")).to_contain_text(re.compile("turbineswinner4 votes.*ben"))
    expect(owner.item("cost-table")).to_contain_text("the fixed file lacks To come.")
    done = owner.column("done")
    owner.unfold("Show all", done)
    count = busy.steward.digest()["board_counts"]["done"]
    expect(done.locator("article:visible")).to_have_count(count)
    expect(done).to_contain_text("Done; two sources differ.")
    expect(owner.panel("The plan")).to_contain_text("dropped by gus")
    owner.follow("talk")
    expect(owner.item("result of a vote")).to_contain_text("'Free turbines': 4")


# ---- Updates ----


def test_news_moves_nothing_and_keeps_focus_selection_and_typing(web, owner):
    for number in range(50):
        web.ann.say(f"Old message {number}.")
    owner.visit(web, "talk")
    owner.page.get_by_label("Words to find").fill("half typed")
    message = owner.item("Old message 5.")
    message.get_by_role("link", name="Thread").focus()
    message.locator("blockquote").evaluate("node => getSelection().selectAllChildren(node)")
    focused = owner.page.evaluate_handle("document.activeElement")
    top = message.bounding_box()["y"]
    for number in range(60):  # more than a page
        web.bob.say(f"New message {number}.")
    owner.look_again()
    expect(owner.main).to_contain_text("New message 59.")
    assert message.bounding_box()["y"] == pytest.approx(top, abs=1)
    assert focused.evaluate("node => node.tagName === 'A' && node === document.activeElement")
    assert owner.page.evaluate("getSelection().toString()") == "Old message 5."
    expect(owner.page.get_by_label("Words to find")).to_have_value("half typed")


def test_a_card_in_use_outlasts_a_change_of_column_and_the_cut_of_its_list(web, owner):
    text = "A long account. " * 50
    web.ann.claim(name="essay", next_step=text)
    owner.visit(web, "work")
    owner.main.locator("summary").focus()
    web.ann.claim(name="essay", status="done", result=text)
    owner.look_again()
    done = owner.column("done")
    expect(done.locator("article summary")).to_be_focused()
    for name in "abcde":
        web.bob.claim(name=name, next_step="Do it")
        web.bob.claim(name=name, status="done")
    owner.look_again()
    expect(done.locator("> h3")).to_have_text("done 6")
    expect(done.locator("article summary")).to_be_focused()


def read_far_down_then_open_a_thread(web, owner):
    """Returns the message that was being read, and where it stood."""
    for number in range(40):
        web.ann.say(f"Old message {number}.")
    owner.visit(web, "talk?room=lab")
    message = owner.item("Old message 9.")
    message.evaluate("node => node.scrollIntoView({block: 'center'})")
    top = message.bounding_box()["y"]
    message.get_by_role("link", name="Thread").press("Enter")
    expect(owner.main.locator("article")).to_have_count(1)
    return message, top


def test_back_returns_to_the_same_message_and_link_whatever_came_since(web, owner):
    message, top = read_far_down_then_open_a_thread(web, owner)
    for number in range(60):  # more than a page
        web.bob.say(f"New message {number}.")
    owner.page.evaluate("history.back()")
    expect(owner.main).to_contain_text("New message 59.")
    assert message.bounding_box()["y"] == pytest.approx(top, abs=1)
    expect(message.get_by_role("link", name="Thread")).to_be_focused()


def test_latest_messages_lands_on_the_latest(web, owner):
    read_far_down_then_open_a_thread(web, owner)
    owner.follow("Latest messages")
    expect(owner.item("Old message 39.")).to_be_in_viewport()


def test_a_new_room_does_not_take_the_place_of_the_one_on_the_page(web, owner):
    owner.visit(web, "talk")
    web.steward.room_create(room_id="annex")
    web.steward.room_close(room_id="lab")
    owner.look_again()
    expect(owner.main.locator("[aria-current]")).to_have_text("lab (closed)")


def test_the_room_outlasts_a_view_that_has_none(web, owner):
    web.steward.room_create(room_id="yard")
    owner.visit(web, "talk?room=yard")
    owner.go("seats")
    owner.follow("work")
    expect(owner.main.locator("[aria-current]")).to_have_text("yard")


# ---- Seats' text ----

# A line's visible characters, by where they stand on the screen.
LEFT_TO_RIGHT = """line => {
  const places = [];
  const texts = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    [...texts.currentNode.data].forEach((character, index) => {
      const range = new Range();
      range.setStart(texts.currentNode, index);
      range.setEnd(texts.currentNode, index + 1);
      places.push([range.getBoundingClientRect().left, character]);
    });
  }
  return places.sort((a, b) => a[0] - b[0]).map(place => place[1].trim()).join("");
}"""


# Hebrew letters, in the order in which they are read.
A, B, C, D = "\u05d0\u05d1\u05d2\u05d3"
LINES_AS_SEEN = {
    f"if {A}{B} < 100 - 7 + {C}:": f"if{B}{A}<100-7+{C}:",
    f"{A} = 100 - 7": f"{A}=100-7",
    f"{A}, {B} 12 {C} ok {D}.": f".{D}ok{C}12{B},{A}",
    f"title = '{A}, {B} 12 {C}'": f"title='{C}12{B},{A}'",
}


@pytest.mark.parametrize("more", ["", "&from=0"])
def test_right_to_left_prose_reads_in_order_and_moves_nothing_in_code(web, owner, more):
    web.ann.put("".join(f"{line}\n" for line in LINES_AS_SEEN))
    owner.visit(web, f"files?path=doc.md&version=1{more}")
    lines = owner.main.locator(".line:not(.hunk) > :last-child").all()
    assert [line.evaluate(LEFT_TO_RIGHT) for line in lines] == list(LINES_AS_SEEN.values())


def test_text_cannot_reorder_spill_or_pass_for_a_label_and_what_is_cut_opens(web, owner):
    web.ann.put("pay 100\n")
    web.ann.put("pay \u202e001\u202c\n")
    web.ann.say("Z" + "\u0301" * 300)
    web.ann.say("Hello\n\u2192 asks bob")
    web.ann.say("W" * 3000 + " the end")
    family = "\U0001f468\u200d\U0001f469\u200d\U0001f467 \u0645\u06cc\u200c\u0631\u0648\u0645"
    web.ann.say(family)
    owner.page.set_viewport_size(PHONE)
    owner.visit(web, "talk")
    expect(owner.item("lab#1").locator("mark")).to_have_text("U+0301 and 295 more")
    expect(owner.item("lab#2").locator("blockquote")).to_contain_text("asks bob")
    expect(owner.item("lab#2").locator(".chip")).to_have_count(0)
    assert owner.item("lab#4").locator("blockquote").text_content() == family
    assert "the end" not in owner.main.inner_text()
    owner.unfold("The whole text")
    assert "the end" in owner.main.inner_text()
    assert not owner.spills_sideways()
    owner.go("files?path=doc.md&version=2&from=1")
    assert owner.main.locator(".line.good").text_content() == "+pay U+202E001U+202C"


def test_markup_in_every_field_stays_text_in_a_box_for_seats_text(web, owner):
    written = []

    def markup():
        written.append(f"<img src=x onerror=alert({len(written)})>")
        return written[-1]

    boss = web.boss
    room = {"room_id": "own"}
    boss.room_open(**room, invite=["ann"])
    boss.say(markup(), **room)
    boss.say(markup(), **room, asks=[{"to": "ann", "text": markup(), "default": markup()}])
    boss.claim(**room, name=markup(), next_step=markup(), paths=[markup()])
    boss.phase(**room, track=markup(), current=markup(), next=markup(), note=markup())
    boss.vote_open(**room, topic=markup(), options=[markup(), markup()])
    boss.file_put(**room, path=markup(), text="", summary=markup(), expect_version=0)
    boss.fix(**room, name=markup(), path=markup(), what=markup(), present=markup())
    boss.store(**room, key=markup(), value={"a": markup()}, expect_version=0)
    boss.report(**room, message_id="own#1", reason=markup())
    boss.propose(**room, message_ids=["own#1"], note=markup())
    web.wait(660)
    web.ann.seat_status(activity="stopped", detail=markup())
    boxed = ""
    owner.visit(web)
    for view in "now", "work", "timeline", "talk", "files", "seats", "review":
        owner.go(f"{view}?room=own")
        in_boxes = "".join(owner.main.locator("blockquote, bdi, .spell").all_text_contents())
        assert owner.main.text_content().count("<img") == in_boxes.count("<img"), view
        assert owner.page.locator("img, textarea, [contenteditable]").count() == 0
        boxed += in_boxes
    assert [text for text in written if text not in boxed] == []
    assert owner.questions == []


# ---- Reaching the page ----


def test_behind_a_sub_path_with_a_closing_slash_an_idle_page_asks_only_the_pulse(web, proxy, owner):
    owner.page.goto(proxy.url + web.steward.owner_link()["path"].replace("#", "/#"))
    owner.button("Pause").click()
    expect(owner.header).to_contain_text("The hub is paused.")
    assert all(path.startswith("/team/hub/") or path == "/favicon.ico" for path in proxy.paths)
    proxy.paths.clear()
    while len(proxy.paths) < 2:
        owner.look_again()
    assert set(proxy.paths) == {f"/team/hub{STEWARD}pulse"}
    assert owner.page.evaluate("[location.hash, document.cookie]") == ["#now", ""]


def test_over_tls(tmp_path, owner):
    cert = tmp_path / "cert.pem"
    key = tmp_path / "key.pem"
    make_pair = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -days 1".split()
    subprocess.run([*make_pair, "-keyout", key, "-out", cert], check=True, capture_output=True)
    with agora.serve(tmp_path / "data", port=0, tls_cert=cert, tls_key=key):
        link = cli("owner-link", "--data", tmp_path / "data").strip()
        assert link.startswith("https://127.0.0.1:")
        owner.page.goto(link)
        owner.button("Pause").click()
        expect(owner.header).to_contain_text("The hub is paused.")


def test_the_link_can_write_only_what_the_page_has_buttons_for(web):
    page_pass = web.steward.owner_link()["path"].partition("#")[2]
    allowed = set()
    for path, op in agora._OPERATIONS.items():
        if op.caller != "anyone" and (op.method == "POST" or path.startswith(SEAT)):
            body = "{}" if op.method == "POST" else None
            reply = json.loads(fetch(web.port, op.method, path, body, page_pass)[2])
            if reply.get("error", {}).get("code") != "unauthorized":
                allowed.add(path)
    assert allowed == {STEWARD + name for name in ("pause", "resume", "revoke", "review")}
