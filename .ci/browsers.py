"""Starts the system's own browsers, for the owner page's checks and its picture."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager

# Firefox's list of downloads would open by itself, and take the focus from the page.
FIREFOX_SETTINGS = {"browser.download.alwaysOpenPanel": False, "browser.download.panel.shown": True}


def launch(playwright, name, **options):
    """Playwright drives a stock Firefox over WebDriver BiDi, so it downloads no browser."""
    program = shutil.which(name) or shutil.which(f"{name}-esr")
    assert program, f"install {name}"
    if name == "firefox":
        options |= {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_SETTINGS}
    return getattr(playwright, name).launch(executable_path=program, **options)


class WebKit:
    """A WebDriver session. Playwright drives only its own build of WebKit, and not Debian's."""

    def __init__(self, port):
        self.port = port
        self.path = "/session"
        self.path += "/" + self.call("", capabilities={})["sessionId"]

    def call(self, command, method="POST", **fields):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as driver:
            driver.request(method, self.path + command, json.dumps(fields))
            response = driver.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def click(self, xpath):
        (element,) = self.call("/element", using="xpath", value=xpath).values()
        self.call(f"/element/{element}/click")

    def close(self):
        self.call("", "DELETE")


def await_port(port, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert time.monotonic() < deadline, "WebKit's driver did not start"
        time.sleep(0.1)


@contextmanager
def webkit(home):
    """It has no headless mode, so it gets a virtual screen."""
    assert shutil.which("WebKitWebDriver"), "install webkit2gtk-driver, xvfb and xauth"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["xvfb-run", "--auto-servernum", "WebKitWebDriver", f"--port={port}"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as driver:
        try:
            await_port(port)
            with closing(WebKit(port)) as session:
                yield session
        finally:
            os.killpg(driver.pid, signal.SIGTERM)
