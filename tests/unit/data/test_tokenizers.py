"""Our copy of a tokenizer against its source, and long texts against their tokens in one piece."""

import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
import transformers
from helpers.one_device import inputs_of
from helpers.zoo import write_rows
from sentencepiece import sentencepiece_model_pb2

from loomtrain import UserError
from loomtrain.data import Source, pieces, tokenization
from loomtrain.data.token_stream import token_stream
from loomtrain.data.tokenizer import load_tokenizer, train_tokenizer, with_chat_template
from loomtrain.utils.hub import model_source

TEXT = "\n".join(topics.values())[:70_000]
LABELLED = ("data.train_dir=a.jsonl", "data.val_dir=null")


def sentencepiece_file(path, **settings):
    with Path(path).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()),
            model_writer=file,
            vocab_size=600,
            byte_fallback=True,
            minloglevel=3,
            **settings,
        )
    return Path(path)


@pytest.fixture(scope="module")
def like_llama(tmp_path_factory):
    """As in Llama 2's file, runs of spaces have low ids but the lowest score, so merge last."""
    path = sentencepiece_file(
        tmp_path_factory.mktemp("llama") / "tokenizer.model",
        model_type="bpe",
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for piece in model.pieces:
        if set(piece.piece) == {"▁"}:
            piece.score = -1e9
    path.write_bytes(model.SerializeToString())
    return path


def exported(tokenizer, model_type="llama"):
    """Load it as from `model/`, where config.json has a say in the class."""
    shutil.rmtree("model", ignore_errors=True)
    tokenizer.copy_to(Path("model"))
    Path("model/config.json").write_text(json.dumps({"model_type": model_type}))
    return transformers.AutoTokenizer.from_pretrained("model")


@pytest.mark.parametrize("form", ["file", "folder", "unigram"])
def test_a_sentencepiece_model_keeps_its_own_tokens(like_llama, form):
    file = like_llama
    if form == "unigram":
        file = sentencepiece_file("other.model", model_type="unigram")
    tokenizer = load_tokenizer(str(file.parent if form == "folder" else file))

    original = sentencepiece.SentencePieceProcessor(model_file=str(file))
    texts = ["x\n    return the", " a leading space", "é ☃ ﬁ", *TEXT.splitlines()[:300]]
    assert tokenizer.encode(texts) == original.encode(texts)
    assert exported(tokenizer)(texts)["input_ids"] == original.encode(texts, add_bos=True)
    assert Path("model/tokenizer.model").read_bytes() == file.read_bytes()


class TestATokenizerTrainedOnTheSpot:
    SAMPLE = "A class is\n  an object: é ☃."

    @pytest.fixture
    def tokenizer(self):
        return inputs_of("quickstart").tokenizer

    def original_tokens(self, tokenizer):
        file = str(tokenizer.files["tokenizer.model"])
        return sentencepiece.SentencePieceProcessor(model_file=file).encode(self.SAMPLE)

    def test_agrees_with_sentencepiece(self, tokenizer):
        assert exported(tokenizer)(self.SAMPLE).input_ids == [1, *self.original_tokens(tokenizer)]

    def test_reads_a_file_from_windows_as_one_document(self, tokenizer):
        Path("a.txt").write_text(self.SAMPLE, "utf-8-sig", newline="\r\n")
        named = f"data.tokenizer.type={tokenizer.files['tokenizer.model']}"
        blocks = inputs_of(
            "quickstart", "data.train_dir=a.txt", named, "data.seq_length=2"
        ).data.train
        assert blocks.cache[0]["tokens"].tolist() == [1, *self.original_tokens(tokenizer), 2]


@pytest.mark.parametrize(
    "text",
    ["a bc déf " * 120_000, "".join(random.Random(0).choices("你好世界", k=70_000))],
    ids=len,
)
def test_a_tokenizer_is_trained_on_a_corpus_of_one_line(text):
    tokenizer = train_tokenizer([([text], 1)], cache_key=text[:9], size=300)
    [tokens] = tokenizer.encode([text[:900]])
    assert len(tokens) < 600


def test_a_unigram_model_that_has_control_tokens_as_pieces_can_split_them(zoo):
    special = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    letters = [(letter, -9.0) for letter in "▁a</s>"]
    transformers.XLMRobertaTokenizer(vocab=special + letters).save_pretrained("unigram")
    write_rows(Path("a.jsonl"), [{"text": "a</s>", "label": label} for label in "xy"])
    settings = ["data.tokenizer.type=unigram", "data.split_special_tokens=true"]
    spec = inputs_of(zoo.config("roberta_classes"), *LABELLED, *settings)

    expected = [0, 5, 6, 7, 8, 9, 10, 2]
    assert spec.data.train[0]["tokens"].tolist() == expected
    assert exported(spec.tokenizer, "xlm-roberta")("a</s>")["input_ids"] == expected


def bytewise_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=500, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)
    tokenizer.save_pretrained("bytewise")
    return "bytewise"


