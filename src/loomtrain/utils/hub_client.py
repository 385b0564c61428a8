"""Asking the Hugging Face Hub, through its own client, which caches, retries and has time limits.

The client is imported late: that is slow, and local files do not need it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from loomtrain.errors import UserError
from loomtrain.utils.hub_errors import advice_for, is_busy, reason_of, response_in
from loomtrain.utils.repositories import Commits, Repository, Snapshot

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A repository has one of these at least. The client would warn if no pattern matched.
_SMALL_FILES = ["config.json", "tokenizer_config.json", "README.md"]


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

    repository = snapshot.repository.name
    try:
        in_cache = hub.try_to_load_from_cache(repository, name, **_at(snapshot))
        if isinstance(in_cache, str):
            return Path(in_cache)
        if in_cache is not None:  # the cache knows that there is no such file
            return None
        # The listing says what exists, since the client takes a mirror's 404 for a lost connection.
        if name not in _listing(snapshot):
            return None
        return Path(hub.hf_hub_download(repository, name, **_at(snapshot)))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise _not_given(snapshot, name, error) from error


def known_file_names(snapshot: Snapshot) -> list[str]:
    """List a commit's files, or the cached ones if neither the Hub nor the cache has the list."""
    try:
        return _listing(snapshot)
    except Exception as error:
        folder = _folder_in_cache(snapshot)
        if not folder.is_dir():
            raise _not_given(snapshot, "the list of files", error) from error
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def cached_snapshots(repository: Repository) -> list[tuple[Snapshot, Path]]:
    """List the commits of which the cache has files, newest first, each with its folder."""
    folders = _snapshots_in_cache(repository).glob("[0-9a-f]" * 40)
    newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
    return [(Snapshot(repository, folder.name), folder) for folder in newest_first]


def _listing(snapshot: Snapshot) -> list[str]:
    import huggingface_hub as hub

    repository = snapshot.repository.name
    with suppress(hub.errors.CachedRepoTreeNotFoundError):
        return sorted(file.path for file in hub.get_cached_repo_tree(repository, **_at(snapshot)))

    description: Any = patiently(partial(hub.HfApi().repo_info, repository, **_at(snapshot)))
    # Downloading by pattern puts the listing into the client's cache, unless that is read-only.
    with suppress(OSError), _time_limit(), hub.utils.disable_progress_bars():
        hub.snapshot_download(repository, allow_patterns=_SMALL_FILES, **_at(snapshot))
    return sorted(file.rfilename for file in description.siblings or ())


def _at(snapshot: Snapshot) -> dict[str, Any]:
    """Return the arguments with which the client's functions read that commit."""
    return {"repo_type": snapshot.repository.kind, "revision": snapshot.commit}


def _folder_in_cache(snapshot: Snapshot) -> Path:
    return _snapshots_in_cache(snapshot.repository) / snapshot.commit


def _snapshots_in_cache(repository: Repository) -> Path:
    """Return the folder that has one for each commit, in the cache's documented layout."""
    import huggingface_hub as hub

    name = f"{repository.kind}s/{repository.name}".replace("/", "--")
    return Path(hub.constants.HF_HUB_CACHE, name, "snapshots")


def _not_given(snapshot: Snapshot, what: str, error: Exception) -> UserError:
    pinned = replace(snapshot.repository, revision=snapshot.commit)
    return UserError(
        f"The cache lacks {what} of {snapshot}, and the Hub did not give it "
        f"({reason_of(error)}). {advice_for(error, pinned)}"
    )


def patiently(ask: Callable[[], T]) -> T:
    """Ask within the client's time limit, and again if the Hub was busy.

    The client tries some requests only once, so its back-off is called here for those.
    """
    with _time_limit():
        try:
            return ask()
        except Exception as error:
            response = response_in(error)
            if response is None or not is_busy(response.status_code):
                raise
        _wait_until_served(response.request)
        return ask()


def _wait_until_served(request: Any) -> None:
    """Repeat a request with the client's back-off. The answer, maybe a large file, is not read."""
    import huggingface_hub as hub

    # A download is sent on to another host, and the client has then left the token out.
    had_token = "authorization" in request.headers
    headers = hub.utils.build_hf_headers(token=None if had_token else False)
    with hub.utils.http_stream_backoff(request.method, str(request.url), headers=headers):
        pass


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
