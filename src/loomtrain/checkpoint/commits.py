"""The commits on the Hub that a checkpoint's run has read."""

from loomtrain.checkpoint.meta import CheckpointMeta
from loomtrain.utils.hub import has_weights, repository_named
from loomtrain.utils.hub_client import cached_snapshots
from loomtrain.utils.repositories import Commits


def commits_of(meta: CheckpointMeta) -> Commits:
    """Return the recorded commits. A base without one is known by its weights, if it is cached."""
    recorded = meta.settings.commits
    base = meta.model.base
    repository = repository_named(base.source) if base else None
    if base is None or repository is None or recorded.find(repository):
        return recorded
    for snapshot, folder in cached_snapshots(repository):
        if has_weights(folder, base.digest):
            return recorded.with_snapshots([snapshot])
    return recorded
