"""Time tokenizing a corpus into the cache, beside the bare tokenizer on batches in memory.

    python benchmarks/tokenizing.py --megabytes 20 --text wiki.test.raw

It does so for JSONL with long rows, JSONL with short rows, and plain text.
"""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

from common import MB, machine, new_parser, scratch, write_jsonl

from loomtrain.data.sources.source import Source
from loomtrain.data.token_stream import token_stream
from loomtrain.data.tokenizer import Tokenizer, load_tokenizer
from loomtrain.utils.hub import model_source

FILES = 4  # of a corpus. The two sides take turns with each, so a busy machine slows both alike.
BATCH_CHARACTERS = 1 << 21  # for the bare tokenizer


@dataclass(frozen=True)
class Corpus:
    title: str
    suffix: str
    row_length: int  # in characters


CORPORA = [
    Corpus("JSONL rows of 4,000 characters", ".jsonl", row_length=4000),
    Corpus("JSONL rows of 100 characters", ".jsonl", row_length=100),
    Corpus("plain text", ".txt", row_length=4000),
]


@dataclass
class Stopwatch:
    cpu_seconds: float = 0.0
    clock_seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        cpu_started = time.process_time()
        clock_started = time.perf_counter()
        yield
        self.cpu_seconds += time.process_time() - cpu_started
        self.clock_seconds += time.perf_counter() - clock_started


def tokenize_into_cache(tokenizer: Tokenizer, path: Path) -> None:
    source = Source(str(path))
    token_stream(
        source, "text", tokenizer, before=[], after=[0], split_special_tokens=False, separator=0
    )


def tokenize_bare(tokenizer: Tokenizer, rows: list[str]) -> None:
    backend = tokenizer.hf.backend_tokenizer
    batch_size = max(1, BATCH_CHARACTERS // len(rows[0]))
    for first in range(0, len(rows), batch_size):
        batch = rows[first : first + batch_size]
        for encoding in backend.encode_batch(batch, add_special_tokens=False):
            _ = encoding.ids  # this builds a list, as any user of the tokens must


def write_rows(path: Path, rows: list[str]) -> None:
    if path.suffix == ".jsonl":
        write_jsonl(path, ({"text": row} for row in rows))
        return
    with path.open("w") as file:
        file.writelines(rows)


def compare(corpus: Corpus, text: str, megabytes: int, tokenizer: Tokenizer, folder: Path) -> None:
    length = corpus.row_length
    pieces = cycle(text[first : first + length] for first in range(0, len(text) - length, length))
    rows_in_a_file = megabytes * MB // FILES // length

    own = Stopwatch()
    bare = Stopwatch()
    for number in range(FILES):
        # The number makes the files differ, so that none is found in the cache.
        rows = [f"{number} {piece}" for piece in islice(pieces, rows_in_a_file)]
        path = folder / f"{number}-{length}{corpus.suffix}"
        write_rows(path, rows)
        with own.running():
            tokenize_into_cache(tokenizer, path)
        with bare.running():
            tokenize_bare(tokenizer, rows)

    print(
        f"{corpus.title}: {own.cpu_seconds / bare.cpu_seconds:.2f} times the bare tokenizer's "
        f"processor time ({megabytes / own.cpu_seconds:.2f} MB a second), "
        f"and {own.clock_seconds / bare.clock_seconds:.2f} times on the clock"
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="of each corpus")
    parser.add_argument(
        "--text", type=Path, help="a text to repeat (default: Python's help topics)"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())

    print(machine())
    with scratch() as folder:
        os.environ["LOOMTRAIN_CACHE"] = str(folder / "cache")
        tokenizer = load_tokenizer(model_source(arguments.tokenizer))
        tokenize_bare(tokenizer, [text])  # it remembers the words that it has seen
        for corpus in CORPORA:
            compare(corpus, text, arguments.megabytes, tokenizer, folder)

    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory, with the bare tokenizer's: {peak_kilobytes / 1024:.0f} MB")


if __name__ == "__main__":
    main()
