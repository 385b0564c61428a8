"""Models and tokenizers from the Hub: one commit, its cache, and its failures."""

import json
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from helpers.hf_folders import assert_same_logits, edited
from helpers.one_device import inputs_of
from helpers.zoo import load
from safetensors.torch import load_file

from loomtrain import UserError, load_config
from loomtrain.config.run_settings import RunSettings, fingerprint
from loomtrain.data.tokenizer import load_tokenizer
from loomtrain.run.spec import make_run_spec
from loomtrain.utils.hub import model_source, weight_files
from loomtrain.utils.hub_client import patiently
from loomtrain.utils.repositories import Commits

NAME = "someone/tiny"
STOPS = json.dumps({"eos_token_id": [7, 8]})
TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture
def first(hub, zoo):
    """The first commit of a model."""
    return hub.push(NAME, zoo.folder("llama"))


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between its tries."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def spec_of(zoo, name=NAME, *overrides):
    return inputs_of(zoo.config("llama"), f"model.pretrained={name}", *overrides)


def config_of(zoo, name=NAME):
    return load_config(zoo.config("llama"), [f"model.pretrained={name}"])


def retrained(zoo):
    """Return a folder with other weights, and a config.json that gives other results."""
    weights = load_file(zoo.folder("llama") / "model.safetensors")
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    return edited(zoo, "llama", doubled, rms_norm_eps=0.01)


def assert_is_the_model_in(folder, zoo, name=NAME):
    assert_same_logits(zoo, "llama", name, load("llama", folder))


def test_weights_that_are_uploaded_after_a_first_try_are_found(hub, zoo, first):
    hub.push(NAME, {"model.safetensors": None})
    with pytest.raises(UserError, match="has no weights"):
        spec_of(zoo)
    hub.push(NAME, zoo.folder("llama"))
    assert_is_the_model_in(zoo.folder("llama"), zoo)


def test_stop_tokens_that_are_added_later_reach_a_new_run(hub, zoo, first):
    hub.push(NAME, {"generation_config.json": None})
    spec_of(zoo)
    hub.push(NAME, {"generation_config.json": STOPS})
    hub.empty_caches()
    assert {7, 8} <= set(spec_of(zoo).generation["eos_token_id"])


def test_a_cached_config_is_not_mixed_with_newer_weights(hub, zoo, first):
    make_run_spec(config_of(zoo), with_weights=False)
    newer = retrained(zoo)
    hub.push(NAME, newer)
    assert_is_the_model_in(newer, zoo)


def test_all_files_come_from_the_commit_at_which_the_config_was_loaded(hub, zoo, first):
    config = config_of(zoo)
    hub.push(NAME, retrained(zoo))
    hub.push(NAME, {"chat_template.jinja": TEMPLATE})
    hub.requests.clear()
    spec = make_run_spec(config)
    assert spec.tokenizer.hf.chat_template is None
    assert {path.parent.name for path in spec.pretrained.files} == {first}
    assert all(first in request for request in hub.requests)


@pytest.mark.parametrize("revision", ["commit", "v1", "refs/pr/1"])
def test_a_revision_can_be_pinned(hub, zoo, first, revision):
    hub.push(NAME, zoo.folder("llama"), branch=revision)
    hub.push(NAME, retrained(zoo))
    pinned = f"{NAME}@{first if revision == 'commit' else revision}"
    assert_is_the_model_in(zoo.folder("llama"), zoo, pinned)


def test_a_tokenizer_can_be_pinned_apart_from_its_model(hub, zoo, first):
    hub.push(NAME, {"chat_template.jinja": TEMPLATE})
    spec = spec_of(zoo, f"{NAME}@{first}", f"data.tokenizer.type={NAME}")
    assert spec.tokenizer.hf.chat_template == TEMPLATE


def test_a_tokenizers_named_templates_are_fetched(hub, zoo, first):
    templates = {
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tools.jinja": "{{ 1 }}",
    }
    hub.push(NAME, templates)
    assert spec_of(zoo).tokenizer.hf.chat_template == {"default": TEMPLATE, "tools": "{{ 1 }}"}


def test_the_commit_is_no_part_of_the_fingerprint(hub, zoo, first):
    before = config_of(zoo)
    hub.push(NAME, {"README.md": "A model."})
    after = config_of(zoo)
    assert RunSettings.of(before).commits != RunSettings.of(after).commits
    assert fingerprint(before) == fingerprint(after)


def test_a_stored_commit_cannot_be_a_path():
    with pytest.raises(ValueError, match="not a commit"):
        Commits.from_json([{"kind": "model", "name": NAME, "commit": "../../other"}])


