"""Lints the owner page's script, by the rules in eslint.config.mjs."""

import subprocess
from pathlib import Path

import agora

HERE = Path(__file__).parent


def lint(script):
    command = [HERE / "node_modules/.bin/eslint", "--stdin", "--stdin-filename", "page.js"]
    return subprocess.run(command, cwd=HERE, input=script, capture_output=True, encoding="utf-8")


def test_the_script_is_clean():
    result = lint(agora._PAGE_SCRIPT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_linter_finds_a_misspelt_name_and_markup():
    found = lint("document.body.innerHTML = drwa();").stdout
    assert "no-undef" in found and "no-restricted-properties" in found
