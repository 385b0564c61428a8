"""The config reference, from the schema: python -m loomtrain.config.docs > docs/config-reference.md"""

from itertools import groupby

from loomtrain.config.parse import describe, settings, shown

_INTRODUCTION = """# Config reference

Generated from the schema. [Configuration](config.md) says how files and overrides combine.
A key marked * decides what is trained, so it is part of a run's fingerprint.
"""


def config_reference() -> str:
    lines = [_INTRODUCTION]
    for section, entries in groupby(settings(), lambda entry: entry[0].partition(".")[0] * ("." in entry[0])):
        lines += [f"## {section or 'Top level'}", "", "| key | default | values | meaning |", "|---|---|---|---|"]
        for key, member, free in entries:
            name = f"`{key.removeprefix(section + '.')}`{'' if free else ' *'}"
            lines.append(f"| {name} | `{shown(member.default)}` | {describe(member)} | {member.metadata['doc']} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(config_reference(), end="")
