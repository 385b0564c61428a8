"""The cache that processes share."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import xxhash

from loomtrain.errors import RunError, UserError
from loomtrain.utils import files
from loomtrain.utils.files import cached, file_digest


def filled(made):
    def make(folder):
        made.append(folder)
        (folder / "tokens").write_text("0123456789")

    return cached("test", str(Path.cwd()), make) / "tokens"


@pytest.mark.parametrize("harm", [lambda path: path.write_text("01"), Path.unlink])
def test_a_truncated_or_partly_deleted_entry_is_made_again(harm):
    made = []
    assert filled(made) == filled(made) and len(made) == 1
    harm(filled(made))
    assert filled(made).read_text() == "0123456789" and len(made) == 2


def test_a_cache_that_cannot_be_written_is_refused_with_the_way_to_move_it(monkeypatch):
    Path("a file").touch()  # root may write to a read-only folder, but not below a file
    monkeypatch.setenv("LOOMTRAIN_CACHE", "a file/cache")
    with pytest.raises(UserError, match="LOOMTRAIN_CACHE=DIR"):
        filled([])


def test_of_many_ranks_one_hashes_a_large_file(monkeypatch):
    content, reads, plain = os.urandom(9_000_000), [], files.hashlib.file_digest
    Path("corpus").write_bytes(content)
    monkeypatch.setattr(files.time, "time", lambda now=time.time: now() + 10)
    monkeypatch.setattr(
        files.hashlib,
        "file_digest",
        lambda file, kind: reads.append(file.name) or plain(file, kind),
    )
    with ThreadPoolExecutor(8) as ranks:
        assert set(ranks.map(file_digest, [Path("corpus")] * 8)) == {
            xxhash.xxh3_128_hexdigest(content)
        }
    assert reads.count("corpus") == 1


def zero_in_place(path):
    """Damage a file as a crash does, which changes neither its size nor its date."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_entry_of_the_right_size_but_another_content_is_made_again():
    zero_in_place(filled([]))
    assert filled([]).read_text() == "0123456789"


def test_an_entry_whose_list_of_contents_is_damaged_is_made_again():
    made = []
    zero_in_place(filled(made).parent.with_suffix(".contents"))
    filled(made)
    assert len(made) == 2


class TestALargeEntry:
    @pytest.fixture(autouse=True)
    def _ten_bytes_are_large(self, monkeypatch):
        monkeypatch.setattr(files, "_LARGE_FILE", 10)

    def test_is_not_read_at_every_start(self, monkeypatch):
        path = filled([])
        monkeypatch.setattr(files.hashlib, "file_digest", lambda *_: pytest.fail("It was read."))
        assert filled([]) == path

    def test_is_made_again_after_something_wrote_to_it(self):
        path = filled([])
        path.write_text("9876543210")
        os.utime(path, (1, 1))
        assert filled([]).read_text() == "0123456789"

    def test_is_kept_after_a_copy_changed_only_its_date(self):
        made = []
        os.utime(filled(made), (1, 1))
        filled(made)
        assert len(made) == 1


class TestOnAFullDisk:
    """Every write to /dev/full fails as it does there."""

    MESSAGE = "^out could not be written: No space left on device"

    def test_a_file_is_named_and_stays_as_it_was(self):
        Path("out").write_text("before")
        Path(f".out.{os.getpid()}").symlink_to("/dev/full")
        with pytest.raises(RunError, match=self.MESSAGE):
            files.atomic_write(Path("out"), "after")
        assert {path.name: path.read_text() for path in Path().glob("*out*")} == {"out": "before"}

    def test_a_folder_is_named_and_leaves_no_draft(self):
        with pytest.raises(RunError, match=self.MESSAGE), files.atomic_folder(Path("out")):
            Path("/dev/full").write_text("weights")
        assert not list(Path().glob("*out*"))

    def test_a_librarys_own_error_names_the_path_too(self):
        Path("tokenizer.json").symlink_to("/dev/full")
        with pytest.raises(RunError, match=self.MESSAGE), files.writing(Path("out")):
            tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")

    def test_a_copy_of_a_folder_names_the_path_too(self):
        for name in ("base", "copy"):
            Path(name).mkdir()
        Path("base/vocab.txt").write_text("words")
        Path("copy/vocab.txt").symlink_to("/dev/full")
        with pytest.raises(RunError, match=self.MESSAGE), files.writing(Path("out")):
            shutil.copytree("base", "copy", dirs_exist_ok=True)

    def test_the_error_keeps_its_message_on_the_way_to_another_process(self):
        with pytest.raises(OSError, match=self.MESSAGE) as raised, files.writing(Path("out")):
            Path("/dev/full").write_text("weights")
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)

    def test_the_cache_says_how_to_move_it(self):
        with pytest.raises(UserError, match=r"is full.*LOOMTRAIN_CACHE=DIR"):
            cached("test", str(Path.cwd()), lambda _: Path("/dev/full").write_text("tokens"))


def test_another_error_of_a_write_stays_as_it_is():
    with pytest.raises(FileNotFoundError):
        files.atomic_write(Path("missing/out"), "text")
