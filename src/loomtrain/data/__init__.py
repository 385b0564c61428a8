"""From users' files to micro-batches: sources, the token cache, the sampler. These names are what a task needs."""

from loomtrain.data.batch import IGNORE, MicroBatch, Sequence
from loomtrain.data.sources.readers import Row
from loomtrain.data.sources.source import Source
from loomtrain.data.token_cache import Columns, Rows
from loomtrain.data.tokenizer import Tokenizer

__all__ = ["IGNORE", "Columns", "MicroBatch", "Row", "Rows", "Sequence", "Source", "Tokenizer"]
