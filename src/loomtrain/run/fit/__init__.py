"""Whether a run's settings fit together, which shows only once its length is known.

A setting that would give another result than it says is refused if the user has just written it.
It is named, and the run goes on, if it is a recipe's or NxDT's, or if the run began with it. A
setting that merely has nothing to do in so short a run is named.
"""

from dataclasses import replace

from loomtrain.config import Config
from loomtrain.config.run_settings import RunSettings
from loomtrain.data.sampler import Sampler
from loomtrain.errors import refuse
from loomtrain.run.fit.intervals import interval_misfits, with_enough_validations
from loomtrain.run.fit.misfit import Misfit
from loomtrain.run.fit.schedule import schedule_misfits
from loomtrain.utils.notice import Notice

__all__ = ["check_fit", "with_enough_validations"]

_SHORTENING_KEYS = ("trainer.max_steps", "trainer.max_epochs", "data.dev_choose_samples")


def check_fit(
    config: Config, sampler: Sampler, width: int, begun: RunSettings | None
) -> list[Notice]:
    """Refuse what cannot be done, and return what is to be said of the rest.

    `width` is the model's hidden size. `begun` are the settings of the run that this one continues.
    """
    unbroken = replace(sampler, start_step=0, start_consumed=0)
    if unbroken.consumed(sampler.start_step) == sampler.start_consumed:
        sampler = unbroken  # so that the validations before a resume count too

    total_steps = sampler.total_steps(config.trainer.max_steps, config.trainer.max_epochs)
    misfits = [*schedule_misfits(config, total_steps, width), *interval_misfits(config, sampler)]
    refuse([str(misfit) for misfit in misfits if _is_refused(misfit, config, begun)])

    notices = []
    for misfit in misfits:
        if not misfit.is_harmless:
            notices.append(Notice("misfit", f"Warning: {misfit}"))
        elif _is_in_users_file(misfit, config):
            notices.append(Notice("idle-setting", str(misfit)))
    return notices


def _is_refused(misfit: Misfit, config: Config, begun: RunSettings | None) -> bool:
    if misfit.is_harmless:
        return False
    origin = config.origin
    own_keys = [key for key in misfit.keys if origin.is_users_own(key)]

    # A file that is shortened on the command line is being tried out.
    is_trial = misfit.depends_on_length and not origin.typed.isdisjoint(_SHORTENING_KEYS)
    if is_trial:
        own_keys = [key for key in own_keys if key in origin.typed]
    if begun:
        now = RunSettings.of(config).values
        own_keys = [key for key in own_keys if begun.values[key] != now[key]]
    return bool(own_keys)


def _is_in_users_file(misfit: Misfit, config: Config) -> bool:
    """Return whether the user can see one of its keys, in their file or on the command line."""
    visible = config.origin.given - config.origin.inherited
    return not visible.isdisjoint(misfit.keys)
