"""Fixing the commits at which a config's models, tokenizers and data sets are read."""

from contextlib import suppress
from dataclasses import replace

from loomtrain.config.schema import Config
from loomtrain.errors import UserError
from loomtrain.resolve.sources import train_sources_of, validation_sources_of
from loomtrain.specs.named_data import HUB, HubSplit
from loomtrain.utils.hub import repository_named
from loomtrain.utils.hub_client import snapshot_of
from loomtrain.utils.repositories import Commits, Repository


def with_model_commit(config: Config) -> Config:
    """Resolve `model.pretrained` alone, which is all that checking a config reads."""
    with suppress(UserError, OSError):  # which is reported with the config's other problems
        return _resolving(config, _models_among(config.model.pretrained))
    return config


def with_all_commits(config: Config) -> Config:
    """Resolve all that the config reads from the Hub, and that has no commit yet."""
    models = _models_among(config.model.pretrained, _tokenizer_name(config))
    return _resolving(config, [*models, *_data_sets(config)])


def with_commits_of(config: Config, stored: Commits, with_data: bool = True) -> Config:
    """Read what a stored run has read, wherever the config names the same repositories."""
    named = _models_among(config.model.pretrained, _tokenizer_name(config))
    if with_data:
        with suppress(UserError):  # a malformed name is reported when the data is read
            named += _data_sets(config)
    kept = [snapshot for snapshot in stored.snapshots if snapshot.repository in named]
    return replace(config, commits=config.commits.with_snapshots(kept))


def _resolving(config: Config, repositories: list[Repository]) -> Config:
    snapshots = [snapshot_of(each, config.commits) for each in dict.fromkeys(repositories)]
    return replace(config, commits=config.commits.with_snapshots(snapshots))


def _models_among(*names: str | None) -> list[Repository]:
    repositories = [repository_named(name) for name in names if name]
    return [repository for repository in repositories if repository]


def _tokenizer_name(config: Config) -> str | None:
    tokenizer = config.data.tokenizer
    return None if tokenizer.vocab_file else tokenizer.type


def _data_sets(config: Config) -> list[Repository]:
    locations = [source.location for source in train_sources_of(config)]
    if config.trainer.limit_val_batches:  # or else they are not read
        locations += validation_sources_of(config).values()
    return [HubSplit.parse(each).repository for each in locations if each.startswith(HUB)]
