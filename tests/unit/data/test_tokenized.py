"""Rows that come tokenized."""

import struct

import pytest
import xxhash

from loomtrain import UserError
from loomtrain.data import Location, Row
from loomtrain.data.token_cache import Tally
from loomtrain.data.tokenized import Cut, read_tokenized


def read(values, tally=None, longest=None, **options):
    row = Row(Location("a.jsonl", 1), values)
    columns = read_tokenized(row, tally or Tally(), longest, **options)
    return {name: array.tolist() for name, array in columns.items()}


def test_padding_is_left_out_of_every_column():
    row = {
        "input_ids": [0, 5, 6],
        "attention_mask": [0, 1, 1],
        "token_type_ids": [0, 0, 1],
        "labels": [-100, -100, 6],
    }
    assert read(row, labels=True) == {"tokens": [5, 6], "types": [0, 1], "labels": [-100, 6]}


def test_a_table_may_hold_the_tokens_as_json():
    assert read({"input_ids": "[5, 6]"}) == {"tokens": [5, 6]}


@pytest.mark.parametrize(
    ("cut", "tokens"),
    [
        (Cut(), [1, 5, 6]),
        (Cut(keeps_frame=True), [1, 5, 2]),
        (Cut(at_start=True), [6, 7, 2]),
        (Cut(at_start=True, keeps_frame=True), [1, 7, 2]),
    ],
)
def test_truncation_keeps_the_outer_tokens_of_a_framed_row(cut, tokens):
    tally = Tally()
    assert read({"input_ids": [1, 5, 6, 7, 2]}, tally, 3, cut=cut) == {"tokens": tokens}
    assert tally.truncated == 1


@pytest.mark.parametrize("row", [{"input_ids": []}, {"input_ids": [0], "attention_mask": [0]}])
def test_a_row_without_tokens_is_reported(row):
    tally = Tally()
    assert read(row, tally) == {}
    assert list(tally.diagnostics.findings) == ["row-without-tokens"]


def test_the_digest_of_the_types_has_the_bytes_that_checkpoints_have_stored():
    tally = Tally()
    read({"input_ids": [5, 6], "token_type_ids": [0, 1]}, tally)
    read({"input_ids": [7]}, tally)
    first = xxhash.xxh3_64_hexdigest(struct.pack("<ii", 0, 1))
    assert tally.types_digest == xxhash.xxh3_64_hexdigest(first.encode() + struct.pack("<i", 0))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [[1]]}, "input_ids is not a list of whole numbers"),
        ({"input_ids": [1, [2]]}, "input_ids is not a list of whole numbers"),
        ({"input_ids": [1.5]}, "input_ids is not a list of whole numbers"),
        ({"input_ids": [-100]}, "input_ids holds a number out of range"),
        ({"input_ids": [2**31]}, "input_ids holds a number out of range"),
        ({"input_ids": [1], "labels": [-1]}, "labels holds a number out of range"),
        ({"input_ids": [1], "attention_mask": [1, 1]}, "attention_mask has 2 numbers for 1 tokens"),
    ],
)
def test_wrong_numbers_are_refused(row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: {message}"):
        read(row, labels=True)
