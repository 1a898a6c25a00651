"""Calls to the Hub's client: with a time limit, and with its errors put into words."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from huggingface_hub import errors, get_session, get_token

from zoo.errors import FailureError, ZooError
from zoo.notes import printable, say

# The client retries every request but these, which are matched against "STATUS METHOD /path".
_SENT_ONCE = re.compile(r"/revision/|/repos/create$|/validate-yaml$|/commit/main$|^5\d\d GET (?!/api/)")
WAITS = (1, 2, 4)  # seconds before each retry of one of them
LONGEST_WAIT = 60
SILENCE_LIMIT = 60  # seconds without a byte, for the requests to which the client sets no limit
LOG_IN = "Run `hf auth login`, or set HF_TOKEN"

T = TypeVar("T")

_calling = ContextVar("calling the Hub", default=False)


class NoRepoError(ZooError):
    """The repo doesn't exist, or this account may not see it. The Hub doesn't say which."""


class OutageError(FailureError):
    """The Hub can't be used at the moment."""


class NoRevisionError(ZooError):
    """The repo lacks the branch, tag or commit."""


def call(action: Callable[[], T], repo_id: str, *, writing: bool = False, retry: bool = True) -> T:
    """Run `action`, and turn whatever the client raises into a ZooError. Of nested calls, the outermost retries."""
    waits = iter(WAITS if retry and not _calling.get() else ())
    while True:
        try:
            with _supervised():
                return action()
        except Exception as error:
            if isinstance(error, ZooError) and not isinstance(error, OutageError):
                raise
            explained = error if isinstance(error, OutageError) else _explain(error, repo_id, writing)
            wait = next(waits, None) if isinstance(explained, OutageError) and _sent_once(error) else None
            if wait is None or (wait := max(wait, _asked_wait(error))) > LONGEST_WAIT:
                raise explained from (error.__cause__ if explained is error else error)
        say(f"A request to the Hub for {repo_id} failed. Trying again in {wait} s.")
        time.sleep(wait)


def require_token(repo_id: str) -> None:
    if not call(get_token, repo_id):
        raise ZooError(
            f"Writing to {repo_id} needs a Hugging Face token, and none was found. {LOG_IN}. "
            "`zoo push --dry-run DIR` writes the repo to a folder without one."
        )


def _explain(error: Exception, repo_id: str, writing: bool) -> ZooError:
    causes = list(_causes(error))
    if answer := next((cause for cause in causes if isinstance(cause, errors.HfHubHTTPError)), None):
        return _explain_answer(answer, repo_id, writing)
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        return OutageError(f"Reaching {repo_id} needs the Hub, but HF_HUB_OFFLINE is set. Unset it and try again.")
    if any(isinstance(cause, UnicodeEncodeError) or type(cause).__name__ == "LocalProtocolError" for cause in causes):
        # The client's own message quotes the header, and so the token.
        return ZooError(f"The Hugging Face token holds characters that no token has. {LOG_IN} again.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return FailureError(f"{_brief(error)}. Check the disk, or point HF_HUB_CACHE at another folder.")
    if type(error) is ValueError:
        return FailureError(f"The Hub's client refused the request for {repo_id}: {_brief(error)}")
    return OutageError(
        f"The connection to the Hub failed for {repo_id} ({_brief(error)}). "
        "Check the network, any proxy and HF_ENDPOINT, then try again."
    )


def _explain_answer(error: errors.HfHubHTTPError, repo_id: str, writing: bool) -> ZooError:
    status = error.response.status_code
    reason = f"{status}: {_brief(error.server_message)}" if error.server_message else str(status)
    if isinstance(error, errors.GatedRepoError):
        return ZooError(f"{repo_id} is gated. Ask for access on its Hub page. {LOG_IN} to use that account.")
    if isinstance(error, errors.RevisionNotFoundError):
        return NoRevisionError(f"{repo_id} has no such revision. Check the branch, tag or commit hash.")
    if isinstance(error, errors.RepositoryNotFoundError) and not (writing and status == 401):
        return NoRepoError(
            f"The Hub has no repo {repo_id}, or it is private. Check the name. {LOG_IN} for a private one."
        )
    if status == 401:
        return ZooError(f"The Hub did not accept the token for {repo_id}. {LOG_IN} to a valid one.")
    if status == 403 and writing:
        return ZooError(
            f"The token has no permission to write to {repo_id} ({reason}). "
            "Use a write token, and a repo under your own name or your organisation's."
        )
    if status == 412:
        return OutageError(f"{repo_id} got another commit meanwhile, so nothing was changed. Look at it and try again.")
    if status == 429:
        when = f"in {seconds} s" if (seconds := _asked_wait(error)) else "in a few minutes"
        return OutageError(f"The Hub is limiting the rate of requests for {repo_id} (429). Try again {when}.")
    if status >= 500 or status == 408:
        return OutageError(f"The Hub has a server error for {repo_id} ({reason}). Try again later.")
    return ZooError(
        f"The Hub refused the request for {repo_id} ({reason}). Check the repo's page and your permissions."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _sent_once(error: Exception) -> bool:
    for cause in _causes(error):
        if request := getattr(cause, "_request", None):
            status = cause.response.status_code if hasattr(cause, "response") else ""
            return bool(_SENT_ONCE.search(f"{status} {request.method} {request.url.path}"))
        if isinstance(cause, json.JSONDecodeError):  # an error page, where the client expected an answer
            return True
    return False


def _asked_wait(error: Exception) -> int:
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            seconds = cause.response.headers.get("Retry-After", "")
            return int(seconds[:9]) if seconds.isdecimal() else 0
    return 0


def _brief(error: object) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    token = get_token()
    return printable((text.replace(token, "***") if token else text)[:200].rstrip("."))


@contextmanager
def _supervised() -> Iterator[None]:
    """Limit silences and mute the client's log, for this thread's calls alone: others may use the client too."""
    hooks = get_session().event_hooks["request"]
    if _limit_silence not in hooks:
        hooks.append(_limit_silence)
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_is_not_ours)
    token = _calling.set(True)
    try:
        yield
    finally:
        _calling.reset(token)


def _limit_silence(request: Any) -> None:
    if _calling.get():
        limits = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: limit or SILENCE_LIMIT for kind, limit in limits.items()}


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _calling.get() or record.levelno < logging.WARNING  # lower levels are there because the user asked
