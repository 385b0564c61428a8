import logging

import pytest


@pytest.fixture
def told():
    """A function that returns all that the user has been told so far, a message to a line."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("loomtrain")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lambda: "\n".join(messages)
    logger.removeHandler(handler)
    logger.setLevel(level)
