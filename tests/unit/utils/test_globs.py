"""A pattern in a config's path is only what the user has written as one."""

from pathlib import Path

from helpers.small_config import load

from loomtrain.tasks.reading.sources import training_sources


def test_the_working_directory_is_no_pattern(monkeypatch):
    for name in ("run1", "run[1]"):
        Path(name).mkdir()
        Path(name, "a.txt").write_text(f"of {name}")
    monkeypatch.chdir("run[1]")
    [source] = training_sources(load("", "data.train_dir=*.txt"))
    assert [file.read_text() for file in source.files] == ["of run[1]"]


def test_a_folder_that_does_not_exist_as_spelled_is_a_pattern():
    for name in ("part1", "part2", "part3"):
        Path(name).mkdir()
        Path(name, "a.txt").write_text(name)
    [source] = training_sources(load("", "data.train_dir='part[12]/*.txt'"))
    assert [file.read_text() for file in source.files] == ["part1", "part2"]
