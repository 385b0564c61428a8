"""Where a run starts, as a table. No rank is started and no file is read."""

from dataclasses import replace

import pytest

from loomtrain import Head, UserError, load_config
from loomtrain.checkpoint.meta import (
    BaseModel,
    CheckpointMeta,
    ModelMeta,
    Saved,
    TrainingData,
    TrainState,
)
from loomtrain.config.run_settings import SOURCE, RunSettings
from loomtrain.data.sampler import Sampler
from loomtrain.resolve.model import architecture_of
from loomtrain.run.compare import Identity
from loomtrain.run.start import Fork, Fresh, Place, Resume, WeightsOnly, decide_start
from loomtrain.specs.data_choices import DataChoices
from loomtrain.specs.held_out import HeldOut
from loomtrain.utils.storage import Folder

OWN = "/run/checkpoints/step-10"
OTHER = "/other/checkpoints/step-10"
CONSTANT = "model.optim.sched.name=constant"
STABLE = "model.optim.sched={name:WarmupStableDecay,warmup_steps:2,decay_steps:5}"
BY_POSITION = DataChoices(HeldOut(by="position"))


def run_of(*overrides, content="tokens", rows=400, code=None, base=None, **architecture):
    common = ["model=tiny_llama", "data.train_dir=/data/rows.txt", "trainer.max_steps=20"]
    config = load_config({}, [*common, *overrides])
    model = ModelMeta(architecture_of(config).hf | architecture, Head.LM, "float32", None, base)
    data = TrainingData(rows, content, {})
    return Identity(config, RunSettings.of(config), data, model, code, None, Sampler(rows, 8, 0))


def saved_by(run, folder=OWN, choices=None, **changes):
    meta = CheckpointMeta(
        train_state=TrainState(step=10),
        consumed=80,
        data=run.data,
        model=run.model,
        optimizer_counters={},
        settings=run.settings,
        choices=choices or DataChoices(),
        code=run.code,
        run_id="id",
        began_from=None,
        validation_digest=None,
    )
    return Saved(Folder(folder), replace(meta, **changes))


def decide(run, own=None, named=None):
    def open_named():
        assert named, "the named checkpoint is not needed, and may be gone"
        return named

    holds_the_source = str(run.config.exp_manager.resume_from_checkpoint).startswith("/run")
    place = Place(
        "/run",
        "/run/checkpoints",
        own and own.meta.settings,
        "To start a new run, add NEW",
        holds_the_source,
    )
    return decide_start(run, place, own, open_named)


def refusal(run, own=None, named=None):
    with pytest.raises(UserError) as caught:
        decide(run, own, named)
    return str(caught.value)


def test_an_empty_directory_starts_afresh():
    assert decide(run_of()) == Fresh(Sampler(400, 8, 0))


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([], []),
        ([], ["parallel=tp2", "data.micro_batch_size=1"]),
        ([], ["data.train_dir=/moved/rows.txt"]),
        ([CONSTANT], [CONSTANT, "trainer.max_steps=500"]),
        ([CONSTANT], [CONSTANT, "trainer.max_steps=12"]),
        ([STABLE], [STABLE, "trainer.max_steps=500"]),
        ([f"{SOURCE}={OTHER}"], [f"{SOURCE}={OTHER}"]),
        ([f"{SOURCE}={OTHER}"], []),
        ([f"{SOURCE}=/run/checkpoints/step-5"], [f"{SOURCE}=/run/checkpoints/step-5"]),
    ],
)
def test_a_run_resumes_if_its_earlier_steps_would_have_been_the_same(before, now):
    own = saved_by(run_of(*before))
    assert decide(run_of(*now), own) == Resume(
        own, Sampler(400, 8, 0, start_step=10, start_consumed=80)
    )


CHANGES = [
    (["trainer.max_steps=500"], {}, "changes the schedule"),
    (["trainer.max_steps=12"], {}, "changes the schedule"),
    ([], {"hidden_act": "gelu"}, "activation is silu there and gelu here"),
    ([], {"rope_theta": 5.0}, "rope_theta is 10000.0 there and 5.0 here"),
    ([], {"attention_dropout": 0.5}, "attention_dropout"),
    ([], {"code": "edited"}, "The code of your task"),
    ([], {"content": "edited"}, "The training data"),
    ([], {"base": BaseModel("/base", "other weights", False)}, "The base model"),
]
UNCHANGED = {"code": "first", "base": BaseModel("/base", "weights", False)}


@pytest.mark.parametrize(("overrides", "changes", "reason"), CHANGES)
def test_any_other_run_is_refused_with_both_ways_on(overrides, changes, reason):
    own = saved_by(run_of(**UNCHANGED))
    message = refusal(run_of(*overrides, **UNCHANGED | changes), own)
    assert reason in message
    assert "add NEW" in message

    advice = message.rpartition("all the same, add ")[2].split()
    start = decide(run_of(*overrides, *advice, **UNCHANGED | changes), own)
    assert isinstance(start, Fork)
    assert start.in_place


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [([CONSTANT], {"num_hidden_layers": 2}), ([CONSTANT, "model.num_layers=2"], {})],
)
def test_continuing_is_not_advised_where_it_would_fail(overrides, changes):
    message = refusal(run_of(*overrides, **changes), saved_by(run_of(CONSTANT)))
    assert "add NEW" in message
    assert SOURCE not in message


