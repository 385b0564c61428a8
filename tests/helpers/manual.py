"""The manual's pages and their examples. As a program, it follows examples that it gets as JSON."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_BLOCK = re.compile(r"(?P<before>.*?)^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.S | re.M)


class Example(NamedTuple):
    language: str
    code: str
    file_name: str | None  # if the page says to save it


def examples_of(page):
    examples = []
    for block in _BLOCK.finditer(PAGES[page].read_text()):
        saved = re.search(r"Save this as `(.+?)`", block["before"])
        examples.append(Example(block["language"], block["code"], saved[1] if saved else None))
    return examples


def prose_of(path):
    """Return a page without its examples."""
    return re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.S | re.M)


def follow(examples):
    """Do as a reader would: save the files, and type the rest into one shell or one Python."""
    names = vars(sys.modules["__main__"])
    for example in examples:
        print(f"--- {example.code}", flush=True)
        if example.file_name:
            Path(example.file_name).write_text(example.code)
        elif example.language == "sh":
            subprocess.run(["bash", "-eo", "pipefail", "-c", example.code], check=True)
        elif example.language == "python":
            exec(example.code, names)


if __name__ == "__main__":
    follow([Example(*example) for example in json.loads(sys.argv[1])])
