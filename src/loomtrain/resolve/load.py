"""From a request to a checked config."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from loomtrain.config.compose import CONF, find
from loomtrain.config.overrides import Described, parse_request
from loomtrain.config.request import ConfigRequest, Override
from loomtrain.config.schema import Config
from loomtrain.errors import refuse
from loomtrain.resolve.commits import with_model_commit
from loomtrain.resolve.defaults import with_defaults
from loomtrain.resolve.effects import accounting_for, ignored_keys
from loomtrain.resolve.read import Reading, read
from loomtrain.specs.chips.detect import on_neuron
from loomtrain.specs.devices import resolve_accelerator
from loomtrain.utils.notice import Notice

DEFAULT = "quickstart"
QUICKSTART = CONF / f"{DEFAULT}.yaml"
_LONGEST_PATH_SHOWN = 200
_LINE_LENGTH = 100

Check = Callable[[Config], Iterable[str]]
Adjust = Callable[[Config], Config]


def load_checked(
    described: Described, words: Sequence[str], check: Check, adjust: Adjust | None = None
) -> Config:
    """Load a recipe, a file or a mapping with overrides that are not yet parsed."""
    return load_request(parse_request(described, words), check, adjust)


def load_request(request: ConfigRequest, check: Check, adjust: Adjust | None = None) -> Config:
    """Read a request, fill in the defaults, and raise one error for all of its problems.

    Each command has its own needs: `adjust` may change the config, and `check` then gives the
    problems that it finds. The defaults and the checks depend on the task and the model, so this
    imports the user's own code, and may fetch the config.json of a model on the Hub.
    """
    reading = _read_without_needless_quickstart(request)
    config = with_defaults(with_model_commit(reading.config))

    problems: list[str] = []
    try:
        if adjust is not None and not reading.bad_values:
            config = adjust(config)
        for problem in check(config):
            problems.append(problem)
    except OSError as error:  # a name that is too long, or a folder that may not be entered
        path = str(error.filename)[:_LONGEST_PATH_SHOWN]
        problems.append(f"{path} cannot be read: {error.strerror}. Check the path.")

    # A bad value was replaced by its default, and what that clashes with would only mislead.
    clashes = [problem for problem in problems if not _mentions(problem, reading.bad_values)]
    refuse([*reading.bad_values.values(), *clashes])
    return _with_notices(config, reading)


def leaves_quickstart(request: ConfigRequest) -> bool:
    """Return whether the overrides name another model, which the quickstart would spoil."""
    if isinstance(request.described, dict) or find(request.described) != QUICKSTART:
        return False
    return any(_names_another_model(override) for override in request.overrides)


def _names_another_model(override: Override) -> bool:
    if override.removes or override.key not in ("model", "model.pretrained", "model.model_config"):
        return False
    if override.is_mapping:  # which is merged into the quickstart's, and may only change a size
        return any(key.endswith((".pretrained", ".model_type")) for key in override.keys)
    return override.text not in ("", "null", "tiny_llama")


def _read_without_needless_quickstart(request: ConfigRequest) -> Reading:
    if not leaves_quickstart(request):
        return read(request)
    reading = read(replace(request, described={}))
    # The request stays as it was typed, since an earlier version may have read it otherwise.
    origin = replace(reading.config.origin, request=request)
    return replace(reading, config=replace(reading.config, origin=origin))


def _mentions(problem: str, keys: Iterable[str]) -> bool:
    return any(re.search(rf"{re.escape(key)}[= ]", problem) for key in keys)


def _with_notices(config: Config, reading: Reading) -> Config:
    """Add what is to be said of NxDT's keys, and of all keys that have no effect."""
    translation = reading.translation
    config = accounting_for(config, translation.implied)
    # A name that is the file's own, or that a run's config.yaml records, is not the user's word.
    if reading.path.stem in (config.name, "config"):
        config = accounting_for(config, ["name"])

    ignored = []
    if translation.only_on_neuron and not _is_on_neuron(config):
        ignored += translation.only_on_neuron
    ignored += translation.ignored
    ignored += ignored_keys(config)

    # NxDT's own files have dozens of these, which would bury the few keys that matter.
    machinery = []
    if config.origin.is_for_nxdt:
        machinery = [key for key in ignored if key in translation.machinery]
    notable = [key for key in ignored if key not in machinery]

    notices = [*translation.notices, *config.notices]
    if machinery:
        notices.append(Notice("only-for-nxdt", _by_section(machinery)))
    if notable:
        text = f"These keys have no effect here: {', '.join(notable)}."
        notices.append(Notice("no-effect", text))
    return replace(accounting_for(config, ignored), notices=tuple(notices))


def _by_section(keys: list[str]) -> str:
    sections: dict[str, list[str]] = {}
    for key in keys:
        section, dot, _ = key.partition(".")
        sections.setdefault(section if dot else "", []).append(key)
    lines = ["Only NxDT needs these keys, so they are ignored:"]
    for members in sections.values():
        lines += textwrap.wrap(
            ", ".join(members), _LINE_LENGTH, initial_indent="  ", subsequent_indent="    "
        )
    return "\n".join(lines)


def _is_on_neuron(config: Config) -> bool:
    return on_neuron(resolve_accelerator(config.trainer.accelerator))
