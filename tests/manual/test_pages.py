"""The manual's links, and its lists of what ships."""

import re

import pytest
from helpers.manual import PAGES, ROOT, prose_of


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda path: path.stem
)
def test_every_link_leads_somewhere(path):
    broken = []
    for link in re.findall(r"\]\((?!https:)(.+?)\)", prose_of(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\| \[.+?\]\(docs/(.+?)\.md\)", PAGES["README"].read_text()))
    assert linked == set(PAGES) - {"README"}


def test_the_page_of_recipes_names_every_recipe_and_group():
    named = set(re.findall(r"`(\w+)`", prose_of(PAGES["recipes"])))
    assert {path.stem for path in ROOT.glob("conf/**/*.yaml")} - named == set()


def test_the_source_names_only_pages_that_exist():
    named = set()
    for path in [
        *ROOT.glob("src/**/*.py"),
        *ROOT.glob("benchmarks/*.py"),
        *ROOT.glob("scripts/*.*"),
    ]:
        named.update(re.findall(r"docs/([\w-]+)\.md", path.read_text()))
    assert named - set(PAGES) == set()
