"""Data sets from the Hub: one split at one commit, its cache, and its failures."""

import json
import threading
import time
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import yaml

from loomtrain import UserError
from loomtrain.data import Source

NAME = "someone/set"
REPOSITORY = f"datasets/{NAME}"
TEST = f"hub:{NAME}:test"


def jsonl(*texts, **columns):
    return "".join(json.dumps({"text": text, **columns}) + "\n" for text in texts)


def card(**header):
    return f"---\n{yaml.safe_dump(header)}---\n"


def subset(name, **more):
    files = [{"split": split, "path": f"{name}/{split}*"} for split in ("train", "test")]
    return {"config_name": name, "data_files": files, **more}


def texts(location):
    return [row.values["text"] for row in Source(location).rows()]


@pytest.fixture
def first(hub):
    files = {"README.md": "A set.", "train.jsonl": jsonl("a", "b"), "test.jsonl": jsonl("c")}
    return hub.push(REPOSITORY, files)


@pytest.fixture
def languages(hub):
    files = {"README.md": card(configs=[subset("de"), subset("en")])}
    for name in ("de/train", "de/test", "en/train", "en/test-0", "en/test-1"):
        files[f"{name}.jsonl"] = jsonl(name)
    hub.push(REPOSITORY, files)


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def test_naming_a_split_fetches_only_that_split(hub, first):
    assert texts(TEST) == ["c"]
    assert hub.downloads() == {"README.md", "test.jsonl"}


def test_naming_a_subsets_split_fetches_only_that_split(hub, languages):
    assert texts(f"hub:{NAME}:en:test") == ["en/test-0", "en/test-1"]
    assert hub.downloads() == {"README.md", "en/test-0.jsonl", "en/test-1.jsonl"}


def test_splits_can_be_joined(hub, first):
    assert texts(f"hub:{NAME}:test+train") == ["c", "a", "b"]


def test_splits_whose_columns_differ_in_type_are_refused_by_name(hub, first):
    hub.push(REPOSITORY, {"train.jsonl": jsonl("a", label=1), "test.jsonl": jsonl("c", label="x")})
    with pytest.raises(UserError, match=r"train\+test.*label"):
        texts(f"hub:{NAME}:train+test")


def test_the_cards_classes_and_sizes_hold_for_a_split_alone(hub, first):
    features = [
        {"name": "text", "dtype": "string"},
        {"name": "label", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}},
    ]
    sizes = [{"name": "train", "num_examples": 2}, {"name": "test", "num_examples": 1}]
    readme = card(dataset_info={"features": features, "splits": sizes})
    hub.push(REPOSITORY, {"README.md": readme, "test.jsonl": jsonl("c", label=1)})
    assert Source(TEST).dataset.features["label"].names == ["bad", "good"]

    hub.push(REPOSITORY, {"test.jsonl": jsonl("c", "one too many", label=1)})
    with pytest.raises(UserError, match="num_examples=1"):
        texts(TEST)


def test_a_split_that_was_built_alone_does_not_spoil_load_dataset(hub, first):
    texts(TEST)
    assert datasets.load_dataset(NAME).num_rows == {"train": 2, "test": 1}


def test_a_data_set_can_be_pinned(hub, first):
    hub.push(REPOSITORY, {"test.jsonl": jsonl("newer")})
    assert texts(TEST) == ["newer"]
    assert texts(f"hub:{NAME}@{first}:test") == ["c"]


def test_a_local_folder_of_the_same_name_is_not_read(hub, first):
    Path(NAME).mkdir(parents=True)
    Path(NAME, "test.jsonl").write_text(jsonl("local"))
    assert texts(TEST) == ["c"]


@pytest.mark.parametrize("outage", ["go_offline", "stop"])
def test_a_cached_split_needs_no_hub(hub, first, waits, outage):
    texts(TEST)
    getattr(hub, outage)()
    assert texts(TEST) == ["c"]
    assert not waits


def test_what_load_dataset_has_cached_is_read_offline(hub, first):
    datasets.load_dataset(NAME)
    hub.go_offline()
    assert texts(TEST) == ["c"]


def test_another_commit_in_the_cache_is_not_taken_offline(hub, first):
    hub.push(REPOSITORY, {"test.jsonl": jsonl("newer")})
    datasets.load_dataset(NAME)
    texts(TEST)
    hub.go_offline()
    with pytest.raises(UserError, match="where the Hub can be reached"):
        texts(f"hub:{NAME}@{first}:test")


def test_another_subset_in_the_cache_is_not_taken_offline(hub, languages):
    hub.push(REPOSITORY, {"README.md": card(configs=[subset("de"), subset("en", default=True)])})
    datasets.load_dataset(NAME, "de")
    hub.go_offline()
    with pytest.raises(UserError, match="where the Hub can be reached"):
        texts(TEST)


def test_a_script_is_refused_with_advice_that_works(hub, first):
    hub.push(REPOSITORY, {"set.py": "raise SystemExit"})
    Path("converted").mkdir()
    datasets.Dataset.from_list([{"text": "c"}]).to_parquet("converted/0000.parquet")
    converted = {"default/test/0000.parquet": Path("converted/0000.parquet").read_bytes()}
    hub.push(REPOSITORY, converted, branch="refs/convert/parquet")

    with pytest.raises(UserError, match="scripts are no longer supported") as refusal:
        texts(TEST)
    advised = str(refusal.value).split()[-1].removesuffix(".")
    assert texts(advised) == ["c"]


def test_a_split_with_an_extra_column_does_not_stop_another(hub, first):
    hub.push(REPOSITORY, {"test.jsonl": jsonl("c", extra=1)})
    assert texts(f"hub:{NAME}:train") == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "cause"), [(jsonl("d", extra=1), "extra"), ('{"text": "d"}\n{"te', "JSON parse")]
)
def test_a_split_that_cannot_be_built_is_refused_with_the_cause(hub, first, content, cause):
    hub.push(REPOSITORY, {"test_2.jsonl": content})
    with pytest.raises(UserError, match=cause):
        texts(TEST)


@pytest.mark.parametrize("location", [TEST, f"hub:{NAME}:fr:test"])
def test_a_missing_subset_lists_the_subsets_in_our_syntax(hub, languages, location):
    with pytest.raises(UserError, match=f"de, en.*hub:{NAME}:de:test"):
        texts(location)


def test_a_missing_split_is_refused_before_any_download(hub, first):
    with pytest.raises(UserError, match="Use one of: train, test"):
        texts(f"hub:{NAME}:validation")
    assert hub.downloads() == {"README.md"}


@pytest.mark.parametrize(("path", "told"), [("set.py", "ask for access"), (".jsonl", "a review")])
def test_a_gated_data_set_gives_the_reason(hub, first, path, told):
    reason = "Your request is awaiting a review"
    hub.fail(path, 403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
    with pytest.raises(UserError, match=told):
        texts(TEST)


@pytest.mark.parametrize("path", ["/revision/", "/tree/", "test.jsonl"])
def test_a_busy_hub_is_asked_again(hub, first, waits, path):
    hub.fail(path, 429, times=2, headers={"Retry-After": "1"})
    assert texts(TEST) == ["c"]


def test_a_listing_that_never_comes_is_given_up(hub, first, waits, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.stall("/tree/")
    rescue = threading.Timer(20, hub.stop)
    rescue.start()
    with pytest.raises(UserError, match="timed out"):
        texts(TEST)
    rescue.cancel()