def test_a_mirror_that_answers_a_plain_404_serves_a_model(hub, zoo, first):
    hub.is_mirror = True
    assert_is_the_model_in(zoo.folder("llama"), zoo)


@pytest.mark.parametrize("outage", ["offline", "refused", 503, 401])
@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_needs_no_hub(hub, zoo, first, waits, outage, is_mirror):
    hub.is_mirror = is_mirror
    online = spec_of(zoo)
    if outage == "offline":
        hub.go_offline()
    elif outage == "refused":
        hub.stop()
    else:
        hub.fail("", outage)
    cached = spec_of(zoo)
    assert cached.pretrained.files == online.pretrained.files
    assert cached.model_files() == online.model_files()
    assert not waits


def test_a_model_from_hf_download_works_offline(hub, zoo, first):
    huggingface_hub.snapshot_download(NAME)
    hub.go_offline()
    assert_is_the_model_in(zoo.folder("llama"), zoo)


def cache_with_transformers():
    transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.mark.parametrize("outage", ["go_offline", "stop"])
def test_a_model_that_transformers_has_cached_needs_no_hub(hub, zoo, first, waits, outage):
    cache_with_transformers()
    getattr(hub, outage)()
    assert_is_the_model_in(zoo.folder("llama"), zoo)
    assert not waits


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_a_file_that_cannot_be_fetched_does_not_count_as_absent(hub, zoo, first, name):
    hub.push(NAME, {"generation_config.json": STOPS, "chat_template.jinja": TEMPLATE})
    cache_with_transformers()
    Path(huggingface_hub.try_to_load_from_cache(NAME, name)).unlink()
    hub.stop()
    with pytest.raises(UserError, match=f"lacks {name}.*hf download {NAME}"):
        spec_of(zoo)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("path", ["/api/", "/tree/", "/resolve/"])
def test_a_busy_hub_is_asked_again_when_it_says(hub, zoo, first, waits, status, path):
    hub.fail(path, status, times=3, headers={"Retry-After": "20"})
    assert spec_of(zoo).pretrained.files[0].parent.name == first
    assert waits
    assert min(waits) >= 20


@pytest.mark.parametrize(("host", "gets_token"), [("127.0.0.1", True), ("localhost", False)])
def test_asking_again_gives_the_token_to_no_other_host(hub, waits, monkeypatch, host, gets_token):
    """The Hub sends a download on to the host that stores the file."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "dummy")
    stored = f"{hub.url.replace('127.0.0.1', host)}/stored"
    hub.fail("/file", 302, headers={"Location": stored})
    hub.fail("/stored", 503, times=2)
    hub.fail("/stored", 200)
    session = huggingface_hub.get_session()
    sent = []
    session.event_hooks["request"].append(sent.append)

    def download():
        response = session.get(f"{hub.url}/file", headers=huggingface_hub.utils.build_hf_headers())
        huggingface_hub.utils.hf_raise_for_status(response)

    patiently(download)
    had_token = ["authorization" in request.headers for request in sent if request.url == stored]
    assert had_token == [gets_token] * 4


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_hub_that_never_answers_is_given_up(hub, zoo, first, waits, monkeypatch, is_pinned):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.stall()
    rescue = threading.Timer(20, hub.stop)
    rescue.start()
    with pytest.raises(UserError, match="timed out"):
        config_of(zoo, f"{NAME}@{first}" if is_pinned else NAME)
    rescue.cancel()


def test_a_gated_model_gives_the_servers_reason(hub, zoo, first):
    reason = "Your request to access this model is awaiting a review"
    hub.fail("/resolve/", 403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
    with pytest.raises(UserError, match=reason) as refusal:
        config_of(zoo)
    assert "login" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/other", "Repository not found.*Check the name"),
        (f"{NAME}@v9", "Invalid rev id: v9.*Name a branch"),
        (f"{NAME}@{'1' * 40}", "Invalid rev id: 1111.*Name a branch"),
        ("no/such/folder", "is not a folder.*Check the name"),
    ],
)
def test_a_wrong_name_is_refused_with_its_reason(hub, zoo, first, name, message):
    with pytest.raises(UserError, match=message):
        config_of(zoo, name)


def test_a_model_that_is_not_cached_is_refused_without_the_hub(hub, zoo, first):
    hub.stop()
    with pytest.raises(UserError, match=f"hf download {NAME}"):
        config_of(zoo)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_a_real_model_has_the_files_that_transformers_loads(name):
    source = model_source(name)
    ours = load_tokenizer(source).hf
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    text = "The tea is in the teapot, isn't it? 1,024 你好"
    assert (ours(text), ours.chat_template) == (theirs(text), theirs.chat_template)
    weights = huggingface_hub.hf_hub_download(name, "model.safetensors")
    assert list(weight_files(source)) == [Path(weights)]
