"""Settings are held against each other and against the run's length."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import get_args

import pytest

from loomtrain import UserError, load_config
from loomtrain.config.run_settings import RunSettings, fingerprint
from loomtrain.config.schema import Optim, Sched, Schedule
from loomtrain.data.sampler import Sampler
from loomtrain.engine.validation_schedule import is_validation_due
from loomtrain.optim.lr_schedules import learning_rate
from loomtrain.run.best import Monitor
from loomtrain.run.fit import check_fit, with_enough_validations
from loomtrain.run.fit.schedule import schedule_misfits
from loomtrain.specs.data_choices import DataChoices

SCHED = "model.optim.sched"
KEEP = "exp_manager.checkpoint_callback_params"
TEN_STEPS = "trainer.max_steps=10"
VALIDATED = "data.val_dir=val.txt"
BEST = "exp_manager.export_model=best"
SAMPLER = Sampler(size=160, batch_size=8, seed=None)  # 20 steps an epoch
WIDTH = 64


def config_of(words, file=""):
    Path("mine.yaml").write_text(f"defaults: [{{model: tiny_llama}}, _self_]\n{file}")
    return load_config("mine.yaml", words.split())


def said(config, begun=None, sampler=SAMPLER):
    config = with_enough_validations(config, sampler)
    return "\n".join(notice.text for notice in check_fit(config, sampler, WIDTH, begun))


def refusal(config):
    with pytest.raises(UserError) as caught:
        said(config)
    return str(caught.value)


def validated_steps(config, sampler=SAMPLER):
    trainer = with_enough_validations(config, sampler).trainer
    total = sampler.total_steps(trainer.max_steps, trainer.max_epochs)
    return [step for step in range(total + 1) if is_validation_due(trainer, sampler, step)]


CANNOT_BE_DONE = [
    (f"model.optim.lr=0.05 {SCHED}.warmup_steps=500", "reaches only 0.001, and not 0.05"),
    (f"{SCHED}.name=constant {SCHED}.warmup_steps=10", "outlasts"),
    (f"{SCHED}.warmup_steps=9", "none of this run's 10 steps for the decay"),
    (f"{SCHED}.warmup_ratio=0.95", "none of this run's 10 steps for the decay"),
    (f"{SCHED}={{name:CosineAnnealing,constant_steps:40,min_lr:1e-4}}", "drops to 0.0001 at once"),
    (f"{SCHED}={{name:CosineAnnealing,constant_steps:4}}", "would train nothing"),
    (f"{SCHED}={{name:WarmupStableDecay,decay_steps:11}}", "never reaches its peak"),
    (f"{SCHED}={{name:WarmupStableDecay,decay_steps:6,warmup_steps:6}}", "never reaches its peak"),
    (f"{SCHED}={{name:WarmupAnnealing,min_lr:0.5}}", "above the peak"),
    (f"{SCHED}={{name:SquareAnnealing,min_lr:0.5}}", "above the peak"),
    (f"model.optim.lr=1 {SCHED}={{name:NoamAnnealing,min_lr:0.5}}", "above the peak rate of 0.12"),
    (f"{SCHED}.name=NoamAnnealing", "as a factor"),
    (f"{VALIDATED} {KEEP}.monitor=val_loss {KEEP}.mode=max", "the worst val_loss"),
    (f"{VALIDATED} {BEST} trainer.val_check_interval=10", "nothing to compare"),
    (f"{VALIDATED} {BEST} trainer.check_val_every_n_epoch=1", "nothing to compare"),
    (f"{VALIDATED} {BEST} trainer.check_val_every_n_epoch=null", "nothing to compare"),
    (f"{VALIDATED} {KEEP}.monitor=val_loss trainer.val_check_interval=0.9", "nothing to compare"),
    (f"{VALIDATED} trainer.early_stopping_patience=2 trainer.val_check_interval=50", "nothing to"),
]


@pytest.mark.parametrize(("words", "problem"), CANNOT_BE_DONE)
def test_what_cannot_be_done_is_refused_with_a_fix_that_works(words, problem):
    message = refusal(config_of(f"{TEN_STEPS} {words}"))
    assert problem in message
    fix = message.split()[-1]
    assert "Warning" not in said(config_of(f"{TEN_STEPS} {words} {fix}"))


@pytest.mark.parametrize(("words", "problem"), CANNOT_BE_DONE)
def test_a_run_that_began_with_it_is_warned_and_goes_on(words, problem):
    config = config_of(f"{TEN_STEPS} {words}")
    assert problem in said(config, begun=RunSettings.of(config))


@pytest.mark.parametrize("name", ["CosineAnnealing", "WarmupStableDecay"])
def test_a_floor_above_the_rate_is_refused_before_any_data_is_read(name):
    with pytest.raises(UserError, match=r"above model\.optim\.lr"):
        config_of(f"{SCHED}={{name:{name},min_lr:0.5}}")


def test_no_schedule_passes_unless_its_rates_do_what_its_keys_say():
    config = config_of("model.optim.lr=1")
    names = set(get_args(Schedule)) - {"NoamAnnealing"}
    for name, warmup, final, total in product(names, range(8), range(8), range(2, 8)):
        sched = Sched(name, warmup, constant_steps=final, decay_steps=final, min_lr=0.1)
        optim = Optim(lr=1.0, sched=sched)
        with_it = replace(config, model=replace(config.model, optim=optim))
        if list(schedule_misfits(with_it, total, WIDTH)):
            continue
        rates = [learning_rate(optim, step, total, WIDTH) for step in range(total)]
        if name == "WarmupStableDecay" and warmup + final == total:
            assert rates[-1] == pytest.approx(0.1)  # a triangle, whose top lies between two steps
        else:
            assert rates[warmup] == pytest.approx(1.0), sched
        if "Annealing" in name:
            assert rates[-1] < rates[warmup], sched


LONG_WARMUP = "trainer: {max_steps: %d}\nmodel: {optim: {sched: {warmup_steps: 500}}}\n"


def test_what_the_users_file_says_is_refused_too():
    assert "outlasts" in refusal(config_of("", LONG_WARMUP % 10))


def test_a_file_can_be_tried_out_for_a_few_steps():
    assert "outlasts" in said(config_of(TEN_STEPS, LONG_WARMUP % 10_000))


def test_a_file_can_be_tried_out_on_a_few_rows():
    assert "outlasts" in said(config_of("data.dev_choose_samples=160", LONG_WARMUP % 10))


def test_a_run_of_one_step_is_not_told_to_validate_more_often():
    told = said(config_of(f"{VALIDATED} {BEST} trainer.max_steps=1 trainer.val_check_interval=1"))
    assert "nothing to compare" in told
    assert "more often" not in told


def test_nxdts_file_is_warned_of_and_goes_on():
    assert "outlasts" in said(config_of("", LONG_WARMUP % 10 + "model_source: hf"))


@pytest.mark.parametrize("recipe", ["quickstart", "cooldown"])
@pytest.mark.parametrize("steps", [1, 20, 21, 69])
def test_a_recipe_can_be_cut_short(recipe, steps):
    told = said(load_config(recipe, [f"trainer.max_steps={steps}"]))
    assert ("Warning" in told) is ((recipe, steps) != ("quickstart", 69))


@pytest.mark.parametrize("steps", [1, 2, 3, 17, 1000])
@pytest.mark.parametrize(
    "words", ["", VALIDATED, f"{SCHED}.name=SquareAnnealing model.optim.lr=2e-6"]
)
def test_of_the_defaults_there_is_nothing_to_say(words, steps):
    assert said(config_of(f"trainer.max_steps={steps} {words}")) == ""


def test_the_usual_floor_of_square_annealing_does_not_raise_a_low_rate():
    optim = config_of(f"{SCHED}.name=SquareAnnealing model.optim.lr=2e-6").model.optim
    assert [learning_rate(optim, step, 2, WIDTH) for step in (0, 1)] == [2e-6, 5e-7]


def test_nxdts_mode_does_not_keep_the_highest_loss():
    file = "model_source: hf\nexp_manager: {checkpoint_callback_params: {monitor: step, mode: max}}"
    config = config_of(f"{VALIDATED} {KEEP}.monitor=val_loss", file)
    assert Monitor.of(config) == Monitor("val_loss", "min")
    assert "stale-mode" in [notice.code for notice in config.notices]


@pytest.mark.parametrize(
    "word",
    [
        "trainer.val_check_interval=11",
        "trainer.val_check_interval=0.9",
        "trainer.check_val_every_n_epoch=1",
        "trainer.log_every_n_steps=11",
        "trainer.early_stopping_patience=9",
        f"{KEEP}.every_n_train_steps=11",
        f"{SCHED}.warmup_ratio=0.05",
    ],
)
def test_a_setting_with_nothing_to_do_is_named(word):
    assert said(config_of(f"{TEN_STEPS} {VALIDATED} {word}")).startswith(word)


def test_a_profile_beyond_the_last_epoch_is_named():
    assert "none is profiled" in said(config_of("trainer.profile_steps=[30,31]"))


def test_a_length_that_the_recipes_own_limit_cuts_short_is_named():
    told = said(load_config("quickstart", ["trainer.max_epochs=100"]))
    assert re.search(r"max_epochs=100 is not reached.* step 500\. .* trainer.max_steps=null", told)


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("trainer.max_epochs=4 trainer.early_stopping_patience=2", [20, 40, 60, 80]),
        ("trainer.max_epochs=3 trainer.early_stopping_patience=2", [10, 20, 30, 40, 50, 60]),
        ("trainer.max_epochs=1 trainer.early_stopping_patience=1", [4, 8, 12, 16, 20]),
        (f"trainer.max_epochs=3 {BEST}", [20, 40, 60]),
        (f"trainer.max_epochs=1 {BEST}", [4, 8, 12, 16, 20]),
        (f"trainer.max_epochs=2 {KEEP}.monitor=val_loss", [20, 40]),
        (f"trainer.max_epochs=1 {BEST} trainer.val_check_interval=15", [15, 20]),
        ("trainer.max_epochs=3", [60]),
    ],
)
def test_a_run_that_compares_validations_has_enough_of_them(words, steps):
    config = config_of(f"{VALIDATED} {words}")
    assert validated_steps(config) == steps
    assert said(config) == ""


def test_the_chosen_interval_is_not_taken_for_the_users():
    config = config_of(f"{VALIDATED} {BEST}")
    chosen = with_enough_validations(config, SAMPLER)
    assert RunSettings.of(chosen).given == RunSettings.of(config).given
    assert fingerprint(chosen) == fingerprint(config)


def test_a_run_that_has_begun_gets_no_new_validations():
    config = replace(config_of(f"{VALIDATED} {BEST}"), kept=DataChoices())
    assert validated_steps(config) == [20]


def test_the_validations_before_a_resume_count():
    config = config_of(f"{VALIDATED} trainer.max_epochs=4 trainer.early_stopping_patience=2")
    resumed = replace(SAMPLER, start_step=70, start_consumed=560)
    assert said(config, RunSettings.of(config), resumed) == ""


def test_a_very_long_run_is_checked_without_going_through_its_steps():
    words = f"{VALIDATED} {BEST} trainer.max_steps={10**12} trainer.val_check_interval={10**12}"
    assert "nothing to compare" in refusal(config_of(words))
