"""The ways to write a place on the Hub. Only `parse_address` needs the Hub's client, which is slow to import."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from zoo.errors import ZooError

_PART = r"(?!.*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"{_PART}/{_PART}(?<!\.git)", re.ASCII)
_HOSTS = ("huggingface.co/", "www.huggingface.co/", "hf.co/")
_RESPELLINGS = {  # what people paste and the client's parser doesn't read
    r"(?i)^hf://": "hf://",
    r"(?i)^(https?://)?www\.(?=huggingface\.co/)": "",
    r"^((?:https?://|(?!hf:))[^/]+/[^/]+/[^/]+?)(\.git|/(commits|discussions|settings)\b.*)/?$": r"\1",
    r"^((?:https?://|(?!hf:))[^/]+/[^/]+/[^/]+)/commit/": r"\1/tree/",
    r"(@|/(?:blob|resolve|raw|tree)/)refs/(heads|tags)/": r"\1refs%2F\2%2F",
}


@dataclass(frozen=True)
class Address:
    repo_id: str
    revision: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self.repo_id}{revision}" + (f"/{self.file}" if self.file else "")


def is_repo_id(text: str) -> bool:
    return _REPO_ID.fullmatch(text) is not None


def is_safe_path(text: str) -> bool:
    """Whether a name from the Hub stays below the folder that it is joined to, on any system."""
    plain = text.isprintable() and not re.search(r"[\\:]", text) and len(text) <= 1000
    return plain and all(part.strip(". ") and len(part.encode()) <= 255 for part in text.split("/"))


def is_explicit(text: str) -> bool:
    """Whether `text` can only be a web or Hub address, and not a mistyped path."""
    return "://" in text or text.lower().startswith(_HOSTS)


def parse_address(text: str) -> Address:
    """Read `owner/repo`, `[hf://]owner/repo[@revision][/file]` or the URL of a repo or of a file in it."""
    from huggingface_hub import parse_hf_uri

    text = text.strip()
    uri_text = text if is_explicit(text) else f"hf://{text}"
    for pattern, replacement in _RESPELLINGS.items():
        uri_text = re.sub(pattern, replacement, uri_text)
    try:
        uri = parse_hf_uri(uri_text)
    except ValueError:
        uri = None
    if uri is None and not uri_text.startswith("hf://"):
        raise ZooError("Only URLs of a repo on huggingface.co are fetched. Download the file and give its path.")
    if uri is None or not is_repo_id(uri.id):
        raise ZooError(f"{text!r} is not a repo id. Write it as owner/repo, in letters, digits, '-', '_' and '.'.")
    if uri.type != "model":
        raise ZooError(f"{text} is not a model repo. Give one as owner/repo, or download the zip and give its path.")
    if (file := uri.path_in_repo) and not is_safe_path(file):
        raise ZooError(f"{file!r} is not a file in a repo. Write it as hf://{uri.id}/folder/name.zip.")
    return Address(uri.id, uri.revision and checked_revision(uri.revision), file or None)


def checked_revision(revision: str) -> str:
    if not is_safe_path(revision):
        raise ZooError(f"{revision!r} is not a revision. Give a branch, a tag or a commit hash.")
    return revision
