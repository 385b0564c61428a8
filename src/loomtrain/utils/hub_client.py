"""Asking the Hugging Face Hub, through its own client, which caches, retries and has time limits.

The client is imported late: that is slow, and local files do not need it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from loomtrain.errors import UserError
from loomtrain.utils.repositories import Commits, Repository, Snapshot

logger = logging.getLogger(__name__)

T = TypeVar("T")


def snapshot_of(repository: Repository, commits: Commits) -> Snapshot:
    """Return the repository at the commit that `commits` has for it, or else at today's."""
    return commits.find(repository) or Snapshot(repository, _resolve(repository))


def _resolve(repository: Repository) -> str:
    import huggingface_hub as hub

    try:
        return patiently(partial(_ask_for_commit, repository))
    except Exception as error:  # the client lets its HTTP library's errors through
        reason = reason_of(error)
        # A node may lack the token with which its cache was filled.
        if not isinstance(error, hub.errors.RevisionNotFoundError):
            with suppress(hub.errors.RevisionResolutionError, ValueError):
                commit = _ask_for_commit(repository, local_files_only=True)
                logger.info(f"The Hub did not give {repository} ({reason}), so its cache is used.")
                return commit
        what = "is not a folder, and the" if repository.kind == "model" else "did not load: the"
        raise UserError(
            f"{repository} {what} Hub did not give it ({reason}). {advice_for(error, repository)}"
        ) from error


def _ask_for_commit(repository: Repository, local_files_only: bool = False) -> str:
    import huggingface_hub as hub

    revision = hub.HfApi().resolve_revision(
        repository.name,
        repo_type=repository.kind,
        revision=repository.revision,
        local_files_only=local_files_only,
    )
    return revision.resolved


def fetch(snapshot: Snapshot, name: str) -> Path | None:
    """Return a file, or None if the commit is known to have none of that name."""
    import huggingface_hub as hub

    repository = snapshot.repository
    where: dict[str, Any] = {"repo_type": repository.kind, "revision": snapshot.commit}
    with _fetching(snapshot, name):
        in_cache = hub.try_to_load_from_cache(repository.name, name, **where)
        if isinstance(in_cache, str):
            return Path(in_cache)
        if in_cache is not None:  # the cache knows that there is no such file
            return None
        # The listing says what exists, since the client takes a mirror's 404 for a lost connection.
        if name not in _listing(snapshot):
            return None
        return Path(hub.hf_hub_download(repository.name, name, **where))


def file_names(snapshot: Snapshot) -> list[str]:
    """List a commit's files, by their relative paths."""
    with _fetching(snapshot, "list of files"):
        return _listing(snapshot)


def _listing(snapshot: Snapshot) -> list[str]:
    import huggingface_hub as hub

    name = snapshot.repository.name
    where: dict[str, Any] = {"repo_type": snapshot.repository.kind, "revision": snapshot.commit}
    with suppress(hub.errors.CachedRepoTreeNotFoundError):
        return [file.path for file in hub.get_cached_repo_tree(name, **where)]

    # Only a download puts the listing into the client's cache, and a download hides why the Hub
    # gave none. So the listing is first asked for by itself.
    entries = hub.HfApi().list_repo_tree(name, recursive=True, **where)
    names = [entry.path for entry in entries if isinstance(entry, hub.RepoFile)]
    with suppress(OSError), hub.utils.disable_progress_bars():  # the cache may be read-only
        hub.snapshot_download(name, allow_patterns=[], **where)
    return names


@contextmanager
def _fetching(snapshot: Snapshot, what: str) -> Iterator[None]:
    try:
        with _time_limit():
            yield
    except Exception as error:  # the client lets its HTTP library's errors through
        pinned = Repository(snapshot.repository.name, snapshot.commit, snapshot.repository.kind)
        raise UserError(
            f"{snapshot} may have a {what} that is not in the cache, and the Hub did not give it "
            f"({reason_of(error)}). {advice_for(error, pinned)}"
        ) from error


def patiently(ask: Callable[[], T]) -> T:
    """Ask within the client's time limit, and again if the Hub was busy.

    The client tries some requests only once, so its back-off is called here for those.
    """
    import huggingface_hub as hub

    with _time_limit():
        try:
            return ask()
        except Exception as error:
            response = _response_in(error)
            if response is None or not _is_busy(response.status_code):
                raise
        request = response.request
        hub.utils.http_backoff(
            request.method, str(request.url), headers=hub.utils.build_hf_headers()
        )
        return ask()


@contextmanager
def _time_limit() -> Iterator[None]:
    """Give HF_HUB_ETAG_TIMEOUT to the requests that the client sends without any limit."""
    import huggingface_hub as hub

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"]
        seconds = hub.constants.HF_HUB_ETAG_TIMEOUT
        request.extensions["timeout"] = {phase: limits[phase] or seconds for phase in limits}

    hooks = hub.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def reason_of(error: BaseException) -> str:
    """Return on one line what the server has said, or else all that the library says."""
    response = _response_in(error)
    if response is None:
        return " ".join(str(error).split()).removesuffix(".") or type(error).__name__
    status = f"{response.status_code} {response.reason_phrase}"
    message = response.headers.get("X-Error-Message") or _http_error_in(error).server_message
    return f"{status}: {message.removesuffix('.')}" if message else status


def advice_for(error: BaseException, repository: Repository) -> str:
    """Say what to do about a request that has failed."""
    import huggingface_hub as hub

    response = _response_in(error)
    if isinstance(error, hub.errors.HFValidationError):
        return "Check the name."
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return "Name a branch, a tag or a commit that it has."
    if response is None or _is_busy(response.status_code):
        return f"Try again, or run `{_filling_command(repository)}` where the Hub can be reached."
    if response.status_code == HTTPStatus.FORBIDDEN:
        return "Ask for access on its page, and check that your token may read it."
    return "Check the name; a private or gated one needs `hf auth login`."


def is_about_the_hub(error: BaseException) -> bool:
    """Tell whether the Hub has refused or was out of reach, and did not send something unusable."""
    import huggingface_hub as hub

    out_of_reach = (ConnectionError, hub.errors.LocalEntryNotFoundError, hub.utils.httpx.HTTPError)
    return isinstance(error, out_of_reach) or _response_in(error) is not None


def _filling_command(repository: Repository) -> str:
    """Return a command that puts the repository into the cache."""
    if repository.kind == "dataset":
        return "loomtrain prepare"
    command = f"hf download {repository.name}"
    if repository.revision:
        command += f" --revision {repository.revision}"
    return command


def _is_busy(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _response_in(error: BaseException) -> Any:
    http_error = _http_error_in(error)
    return http_error.response if http_error else None


def _http_error_in(error: BaseException | None) -> Any:
    """Find the server's refusal, which the libraries wrap in errors of their own."""
    import huggingface_hub as hub

    while error is not None and not isinstance(error, hub.errors.HfHubHTTPError):
        error = error.__cause__
    return error
