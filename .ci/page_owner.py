"""A person at the owner page, as fixtures."""

import subprocess
from contextlib import closing

import pytest
from browsers import launch
from playwright.sync_api import expect, sync_playwright

DESK = {"width": 1200, "height": 800}
PHONE = {"width": 360, "height": 640}
SHELL = {
    "shell": True,
    "cwd": "/",
    "env": {"PATH": ""},
}  # elsewhere, and with no Python on its path
expect.set_options(timeout=15_000)


class Owner:
    """A person at the page."""

    def __init__(self, page, downloads):
        self.page = page
        self.downloads = downloads
        self.main = page.locator("main")
        self.header = page.locator("header")
        self.errors = []
        self.questions = []
        self.agrees = True
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("dialog", lambda dialog: self.reply_to(dialog))

    def reply_to(self, dialog):
        self.questions.append(dialog.message)
        if self.agrees:
            dialog.accept()
        else:
            dialog.dismiss()

    def visit(self, world, view="now", base=None):
        self.page.goto(f"{base or world.server.url}{world.steward.owner_link()['path']}/{view}")
        self.await_view(view)

    def go(self, view):
        self.page.evaluate("view => { location.hash = view }", view)
        self.await_view(view)

    def await_view(self, view):
        expect(self.main.locator(f'> [data-key="#{view}"]')).to_be_visible()

    def look_again(self):
        """As on coming back to the tab, which spares a test the wait for the next poll."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name).first

    def unfold(self, words, within=None):
        """Returns what was folded away."""
        fold = (within or self.main).locator("summary", has_text=words).first
        fold.click()
        return fold.locator("..")

    def item(self, words):
        return self.main.locator("article", has_text=words).first

    def panel(self, title):
        return self.main.locator(f'section[data-key="{title}"]')

    def tile(self, title):
        return self.main.locator(".tile", has_text=title)

    def column(self, name):
        return self.main.locator(f".column[data-key={name}]")

    def is_on_first_screen(self, part):
        box = part.bounding_box()
        return box["y"] + box["height"] < self.page.viewport_size["height"]

    def await_rest(self):
        expect(self.page.locator("[aria-disabled]")).to_have_count(0)

    def spills_sideways(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")


def paste(within):
    subprocess.run(within.locator("code").first.text_content(), check=True, timeout=60, **SHELL)


@pytest.fixture(scope="module")
def tab(request, tmp_path_factory):
    """One for all of a file's tests: each hub has its own port, and so its own storage."""
    name = getattr(request.module, "BROWSER", "chromium")
    downloads = tmp_path_factory.mktemp("downloads")
    with (
        sync_playwright() as playwright,
        closing(launch(playwright, name, downloads_path=downloads)) as browser,
    ):
        yield Owner(browser.new_context(ignore_https_errors=True).new_page(), downloads)


@pytest.fixture
def owner(tab):
    tab.errors.clear()
    tab.questions.clear()
    tab.agrees = True
    tab.page.set_viewport_size(DESK)
    yield tab
    tab.page.goto("about:blank")
    # Firefox looks for an icon by itself, and reports that the policy forbids it.
    assert [error for error in tab.errors if "/favicon.ico" not in error.message] == []
