"""The released programs, taken from git and loaded beside the one in the checkout."""

import importlib.util
import subprocess
import sys
import typing
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent
COMMITS = {"1.0.0": "f380834", "1.1.0": "ae8a630", "1.2.0": "6699745"}
LATEST = "1.2.0"


def write_released(folder: Path, version: str = LATEST) -> Path:
    for name in "agora.py", "agora.json":
        content = subprocess.check_output(["git", "show", f"{COMMITS[version]}:{name}"], cwd=ROOT)
        (folder / name).write_bytes(content)
    return folder / "agora.py"


def load_released(folder: Path, version: str = LATEST) -> ModuleType:
    name = "agora_" + version.replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, write_released(folder, version))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # typing caches annotations by value, and would hand it the equal bounds of an earlier load.
    for clear_cache in typing._cleanups:
        clear_cache()
    spec.loader.exec_module(module)
    return module
