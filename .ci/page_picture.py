"""Makes the README's picture, .ci/page.png: the owner page at the end of the README's own demo.

It needs Chromium, and the packages of .ci/requirements.txt.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from browsers import launch
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parent.parent
README = (ROOT / "README.md").read_text("utf-8")


def start_demo(folder):
    for name in "agora.py", "agora.json":
        shutil.copy(ROOT / name, folder)
    for name in "seat.py", "demo.ini":
        block = re.search(rf"`{name}`:\n\n```\w+\n(.*?)```", README, re.DOTALL)
        Path(folder, name).write_text(block[1])
    words = shlex.split(re.search(r"(?m)^python (agora.py fleet demo.ini .*)", README)[1])
    return subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.PIPE, text=True)


def main():
    folder = Path(tempfile.gettempdir(), "agora-demo")  # the page shows this path
    folder.mkdir()
    with (
        ExitStack() as cleanup,
        sync_playwright() as playwright,
        closing(launch(playwright, "chromium")) as browser,
    ):
        cleanup.callback(shutil.rmtree, folder)
        page = browser.new_page(viewport={"width": 1100, "height": 840})
        with start_demo(folder) as fleet:
            page.goto(next(line.split()[-1] for line in fleet.stdout if "/agora#" in line))
            fleet.stdout.read()
        assert fleet.returncode == 0
        page.get_by_text("Its hub is off").wait_for()
        page.screenshot(path=ROOT / ".ci" / "page.png")


if __name__ == "__main__":
    main()
