"""Gaudi's cache of compiled graphs, which Intel calls recipes.

Processes share it through file locks, so Intel requires it to be on a local disk.
"""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

from loomtrain.specs.chips import detect

logger = logging.getLogger(__name__)


def local_folder_for(cache: Path) -> Path:
    """Return the cache if it is on a local disk, or else a copy of it that is.

    What is compiled into a copy is added to the cache when this process ends.
    """
    if detect.is_on_local_disk(cache):
        return cache
    copy = Path(tempfile.mkdtemp(prefix="loomtrain-recipes-"))
    atexit.register(_give_back, copy, cache)
    _copy_new_files(cache, copy)
    return copy


def _give_back(copy: Path, cache: Path) -> None:
    _copy_new_files(copy, cache)
    shutil.rmtree(copy, ignore_errors=True)


def _copy_new_files(source: Path, target: Path) -> None:
    """Copy so that another node, which may do the same meanwhile, never sees half a file."""
    try:
        for path in source.iterdir():
            is_draft = path.name.startswith(".")
            if is_draft or (target / path.name).exists():
                continue
            if path.is_file() and path.stat().st_size > 0:  # it is empty until it is compiled
                draft = target / f".{os.urandom(8).hex()}"
                shutil.copyfile(path, draft)
                draft.replace(target / path.name)
    except OSError as error:
        logger.info(f"Not all graphs were copied to {target} ({error}), so some compile again.")
