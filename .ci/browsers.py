"""Starts the system's own browsers, for the owner page's checks and its benchmark."""

import shutil

# Firefox's list of downloads would open by itself, and take the focus from the page.
FIREFOX_SETTINGS = {"browser.download.alwaysOpenPanel": False, "browser.download.panel.shown": True}


def launch(playwright, name, **options):
    """Playwright drives a stock Firefox over WebDriver BiDi, so it downloads no browser."""
    program = shutil.which(name) or shutil.which(f"{name}-esr")
    assert program, f"install {name}"
    if name == "firefox":
        options |= {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_SETTINGS}
    return getattr(playwright, name).launch(executable_path=program, **options)
