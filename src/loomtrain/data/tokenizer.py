"""A run's tokenizer, kept in the cache as the files that `model/` will carry."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from loomtrain.data.sources.readers import lines
from loomtrain.errors import UserError
from loomtrain.utils.files import cached, file_digest
from loomtrain.utils.hub import model_file

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json")
_OTHERS = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_METADATA = "facts.json"
_TRAINING_LINES = 1_000_000


@dataclass(frozen=True)
class Tokenizer:
    folder: Path  # named after the content, so the name serves in cache keys

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.folder,)

    @cached_property
    def hf(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What training needs to know without loading it: see `_save`."""
        return json.loads((self.folder / _METADATA).read_bytes())

    @property
    def files(self) -> dict[str, Path]:
        """By relative path."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file() and path.name != _METADATA)
        return {path.relative_to(self.folder).as_posix(): path for path in paths}

    def copy_to(self, folder: Path) -> None:
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns(_METADATA), dirs_exist_ok=True)

    def encode(self, texts: list[str], split_special_tokens: bool = False) -> list[list[int]]:
        """With no special tokens added. One that a text spells out is that token, unless it is split as text."""
        options = {"add_special_tokens": False, "return_attention_mask": False}
        split = split_special_tokens or self.hf.split_special_tokens
        return self.hf(texts, split_special_tokens=split, **options)["input_ids"]


def load_tokenizer(source: str) -> Tokenizer | None:
    """From a Hub name, a folder or a SentencePiece file. None where the model has no tokenizer."""
    if Path(source).is_file():
        if Path(source).suffix != ".model":
            raise UserError(f"data.tokenizer.type={source} is not a SentencePiece .model file. Name its folder.")
        return _cached([Path(source)], lambda: _from_sentencepiece(Path(source)))
    files = [path for name in _VOCABULARIES if (path := model_file(source, name))]
    if not files:
        return None
    files += [path for name in (*_OTHERS, "config.json") if (path := model_file(source, name))]

    def load() -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(files[0].parent, trust_remote_code=False)

    return _cached(files, load)


def load_bpe(vocabulary: Path, merges: Path) -> Tokenizer:
    """GPT-2's two files."""

    def load() -> Any:
        from transformers import GPT2Tokenizer

        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(vocabulary, Path(folder, "vocab.json"))
            shutil.copyfile(merges, Path(folder, "merges.txt"))
            return GPT2Tokenizer.from_pretrained(folder)

    return _cached([vocabulary, merges], load)


def with_chat_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """`template` is the text itself, or an absolute path to it."""
    if template.startswith("/") and "{{" not in template:
        template = "".join(lines(Path(template)))
    if "{{" not in template:
        raise UserError(f"data.chat_template={template[:80]} is neither a Jinja template nor a file that holds one.")

    def make(folder: Path) -> None:
        changed = Tokenizer(tokenizer.folder).hf
        changed.chat_template = template
        _save(changed, folder)

    return Tokenizer(cached("tokenizers", [tokenizer.folder.name, template], make))


def train_tokenizer(texts: Iterable[str], cache_key: Any, size: int) -> Tokenizer:
    """A SentencePiece model in Llama's style: BPE that falls back on bytes and keeps white space as it is."""

    def train(folder: Path) -> None:
        import sentencepiece

        sample = list(islice((line for text in texts for line in text.splitlines() if line.strip()), _TRAINING_LINES))
        if not sample:
            raise UserError("data.train_dir has no text to train a tokenizer on. Name a file that holds some.")
        try:
            with (folder / "tokenizer.model").open("wb") as file:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=iter(sample),
                    model_writer=file,
                    model_type="bpe",
                    vocab_size=size,
                    hard_vocab_limit=False,
                    byte_fallback=True,
                    normalization_rule_name="identity",
                    remove_extra_whitespaces=False,
                    allow_whitespace_only_pieces=True,
                    max_sentence_length=1 << 20,
                    minloglevel=3,
                )
        except RuntimeError as error:
            raise UserError(f"data.tokenizer.vocab_size={size} does not suit this text: {error}") from error

    path = cached("sentencepiece", [cache_key, size], train) / "tokenizer.model"
    return _cached([path], lambda: _from_sentencepiece(path))


def _from_sentencepiece(path: Path) -> Any:
    import sentencepiece
    from transformers import LlamaTokenizer

    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    ids = {"unk_token": original.unk_id(), "bos_token": original.bos_id(), "eos_token": original.eos_id()}
    special = {name: original.id_to_piece(token) if token >= 0 else None for name, token in ids.items()}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder) / "tokenizer.model")
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=original.bos_id() >= 0, **special)


def _cached(files: list[Path], load: Callable[[], Any]) -> Tokenizer:
    def make(folder: Path) -> None:
        try:
            tokenizer = load()
        except Exception as error:  # the tokenizers library raises the base class itself
            raise UserError(f"The tokenizer in {files[0].parent} did not load ({error}). Name another.") from error
        _save(tokenizer, folder)

    cache_key = [[(path.name, file_digest(path)) for path in files], version("transformers")]
    return Tokenizer(cached("tokenizers", cache_key, make))


def _save(tokenizer: Any, folder: Path) -> None:
    tokenizer.truncation_side = "right"
    tokenizer.save_pretrained(folder)
    bare, framed = tokenizer("a", add_special_tokens=False)["input_ids"], tokenizer("a")["input_ids"]
    start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    metadata = {
        "size": len(tokenizer),
        "before": framed[:start],  # what it puts around a text
        "after": framed[start + len(bare) :],
        "special": sorted(tokenizer.all_special_ids),
        **{name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "mask")},
    }
    (folder / _METADATA).write_text(json.dumps(metadata))
