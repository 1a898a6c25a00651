"""Name what a file is when it is not the checkpoint, statistics or buffer that it should be."""

from collections.abc import Collection

from zoo.errors import ZooError
from zoo.files import decode_text

_LONE_WEIGHTS = (
    "a lone PyTorch file, such as the policy.pth from inside a checkpoint: it has no hyperparameters or spaces. "
    "Give the whole zip that `model.save` wrote"
)
_ARCHIVES = {b"\x1f\x8b": "gzip", b"7z\xbc\xaf": "7-Zip", b"Rar!": "RAR", b"\xfd7zXZ": "xz", b"BZh": "bzip2"}


def refuse_placeholder(head: bytes, origin: object) -> None:
    """Stop at what a failed download leaves in a file's place."""
    text = decode_text(head).lstrip().lower()
    if not head.strip(b"\x00\xef\xbb\xbf \t\r\n"):
        cause = "is empty" + (" at its start" if len(head) > 1000 else "") + ". Download or save it again"
    elif text.startswith("version https://git-lfs"):
        cause = "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or name the Hub repo as owner/repo"
    elif text.startswith(("/annex/objects/", ".git/annex/")):
        cause = "is a git-annex pointer, not the file itself. Run `git annex get` on it"
    elif text.startswith("<") and ("<html" in text or "<!doctype html" in text or "<head" in text):
        cause = "is a saved HTML page, not the file that the page shows. Download it with the page's raw link"
    else:
        return
    raise ZooError(f"{origin} {cause}.")


def refuse_binary(head: bytes, origin: object) -> None:
    """Stop at a file that is neither a zip nor text."""
    if head.startswith(b"\x80\x02\x8a\x0a"):
        what = _LONE_WEIGHTS
    elif head.startswith(b"\x80") and b"stable_baselines." in head:
        what = "a pickle from the TensorFlow stable-baselines, which zoo can't load. Use that library"
    elif head.startswith(b"\x80"):
        what = "a pickle, such as statistics or a replay buffer, not a checkpoint. Give the agent's zip or its folder"
    elif kind := next((kind for magic, kind in _ARCHIVES.items() if head.startswith(magic)), None):
        what = f"a {kind} archive, not a zip. Unpack it, and give the checkpoint inside"
    else:
        return
    raise ZooError(f"{origin} is {what}.")


def other_zip(names: Collection[str], origin: object) -> ZooError:
    """The error for a sound zip, or a folder, without a `data` member."""
    if not names:
        return ZooError(f"{origin} is empty: it has no members. Download or save it again.")
    if any(name.endswith("/data.pkl") for name in names):
        return ZooError(f"{origin} is {_LONE_WEIGHTS}.")
    listed = ", ".join(name[:80] for name in sorted(names)[:6]) + (", ..." if len(names) > 6 else "")
    if any(name.lower().endswith(".pth") for name in names):
        return ZooError(f"{origin} has weights ({listed}) but no `data` member. Give the whole zip that SB3 wrote.")
    return ZooError(f"{origin} is not an SB3 checkpoint: it has no `data` member, only {listed}. Check the path.")
