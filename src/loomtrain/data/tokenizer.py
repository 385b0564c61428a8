"""A run's tokenizer, kept in the cache as the files that `model/` will carry."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from loomtrain.data.records import read_record, write_record
from loomtrain.data.sentencepiece_model import convert_model, train_model
from loomtrain.data.sources.readers import lines
from loomtrain.data.tokenizer_info import HfTokenizer, TokenizerInfo
from loomtrain.errors import UserError
from loomtrain.utils.files import cached, file_digest
from loomtrain.utils.hub import ModelSource, model_file, model_files, read_json
from loomtrain.utils.repositories import Snapshot

SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
# A key of SETTINGS in an export whose model type would make `transformers` take another class.
KEEPS_ITS_CLASS = "loomtrain_keeps_its_class"

_FORMAT = 5  # raise it when the same files would be stored differently
_TRAINING_FORMAT = 3  # raise it when the same text would train another tokenizer
_INFO = "loomtrain_info.json"
_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spiece.model",
    "spm.model",
)
_OTHER_FILES = (  # which any tokenizer may have
    "tokenizer.json",
    SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    "config.json",
)
_RARER_FILES = (
    "*.model",
    "*.codes",
    "*.spm",
    "*.tokenizer",
    "*vocab*.json",
    "*.tiktoken",
    "tokenizer.*.json",
    "emoji.json",
    "dict.txt",
    f"{NAMED_TEMPLATES}/*.jinja",
)
_UNLIKELY = -1000.0  # a log-probability below that of any other way to spell a token
_ASCII_SAMPLES = (
    "The tea is in the teapot, isn't it? That's 1,024.50 (or so) for Mr. O'Neil!",
    " def f(x):\n    return x\t# two  spaces\n\n",
)
_UNICODE_SAMPLE = "Café naïve Straße, привет, 你好, こんにちは, مرحبا 🙂"


@dataclass(frozen=True)
class Tokenizer:
    """A folder of the cache. It never changes: each `with_` function returns another."""

    folder: Path  # named after the content, so the name serves in cache keys

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.folder,)  # without what has been loaded

    @cached_property
    def hf(self) -> HfTokenizer:
        return _load_pretrained(self.folder)

    @cached_property
    def info(self) -> TokenizerInfo:
        return read_record(self.folder / _INFO, TokenizerInfo)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        return read_json(self.folder / SETTINGS)

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The special tokens by id, but for the unknown one, which any text can have."""
        special = self.info.special_tokens
        return {token: name for name, token in special.items() if token != self.info.unk}

    @property
    def files(self) -> dict[str, Path]:
        """The files that a model carries, by their relative paths."""
        files = {}
        for path in sorted(self.folder.rglob("*")):
            if path.is_file() and path.name != _INFO:
                files[path.relative_to(self.folder).as_posix()] = path
        return files

    def copy_to(self, folder: Path) -> None:
        for name, path in self.files.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)

    def encode(self, texts: list[str], split_special_tokens: bool = False) -> list[list[int]]:
        """Tokenize texts, and add no special tokens.

        One that a text spells out becomes that token, unless it is to be split as ordinary text.
        """
        split = bool(split_special_tokens or self.hf.split_special_tokens)
        if not self.hf.is_fast:
            batch = self.hf(
                texts, split_special_tokens=split, add_special_tokens=False, verbose=False
            )
            return batch["input_ids"]

        # On short texts, going through `transformers` would add almost half to the time.
        backend = self.hf.backend_tokenizer
        if backend.truncation or backend.padding or backend.encode_special_tokens != split:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = split
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def start_tokens(self, always_add_bos: bool) -> list[int]:
        """Return what a prompt starts with when no chat template writes it."""
        if self.info.bos is not None:
            return [self.info.bos] if always_add_bos else self.info.before
        frames_texts = bool(self.info.after)  # BERT's [CLS] opens what a prompt cannot close
        if always_add_bos or frames_texts:
            return []
        return self.info.before

    def with_settings(self, **settings: object) -> "Tokenizer":
        """Return a copy with other values in tokenizer_config.json, which add no token."""
        return self.edited(settings, partial(update_settings, changes=settings))

    def edited(self, cache_key: object, edit: Callable[[Path], None]) -> "Tokenizer":
        """Return a copy whose files `edit` has changed. `cache_key` is all that it depends on."""

        def write(folder: Path) -> None:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)
            edit(folder)

        return Tokenizer(cached("tokenizers", [self.folder.name, cache_key], write))


