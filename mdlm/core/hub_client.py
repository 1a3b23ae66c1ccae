"""The names of Hub repos, and calls to the Hub that fail with one line free of secrets."""

import difflib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from mdlm.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TRIES = 7  # over two minutes
_TIMEOUT = 300  # seconds; the client itself would wait for ever
_TRANSIENT = (408, 409, 412, 429)  # with every 5xx; 412 is a commit that another one overtook
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_FIXES = {401: _LOG_IN, 403: _LOG_IN, 404: "Check the name, and that your token may read it."}
_OVER_QUOTA = re.compile(r"storage|quota", re.IGNORECASE)
_FREE_STORAGE = "The storage quota is used up. Delete files on the Hub, lower save.keep, or raise the quota."
_PART = r"\w(?:[\w.-]{0,94}\w)?"


class HubError(UserError):
    """The Hub refused."""


class Unreachable(HubError):
    """Every try failed, for a reason that may pass."""


class _Transient(Unreachable):
    def __init__(self, message: str, is_rate_limit: bool = False, retry_after: int = 0) -> None:
        super().__init__(message)
        self.is_rate_limit = is_rate_limit
        self.retry_after = retry_after  # seconds


def is_repo_id(name: str, needs_owner: bool = True) -> bool:
    """Return whether `name` is OWNER/NAME. The oldest models, such as gpt2, need no owner."""
    pattern = f"({_PART}/){'' if needs_owner else '?'}{_PART}"
    return bool(re.fullmatch(pattern, name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split OWNER/NAME@REVISION."""
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def on_disk(name: str | Path, key: str = "checkpoint") -> Path | None:
    """Return the path of a model's `name`, or None if it can only be a Hub repo. Any other name is refused."""
    fix = "Name a run folder, a checkpoint's folder, a model's folder or a Hub repo."
    try:
        path = Path(name).expanduser()
        if str(name) and path.exists():
            return path
        if is_repo_id(split_revision(str(name))[0]) and not path.parent.exists():
            return None
        siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except (OSError, RuntimeError) as error:  # the second is for an unknown user's home
        raise UserError(f"{key}={name} cannot be read: {str(error).rstrip('.')}. {fix}") from None
    if close := difflib.get_close_matches(path.name, siblings, n=1):
        fix = f"Did you mean {path.with_name(close[0])}?"
    raise UserError(f"{key}={name} does not exist. {fix}")


def check_id(key: str, name: str) -> None:
    if not is_repo_id(name):
        # Not shown: it may be an address with a token in it.
        raise UserError(
            f"{key} must be OWNER/NAME, each of at most 96 letters, digits, _, and single - or . between them."
        )


def arm_repo(repo_id: str, name: str, fingerprint: str) -> str:
    """Return the repo of one arm of a sweep, such as me/model-seed-1-0ee49a9f74."""
    owner, slash, base = str(repo_id).partition("/")
    readable = re.sub(r"\W{2,}|[^\w.]", "-", f"{base}-{name}", flags=re.ASCII)[:85].rstrip("-.")
    return f"{owner}{slash}{readable}-{fingerprint}"


def token() -> str:
    from huggingface_hub import get_token

    if not (found := get_token()):
        raise HubError(f"The Hub needs a token, and there is none. {_LOG_IN}")
    return found


def retried(what: str, call: Callable[[], T], tries: int | None = None, patience: float = 0) -> T:
    """Retry `call` after transient errors. A rate limit is waited out for up to `patience` seconds more.

    `what` begins a sentence, as in "Uploading to me/model".
    """
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise Unreachable(f"{what} failed, since HF_HUB_OFFLINE is set. Unset it.")
    logging.getLogger("huggingface_hub.utils._http").addFilter(_without_signatures)

    def attempt() -> T:
        try:
            get_session().timeout = _TIMEOUT
            return call()
        except Exception as error:
            if isinstance(error, HubError) or not _is_client_error(error):
                raise
            status, cause, retry_after = _diagnosis(error)
        if status and status != 429 and _OVER_QUOTA.search(cause):
            raise HubError(f"{what} was refused ({cause}). {_FREE_STORAGE}")
        if status and status < 500 and status not in _TRANSIENT:
            raise HubError(f"{what} was refused ({cause}). {_FIXES.get(status, '')}".strip())
        raise _Transient(f"{what} failed ({cause}).", status == 429, retry_after)

    def wait(state: Any) -> int:
        return min(max(2**state.attempt_number, state.outcome.exception().retry_after), _TIMEOUT)

    def stop(state: Any) -> bool:
        is_waited_out = state.outcome.exception().is_rate_limit and state.idle_for < patience
        return state.attempt_number >= (tries or _TRIES) and not is_waited_out

    def announce(state: Any) -> None:
        log.warning(f"{state.outcome.exception()} Trying again in {state.next_action.sleep:.0f} s.")

    retry = tenacity.retry_if_exception_type(_Transient)
    retrying = tenacity.Retrying(retry=retry, wait=wait, stop=stop, before_sleep=announce, reraise=True)
    return retrying(attempt)


@contextmanager
def explained(subject: str, fix: str) -> Iterator[None]:
    """Turn a failed download into one message. It adds no retries to the client's, which can fall back on its cache."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise HubError(f"{subject} is gated. Accept its terms on the Hub, and run: hf auth login") from None
    except errors.RevisionNotFoundError:
        raise HubError(f"{subject} has no such revision. Name a branch, a tag or a commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HubError(
            f"{subject} is not on the Hub, or is private and needs `hf auth login`. {fix}"
        ) from None
    except Exception as error:
        if not _is_client_error(error):
            raise
        status, cause, _ = _diagnosis(error)
        if status in (401, 403, 404):
            raise HubError(f"{subject} is refused by the Hub ({cause}): try `hf auth login`. {fix}") from None
        raise Unreachable(
            f"{subject} could not be downloaded ({cause}). Check the connection and run the command again; "
            "finished files are kept."
        ) from None


def _is_client_error(error: Exception) -> bool:
    # Its HTTP library differs by version, Xet raises RuntimeError, and a card's check reads an error page as JSON.
    theirs = type(error).__module__.startswith(("http", "huggingface", "hf_xet", "json"))
    return theirs or isinstance(error, OSError | RuntimeError)


def _diagnosis(error: Any) -> tuple[int | None, str, int]:
    """Return the HTTP status, the cause, and the seconds that a rate limit asks for.

    The error's own text is dropped: it can hold a signed address.
    """
    from huggingface_hub import get_token

    while not hasattr(error, "response") and error.__cause__:
        error = error.__cause__
    if not (status := getattr(getattr(error, "response", None), "status_code", None)):
        return None, getattr(error, "strerror", None) or type(error).__name__, 0
    said = " ".join(str(getattr(error, "server_message", None) or "").split())
    said = said.replace(get_token() or "***", "***")[:300].rstrip(".")
    headers = error.response.headers if status == 429 else {}
    asked = re.search(r"\bt=(\d+)", f"t={headers.get('Retry-After')} {headers.get('RateLimit')}")
    return status, f"HTTP {status}: {said}" if said else f"HTTP {status}", int(asked[1]) if asked else 0


def _without_signatures(record: logging.LogRecord) -> bool:
    record.msg = re.sub(r"\?\S+", "", record.getMessage())
    record.args = ()
    return True
