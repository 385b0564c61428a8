"""One split of a Hub data set, at one commit, and none of its other splits.

`datasets` builds all splits together, and without the Hub it takes whichever commit it has built
last. So each split is built alone, into a folder of that library's cache that is named after its
commit. This module is imported only for such data, since `datasets` is slow to load.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard

from loomtrain.errors import UserError, short_list
from loomtrain.specs.named_data import HubSplit
from loomtrain.utils import hub_client, hub_errors
from loomtrain.utils.files import digest
from loomtrain.utils.repositories import Commits, Snapshot

_PARQUET_BRANCH = "refs/convert/parquet"  # where the Hub keeps its copy of a data set


def load_from_hub(location: str, commits: Commits) -> datasets.Dataset:
    """Load hub:NAME:SPLIT. The split may be several, as in train+test."""
    wanted = HubSplit.parse(location)
    snapshot = hub_client.snapshot_of(wanted.repository, commits)
    files = []
    for split in wanted.split.split("+"):
        files += _arrow_files(replace(wanted, split=split), snapshot)
    parts = [datasets.Dataset.from_file(str(file)) for file in files]
    try:
        return datasets.concatenate_datasets(parts)
    except ValueError as error:  # unless the card gives them, each split has types of its own
        raise UserError(
            f"The splits of {wanted} cannot be joined ({hub_errors.reason_of(error)}). "
            "Name each as a source of its own."
        ) from error


def _arrow_files(wanted: HubSplit, snapshot: Snapshot) -> list[Path]:
    cache = Path(datasets.config.HF_DATASETS_CACHE)
    own = cache / "loomtrain" / digest([snapshot.commit, wanted.subset, wanted.split])
    files = _files_of(wanted.split, own / "built") or _built_by_others(wanted, snapshot, cache)
    if files:
        return files
    try:
        hub_client.patiently(partial(_build, wanted, snapshot, own))
    except UserError:
        raise
    except Exception as error:  # `datasets` raises RuntimeError, and classes of its own
        raise UserError(f"{wanted} did not load {_explained(error, wanted)}") from error
    return _files_of(wanted.split, own / "built")


def _files_of(split: str, built: Path) -> list[Path]:
    """List a split's files. `datasets` gives their folder its name once they are complete."""
    of_split = re.compile(rf".+-{re.escape(split)}(-\d+-of-\d+)?\.arrow")
    return sorted(file for file in built.glob("*.arrow") if of_split.fullmatch(file.name))


def _built_by_others(wanted: HubSplit, snapshot: Snapshot, cache: Path) -> list[Path]:
    """Return the split's files if `load_dataset` has built this commit, as for use offline."""
    for built in sorted(cache.glob(f"*/*/*/{snapshot.commit}")):  # NAME/SUBSET/VERSION/COMMIT
        if built.parts[-3] == (wanted.subset or _default_subset(snapshot)):
            return _files_of(wanted.split, built)
    return []


def _default_subset(snapshot: Snapshot) -> str | None:
    card = hub_client.fetch(snapshot, "README.md")
    subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data) if card else None
    return subsets.get_default_config_name() if subsets else "default"


def _build(wanted: HubSplit, snapshot: Snapshot, folder: Path) -> None:
    builder = _builder(wanted, snapshot, folder)
    files_by_split = builder.config.data_files
    if wanted.split not in files_by_split:
        raise UserError(
            f"{wanted} names no split of that data set. Use one of: {short_list(files_by_split)}."
        )
    builder.config.data_files = {wanted.split: files_by_split[wanted.split]}
    # The card may give each split's size, which the built ones are checked against.
    sizes = builder.info.splits or {}
    for other in sizes.keys() - {wanted.split}:
        del sizes[other]
    builder.download_and_prepare(str(folder / "built"))


def _builder(wanted: HubSplit, snapshot: Snapshot, folder: Path) -> datasets.DatasetBuilder:
    # Without the prefix, a local folder of the same name would be read in its place.
    path = f"hf://datasets/{snapshot.repository.name}"
    where = {"revision": snapshot.commit, "cache_dir": str(folder)}
    try:
        return datasets.load_dataset_builder(path, wanted.subset, **where)
    except ValueError as error:
        subsets = datasets.get_dataset_config_names(path, **where)
        if wanted.subset in subsets or (wanted.subset is None and len(subsets) == 1):
            raise
        raise UserError(
            f"{wanted} names no subset of that data set, which has {short_list(subsets, 20)}. "
            f"Write, for example, {replace(wanted, subset=subsets[0])}."
        ) from error


def _explained(error: Exception, wanted: HubSplit) -> str:
    """Return the reason for a failure in brackets, and then what to do."""
    reason = hub_errors.reason_of(error)
    if "scripts are no longer supported" in reason:
        converted = replace(wanted.repository, revision=_PARQUET_BRANCH)
        return (
            f"({reason}). If the Hub has converted it to Parquet, name "
            f"{replace(wanted, repository=converted)}."
        )
    if isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        reason += f": {hub_errors.reason_of(error.__cause__)}"
    if isinstance(error, datasets.exceptions.DatasetNotFoundError):  # which says what to do
        return f"({reason})."
    if hub_errors.is_about_the_hub(error):
        return f"({reason}). {hub_errors.advice_for(error, wanted.repository)}"
    return f"({reason}). Download its files, and name those."
