"""The config reference, generated from the schema.

To write it: python -m loomtrain.config.docs > docs/config-reference.md
"""

import sys
from dataclasses import replace
from itertools import groupby

from loomtrain.config.advice import describe
from loomtrain.config.conditions import When, Without
from loomtrain.config.schema import MOST_RANKS
from loomtrain.config.schema.declare import Rules
from loomtrain.config.settings import SETTINGS, Setting
from loomtrain.config.values import shown

_INTRODUCTION = (
    "# Config reference\n"
    "\n"
    "Generated from the schema. [Configuration](config.md) says how files and overrides combine.\n"
    "A key marked * decides what is trained, so setting it changes a run's fingerprint.\n"
    "The words in italics say when a key has an effect. "
    "If you set it at other times, loomtrain names it at startup.\n"
    "A key marked † has an effect only on the kinds of data that it describes, "
    "and never on Megatron's files.\n"
)

# The conditions of the keys that are marked †.
_OF_ROWS = (Without("data.data_prefix"), When.DATA_USES_IT)


def config_reference() -> str:
    lines = [_INTRODUCTION]
    for section, settings in groupby(SETTINGS.values(), key=_outermost_section):
        lines.append(f"## {section or 'Top level'}")
        lines.append("")
        lines.append("| key | default | values | meaning |")
        lines.append("|---|---|---|---|")
        lines += [_table_row(setting, section) for setting in settings]
        lines.append("")
    return "\n".join(lines)


def _outermost_section(setting: Setting) -> str:
    section, dot, _ = setting.key.partition(".")
    return section if dot else ""


def _table_row(setting: Setting, section: str) -> str:
    name = f"`{setting.key.removeprefix(section + '.')}`"
    if not setting.free:
        name += " *"

    rules = setting.rules
    if all(condition in rules.conditions for condition in _OF_ROWS):
        name += " †"
        others = [condition for condition in rules.conditions if condition not in _OF_ROWS]
        rules = replace(rules, conditions=tuple(others))
    default = rules.chosen or f"`{shown(setting.default)}`"
    return f"| {name} | {default} | {_values(setting)} | {_meaning(rules)} |"


def _values(setting: Setting) -> str:
    if setting.key == "distributed_strategy.auto":
        return "a list of the keys in [parallel/auto.yaml](../conf/parallel/auto.yaml)"
    rules = setting.rules
    if rules.most == MOST_RANKS:  # config.md has that limit
        rules = replace(rules, most=None)
    return describe(setting.annotation, rules)


def _meaning(rules: Rules) -> str:
    if not rules.conditions or When.ALWAYS in rules.conditions:
        return rules.doc
    if When.NEVER in rules.conditions:
        return f"{rules.doc} *No effect.*"
    conditions = "; ".join(condition.text for condition in rules.conditions)
    return f"{rules.doc} *Only {conditions}.*"


if __name__ == "__main__":
    sys.stdout.write(config_reference())
