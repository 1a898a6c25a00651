"""The ways to write a place on the Hub, read without the Hub's client, which is slow to import."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from zoo.errors import ZooError

_PART = r"(?!.*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"{_PART}/{_PART}(?<!\.git)", re.ASCII)
_REVISION = r"refs/(?:pr|convert|heads|tags)/[^/]+|[^/]*"
_SHORT = re.compile(rf"(?P<repo>[^/@]*/[^/@]*)(?:@(?P<revision>{_REVISION}))?(?:/(?P<file>.*))?", re.DOTALL)
_PAGE = re.compile(rf"(?:blob|resolve|raw|tree|commit)/(?P<revision>{_REVISION})(?:/(?P<file>.*))?", re.DOTALL)
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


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
    return "://" in text or text.lower().startswith(tuple(f"{host}/" for host in _HOSTS))


def parse_address(text: str) -> Address:
    """Read `owner/repo`, `[hf://]owner/repo[@revision][/file]` or the URL of a repo or of a file in it."""
    text = text.strip()
    if text.lower().startswith("hf://") or not is_explicit(text):
        short = re.sub(r"(?i)^hf://(models/(?=[^/]+/[^/]))?", "", text).rstrip("/")
        match = _SHORT.fullmatch(short)
        repo_id, revision, file = (match["repo"], match["revision"], match["file"]) if match else (short, None, None)
    else:
        owner, _, rest = _hub_path(text).partition("/")
        name, _, rest = rest.partition("/")
        repo_id, page = f"{owner}/{name.removesuffix('.git')}", _PAGE.fullmatch(rest)
        revision, file = (page["revision"], unquote(page["file"] or "")) if page else (None, None)
    if repo_id.partition("/")[0] in ("datasets", "spaces"):
        raise ZooError(f"{text} is not a model repo. Give one as owner/repo, or download the zip and give its path.")
    if not is_repo_id(repo_id):
        raise ZooError(f"{text!r} is not a repo id. Write it as owner/repo, in letters, digits, '-', '_' and '.'.")
    if file and not is_safe_path(file):
        raise ZooError(f"{file!r} is not a file in a repo. Write it as hf://{repo_id}/folder/name.zip.")
    return Address(repo_id, None if revision is None else checked_revision(unquote(revision)), file or None)


def checked_revision(revision: str) -> str:
    if not is_safe_path(revision):
        raise ZooError(f"{revision!r} is not a revision. Give a branch, a tag or a commit hash.")
    return revision


def _hub_path(text: str) -> str:
    """The path of a URL on huggingface.co, or on the mirror that HF_ENDPOINT names."""
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        known = url.hostname in _HOSTS or url.netloc == (urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc or None)
    except ValueError:
        known = False
    if not known or url.scheme not in ("http", "https"):
        raise ZooError("Only URLs on huggingface.co are fetched. Download the file yourself and give its path.")
    return url.path.strip("/")
