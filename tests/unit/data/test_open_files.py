"""Reading a source keeps no file open, so a run may have any number of sources."""

import gc
from pathlib import Path

import numpy as np
import psutil
import pytest

from loomtrain.data.memory_map import map_file
from loomtrain.data.sources.megatron import Windows
from loomtrain.data.token_cache import Tally, TokenCache, write_token_cache
from loomtrain.data.token_stream import TokenStream, excerpts

TOKENS = [1, 2, 3]


def table():
    write_token_cache(Path(), [{"tokens": TOKENS, "label": [0]}], Tally())
    cache = TokenCache(Path())
    return lambda: cache[0]["tokens"]


def held_out_text():
    write_token_cache(Path(), [{"tokens": [0, *TOKENS]}], Tally())
    stream = excerpts(TokenStream(Path.cwd(), [Path()], [0, 4]), np.array([[1, 4]]))
    return lambda: stream.tokens(0, 3)


def megatron_file():
    np.array(TOKENS, "<i4").tofile("a.bin")
    windows = Windows(Path("a.bin"), "<i4", range(3), length=3, stride=3, vocab_size=4)
    return lambda: windows[0]["tokens"]


@pytest.mark.parametrize("make_source", [table, held_out_text, megatron_file])
def test_a_source_that_was_read_holds_no_descriptor(make_source):
    read = make_source()
    gc.collect()
    before = psutil.Process().num_fds()
    assert read().tolist() == TOKENS
    assert psutil.Process().num_fds() == before


def is_mapped(path):
    return str(path.resolve()) in Path("/proc/self/maps").read_text()


class TestAMap:
    @pytest.fixture
    def path(self):
        np.array(TOKENS, "<i8").tofile("a.bin")
        return Path("a.bin")

    def test_lasts_exactly_as_long_as_a_view_of_it(self, path):
        view = map_file(path, "<i8")[1:]
        gc.collect()
        assert is_mapped(path)
        assert view.tolist() == TOKENS[1:]
        del view
        assert not is_mapped(path)

    def test_cannot_be_written_to(self, path):
        with pytest.raises(ValueError, match="read-only"):
            map_file(path, "<i8")[0] = 7