LONG_WORD = "".join(random.Random(0).choices("the你好", k=5000))
ONE_LINE = " ".join(TEXT.split()[:2000]) + LONG_WORD


@pytest.mark.parametrize("text", [TEXT, ONE_LINE], ids=["lines", "one line"])
@pytest.mark.parametrize("kind", ["sentencepiece", "bytewise", "words"])
def test_a_long_text_has_the_tokens_that_it_has_in_one_piece(
    zoo, like_llama, monkeypatch, kind, text
):
    monkeypatch.setattr(pieces, "_LENGTH", 1000)
    monkeypatch.setattr(tokenization, "_GROUP_CHARACTERS", 1000)  # so that each piece is a row
    if kind == "bytewise":
        tokenizer = load_tokenizer(bytewise_tokenizer())
    else:
        tokenizer = load_tokenizer(str(zoo.folder("llama") if kind == "words" else like_llama))
    Path("a.txt").write_text(text)

    stream = token_stream(Source("a.txt"), "text", tokenizer, [1], [2], False)
    whole = tokenizer.hf(text, add_special_tokens=False)["input_ids"]
    assert len(stream) > 10
    assert stream.column("tokens").values.tolist() == [1, *whole, 2]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ],
)
def test_real_tokenizers_give_a_long_file_its_tokens_in_one_piece(name):
    Path("a.txt").write_text(TEXT * 3)
    tokenizer = load_tokenizer(model_source(name))
    stream = token_stream(Source("a.txt"), "text", tokenizer, [], [], False)
    whole = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 3, add_special_tokens=False)
    assert stream.column("tokens").values.tolist() == whole["input_ids"]


class TestASlowTokenizer:
    @pytest.fixture(autouse=True)
    def _files(self):
        words = ["tea", "t@@", "e@@", "a", "te@@", "e", "t"]
        Path("tweets").mkdir()
        Path("tweets/vocab.txt").write_text("".join(f"{word} 1\n" for word in words))
        Path("tweets/bpe.codes").write_text("t e 9\nte a</w> 8\n")
        Path("tweets/tokenizer_config.json").write_text('{"tokenizer_class": "BertweetTokenizer"}')

    def test_is_exported_truly(self):
        tokenizer = exported(load_tokenizer("tweets"), "roberta")
        assert tokenizer.tokenize("tea te") == ["tea", "t@@", "e"]

    def test_serves_a_classifier(self, zoo):
        rows = [{"text": "tea", "label": "x"}, {"text": "tea te " * 9, "label": "y"}]
        write_rows(Path("a.jsonl"), rows)
        spec = inputs_of(zoo.config("roberta_classes"), *LABELLED, "data.tokenizer.type=tweets")
        original = transformers.AutoTokenizer.from_pretrained("tweets")
        assert spec.data.train[0]["tokens"].tolist() == original("tea")["input_ids"] == [0, 4, 2]
        assert any(notice.text.startswith("1 of the 2 rows") for notice in spec.notices)

    def test_is_loaded_again_when_a_rarer_file_changes(self):
        assert load_tokenizer("tweets").encode(["tea"]) == [[4]]
        Path("tweets/bpe.codes").write_text("t e 9\n")
        assert load_tokenizer("tweets").encode(["tea"]) == [[8, 7]]


def test_a_tokenizer_that_changes_when_it_is_saved_is_refused(zoo, monkeypatch):
    shutil.copytree(zoo.folder("llama"), "odd")
    Path("odd/added_tokens.json").write_text("{}")  # so that it is not in the cache
    save = transformers.BertTokenizer.save_pretrained
    other = transformers.BertTokenizer({"[UNK]": 0})
    monkeypatch.setattr(
        transformers.BertTokenizer, "save_pretrained", lambda _, folder: save(other, folder)
    )
    with pytest.raises(UserError, match="changes when transformers saves it"):
        load_tokenizer("odd")


def test_a_tokenizer_of_bytes_needs_no_vocabulary():
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    assert load_tokenizer("bytes").encode(["é"]) == [[0xC3 + 3, 0xA9 + 3]]


def test_the_settings_of_another_kind_are_no_tokenizer():
    Path("settings").mkdir()
    Path("settings/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert load_tokenizer("settings") is None


def save_with_named_templates(zoo, for_tools):
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.folder("llama"))
    tokenizer.chat_template = {"default": "{{ 'plain' }}", "tool_use": for_tools}
    tokenizer.save_pretrained("named")
    return tokenizer.chat_template


def test_an_edited_named_template_is_exported(zoo):
    for for_tools in ("{{ 'one' }}", "{{ 'two' }}"):
        templates = save_with_named_templates(zoo, for_tools)
        assert exported(load_tokenizer("named")).chat_template == templates


def test_a_given_template_replaces_all_named_ones(zoo):
    save_with_named_templates(zoo, "{{ 'one' }}")
    tokenizer = with_chat_template(load_tokenizer("named"), "{{ 3 }}")
    assert exported(tokenizer).chat_template == "{{ 3 }}"
