"""From a request to the values that it gives, before any default is chosen or anything checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from loomtrain.config import nested, nxdt
from loomtrain.config.compose import CONF, compose, find
from loomtrain.config.nested import Values
from loomtrain.config.origin import Origin
from loomtrain.config.parse import parse
from loomtrain.config.request import ConfigRequest
from loomtrain.config.schema import AutoKey, Config
from loomtrain.config.settings import SETTINGS, Setting
from loomtrain.resolve.model import is_hugging_face
from loomtrain.resolve.targets import located

_AUTO = "distributed_strategy.auto"
_RESTARTS_WITH_MIN_NODES = 10


@dataclass(frozen=True)
class Reading:
    config: Config  # with its default in place of each bad value
    bad_values: dict[str, str]  # the problem with each, by its key
    path: Path
    translation: nxdt.Translation


def read(request: ConfigRequest, built_in: Sequence[Path] = (CONF,)) -> Reading:
    """Compose, translate and parse. `built_in` lists the folders of recipes and groups."""
    if isinstance(request.described, dict):
        path = Path.cwd() / Config.name
        composed = compose(path, request.overrides, request.described, built_in)
    else:
        path = find(request.described)
        composed = compose(path, request.overrides, None, built_in)

    values = composed.values
    pretrained = nested.get(values, "model.pretrained") or ""
    translation = nxdt.translate(values, pretrained_has_config=is_hugging_face(str(pretrained)))
    overridden = {translation.moved.get(key, key) for key in request.keys}
    _clear_auto_keys(values, overridden)
    if nested.get(values, "trainer.min_nodes") and nested.get(values, "launcher.name") != "ray":
        translation.imply("trainer.max_restarts", _RESTARTS_WITH_MIN_NODES)
    _locate_targets(values, folders=[Path.cwd(), path.parent])

    bad_values = composed.problems | translation.problems
    written = {key for key, setting in SETTINGS.items() if _is_set(values, setting)}
    if "model.optim.lr" in composed.referenced - written:
        bad_values["model.optim.lr"] = (
            "A ${...} refers to model.optim.lr, which is not set. Set it."
        )
    origin = Origin(
        request,
        # A key that another was computed from must keep the value that it had then.
        given=frozenset(written | composed.referenced),
        inherited=frozenset(written - composed.in_own_file - overridden),
        is_for_nxdt=translation.model_source is not None,
        from_environment=composed.from_environment,
    )
    config = replace(parse(values, bad_values), origin=origin)
    return Reading(config, bad_values, path, translation)


def _clear_auto_keys(values: Values, overridden: set[str]) -> None:
    """Take the file's values from the keys that loomtrain is to choose.

    A key that an override sets is fixed instead, and leaves `distributed_strategy.auto`.
    """
    auto_keys = nested.get(values, _AUTO)
    if auto_keys is None:
        nested.take(values, _AUTO)
        return
    if not isinstance(auto_keys, list) or any(key not in get_args(AutoKey) for key in auto_keys):
        return  # it is refused when it is parsed

    open_keys = [key for key in auto_keys if key not in overridden]
    for key in open_keys:
        nested.take(values, key)
    nested.put(values, _AUTO, open_keys)


def _locate_targets(values: Values, folders: Sequence[Path]) -> None:
    for key in ("task._target_", "model.family._target_"):
        target = nested.get(values, key)
        if isinstance(target, str):
            nested.put(values, key, located(target, folders))


def _is_set(values: Values, setting: Setting) -> bool:
    if not nested.has(values, setting.key):
        return False
    null_is_the_default = setting.default is None and setting.rules.chosen is None
    return not (null_is_the_default and nested.get(values, setting.key) is None)