def update_settings(folder: Path, changes: dict[str, object]) -> None:
    settings = read_json(folder / SETTINGS) | changes
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2))


def replace_templates(folder: Path, template: str) -> None:
    """Make `template` the only chat template in a tokenizer's folder."""
    (folder / TEMPLATE).write_text(template, encoding="utf-8")
    if (folder / NAMED_TEMPLATES).is_dir():
        shutil.rmtree(folder / NAMED_TEMPLATES)


def with_chat_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """Return a copy with another chat template: the text itself, or an absolute path to it."""
    if template.startswith("/") and "{{" not in template:
        template = "".join(lines(Path(template)))
    if "{{" not in template:
        raise UserError(
            f"data.chat_template={template[:80]} is neither a Jinja template nor a file that "
            "holds one."
        )
    return tokenizer.edited(template, partial(replace_templates, template=template))


def with_splittable_controls(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer that can spell its control tokens out as ordinary text.

    A Unigram model such as XLM-R's also has `</s>` among its pieces, and would choose that piece.
    """
    if not tokenizer.info.is_unigram:
        return tokenizer

    def make_controls_unlikely(folder: Path) -> None:
        content = read_json(folder / "tokenizer.json")
        vocabulary = content["model"]["vocab"]
        for number, (piece, _) in enumerate(vocabulary):
            if piece in tokenizer.info.special_tokens:
                vocabulary[number] = [piece, _UNLIKELY]
        (folder / "tokenizer.json").write_text(json.dumps(content))

    return tokenizer.edited("splittable", make_controls_unlikely)


def load_tokenizer(source: ModelSource) -> Tokenizer | None:
    """Load from the Hub, a folder or a SentencePiece file. Return None if it has none."""
    if not isinstance(source, Snapshot) and Path(source).is_file():
        location = Path(source)
        if location.suffix != ".model":
            raise UserError(
                f"data.tokenizer.type={source} is not a SentencePiece .model file. Name its folder."
            )
        return _from_sentencepiece(location)

    files = {path.name: path for path in model_files(source, *_VOCABULARY_FILES, "merges.txt")}
    for name in _OTHER_FILES:
        path = model_file(source, name)
        if path:
            files[name] = path
    if not _is_a_tokenizer(files):
        return None
    if files.keys() - {"config.json"} == {"tokenizer.model"}:
        return _from_sentencepiece(files["tokenizer.model"])

    paths = [*files.values(), *model_files(source, *_RARER_FILES)]
    folder = paths[0].parent
    if isinstance(source, Snapshot):
        return _stored(paths, partial(_load_fetched, folder, source), variant=source.commit)
    return _stored(paths, partial(_load_pretrained, folder))


def _load_pretrained(folder: Path) -> HfTokenizer:
    from transformers import AutoTokenizer, PretrainedConfig

    config = PretrainedConfig() if _keeps_its_class(folder) else None  # None reads config.json
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _keeps_its_class(folder: Path) -> bool:
    settings = folder / SETTINGS
    return settings.is_file() and KEEPS_ITS_CLASS in read_json(settings)


def _load_fetched(folder: Path, snapshot: Snapshot) -> HfTokenizer:
    """Load from the Hub's cache. `transformers` chooses some tokenizers' class by their name."""
    from transformers import AutoConfig, AutoTokenizer

    if _keeps_its_class(folder):
        return _load_pretrained(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):  # a tokenizer needs no model
        return _load_pretrained(folder)
    config.name_or_path = snapshot.repository.name
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _is_a_tokenizer(files: dict[str, Path]) -> bool:
    if files.keys() & _VOCABULARY_FILES:
        return True
    if SETTINGS not in files:
        return False

    import transformers

    # A tokenizer of bytes or of characters needs no vocabulary.
    class_name = str(read_json(files[SETTINGS]).get("tokenizer_class"))
    tokenizer_class = getattr(transformers, class_name, None)
    return tokenizer_class is not None and not tokenizer_class.vocab_files_names


def load_bpe(vocabulary: Path, merges: Path) -> Tokenizer:
    """Load GPT-2's two files."""
    for path in (vocabulary, merges):
        if not path.is_file():
            raise UserError(
                f"{path} does not exist. Set data.tokenizer.vocab_file and "
                "data.tokenizer.merge_file."
            )

    def load() -> HfTokenizer:
        from transformers import GPT2Tokenizer

        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(vocabulary, Path(folder, "vocab.json"))
            shutil.copyfile(merges, Path(folder, "merges.txt"))
            return GPT2Tokenizer.from_pretrained(folder)

    return _stored([vocabulary, merges], load)


def train_tokenizer(
    sources: list[tuple[Iterable[str], float]], cache_key: object, size: int
) -> Tokenizer:
    """Train a SentencePiece tokenizer. Each source's texts come with their share of the sample."""

    def train(folder: Path) -> None:
        train_model(sources, size, folder / "tokenizer.model")

    folder = cached("sentencepiece", [_TRAINING_FORMAT, cache_key, size], train)
    return _from_sentencepiece(folder / "tokenizer.model")


def _from_sentencepiece(path: Path) -> Tokenizer:
    load = partial(convert_model, path, _ASCII_SAMPLES)
    return _stored([path], load, variant="sentencepiece")


def _stored(
    files: list[Path], load: Callable[[], HfTokenizer], variant: str | None = None
) -> Tokenizer:
    """Return the cache's copy of what `load` gives.

    `variant` tells apart what the same files can lead to: two revisions, or two ways of loading.
    """
    origin = files[0].parent

    def write(folder: Path) -> None:
        try:
            tokenizer = load()
        except Exception as error:  # the tokenizers library raises the base class itself
            raise UserError(
                f"The tokenizer in {origin} did not load ({error}). Name another."
            ) from error
        _save(tokenizer, folder, origin)
        _check_copy(tokenizer, folder, origin)
        write_record(folder / _INFO, TokenizerInfo.of(tokenizer))

    contents = [(path.name, file_digest(path)) for path in files]
    cache_key = [_FORMAT, contents, variant, version("transformers")]
    return Tokenizer(cached("tokenizers", cache_key, write))


def _save(tokenizer: HfTokenizer, folder: Path, origin: Path) -> None:
    tokenizer.save_pretrained(folder)

    # Each class has its own defaults for these, and an export may be loaded by another class.
    spelled_out = {
        "model_input_names": tokenizer.model_input_names,
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
    }
    update_settings(folder, spelled_out)

    # Some slow tokenizers write files that they misread, and other programs want SentencePiece's
    # own file. So the originals take the place of those.
    for key, name in tokenizer.vocab_files_names.items():
        original = Path(tokenizer.init_kwargs.get(key) or origin / name)
        is_wanted = original.suffix == ".model" or not tokenizer.is_fast
        if is_wanted and original.is_file():
            shutil.copyfile(original, folder / name)


def _check_copy(original: HfTokenizer, folder: Path, origin: Path) -> None:
    copy = _load_pretrained(folder)
    special_sample = " a ".join(original.all_special_tokens) + " b"
    for text in (*_ASCII_SAMPLES, _UNICODE_SAMPLE, special_sample):
        # As a pair of texts, it also shows the special tokens between two, and the token types.
        if dict(copy(text, text)) != dict(original(text, text)):
            raise UserError(
                f"The tokenizer in {origin} changes when transformers saves it: {text!r} becomes "
                f"{copy.tokenize(text)[:12]}, not {original.tokenize(text)[:12]}. Name another."
            )
