"""Which version of the user's own code a run was trained with."""

import hashlib
import inspect
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.cores import safe_children
from zoo.notes import note
from zoo.run_folder.history import changed_code
from zoo.state.code import is_users_file

_LISTED = 5


def code_version() -> dict[str, Any]:
    """The git commit, and a SHA-256 of each loaded module that is neither Python's nor an installed package's."""
    files = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and "site-packages" not in file
        and (module.__dict__.get("__package__") or name).partition(".")[0] not in ("zoo", *sys.stdlib_module_names)
        and is_users_file(file)
    }
    hashes = _notebook_hashes() if "__file__" not in vars(sys.modules["__main__"]) else {}
    for name, file in files.items():
        with suppress(OSError):
            hashes[file.name if name in ("__main__", "__mp_main__") else name] = _sha256(file.read_bytes())
    return {"git_commit": _git_commit(files["__main__"].parent if "__main__" in files else None), "modules": hashes}


def note_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    changed = changed_code(before.get("modules", {}), now["modules"])
    commits = [str(version.get("git_commit") or "")[:7] for version in (before, now)]
    moved = f"git was at {commits[0]} and is at {commits[1]}" if all(commits) and commits[0] != commits[1] else ""
    if changed:
        names = ", ".join(changed[:_LISTED]) + f" and {len(changed) - _LISTED} more" * (len(changed) > _LISTED)
        note(f"your code has changed since this run was saved: {names}" + f" ({moved})" * bool(moved))
    elif moved:
        note(f"since this run was saved the commit has changed ({moved}), though none of the modules in use has")


def _notebook_hashes() -> dict[str, str]:
    """A notebook has no file, so each of its classes and functions stands for a module."""
    hashes = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == "__main__":
            functions = filter(inspect.isfunction, vars(value).values()) if inspect.isclass(value) else [value]
            with suppress(OSError):  # typed into the plain interpreter
                hashes[name] = _sha256("".join(map(inspect.getsource, functions)).encode())
    return hashes


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _git_commit(folder: Path | None) -> str | None:
    with safe_children(), suppress(OSError, subprocess.SubprocessError):
        if (git := shutil.which("git")) and Path(git).is_absolute():
            command = [git, "rev-parse", "--verify", "HEAD"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10, check=True)
            return done.stdout.strip()
    return None
