"""Importing torch and Lightning makes many objects that live for good, which the collector need never visit."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Saves seconds at start-up. A visit also writes to an object, and a forked rank would then copy its page."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