def test_an_earlier_checkpoint_does_not_overwrite_a_later_one():
    assert "would overwrite" in refusal(
        run_of(f"{SOURCE}=/run/checkpoints/step-5"), saved_by(run_of())
    )


@pytest.mark.parametrize(
    ("overrides", "changes", "consumed", "keeps_optimizer"),
    [
        (["model.optim.lr=0.1"], {}, 80, True),
        ([], {"content": "other"}, 0, True),
        (["model.optim.name=sgd"], {}, 80, False),
    ],
)
def test_a_fork_takes_what_still_fits(overrides, changes, consumed, keeps_optimizer):
    start = decide(
        run_of(f"{SOURCE}={OTHER}", *overrides, **changes), named=saved_by(run_of(), OTHER)
    )
    assert (start.sampler.start_step, start.sampler.start_consumed) == (10, consumed)
    assert (start.keeps_optimizer, start.in_place) == (keeps_optimizer, False)


def test_a_fork_keeps_its_place_in_data_that_an_earlier_version_read_differently():
    named = saved_by(run_of(), OTHER, tokens_may_differ=True)
    start = decide(run_of(f"{SOURCE}={OTHER}", rows=200, content="reread"), named=named)
    assert start.sampler.start_consumed == 40


def test_weights_alone_start_at_step_0():
    run = run_of(f"{SOURCE}={OTHER}", "model.weight_init_only=true", id2label={"0": "a", "1": "b"})
    named = saved_by(run_of(), OTHER)
    assert decide(run, named=named) == WeightsOnly(
        named, Sampler(400, 8, 0), has_other_classes=True, changes=[]
    )


@pytest.mark.parametrize(
    ("parent", "choices", "overrides", "changes"),
    [
        ([], None, [], {}),
        ([], None, ["data.train_dir=/data/copy.txt"], {"content": "fewer rows"}),
        (["data.val_fraction=0.1"], BY_POSITION, ["seed=1"], {}),
        (["data.val_fraction=0.1"], BY_POSITION, [], {"content": "edited"}),
        (["data.val_fraction=0.05"], BY_POSITION, [], {}),
    ],
)
def test_a_fork_never_holds_out_rows_that_its_parent_trained_on(
    parent, choices, overrides, changes
):
    run = run_of(f"{SOURCE}={OTHER}", "data.val_fraction=0.1", *overrides, **changes)
    assert "was trained on" in refusal(run, named=saved_by(run_of(*parent), OTHER, choices))


def test_edited_data_that_was_split_by_position_goes_on_without_that_split():
    own = saved_by(run_of("data.val_fraction=0.1"), choices=BY_POSITION)
    message = refusal(run_of("data.val_fraction=0.1", content="edited"), own)
    advice = message.rpartition("all the same, add ")[2].split()
    assert isinstance(decide(run_of("data.val_fraction=0.1", *advice, content="edited"), own), Fork)


@pytest.mark.parametrize("weights_only", ["true", "false"])
def test_a_start_from_a_checkpoint_never_drops_a_change_to_the_model_unasked(weights_only):
    named = saved_by(run_of("model.rope_theta=5"), OTHER)
    start = f"{SOURCE}={OTHER}", f"model.weight_init_only={weights_only}"
    assert "model.rope_theta=5.0" in refusal(run_of(*start), named=named)
    assert decide(run_of(*start, "model.rope_theta=7"), named=named).changes


def test_naming_the_runs_own_directory_once_does_not_turn_the_checks_off():
    own = saved_by(run_of(f"{SOURCE}=/run"))
    assert "The training data" in refusal(run_of(f"{SOURCE}=/run", content="edited"), own)


def test_a_run_shorter_than_its_checkpoint_stops():
    assert "has trained for longer" in refusal(
        run_of(CONSTANT, "trainer.max_steps=5"), saved_by(run_of(CONSTANT))
    )


def test_a_run_that_exports_its_best_step_is_told_to_go_on_where_that_step_is():
    best = "exp_manager.export_model=best", "data.val_dir=/data/held.txt"
    message = refusal(run_of(*best, "trainer.max_steps=90"), saved_by(run_of(*best)))
    assert (
        "exp_manager.explicit_log_dir=/run" in message.rpartition("all the same, add ")[2].split()
    )


@pytest.mark.parametrize("weights_only", ["true", "false"])
def test_a_second_stage_does_not_validate_on_the_first_ones_training_data(weights_only):
    start = f"{SOURCE}={OTHER}", f"model.weight_init_only={weights_only}"
    run = run_of(
        *start, "data.train_dir=/data/second.txt", "data.val_dir=/data/rows.txt", content="other"
    )
    assert "was trained on" in refusal(run, named=saved_by(run_of(), OTHER))
