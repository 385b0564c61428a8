"""The `data` section."""

from dataclasses import dataclass
from typing import Any, Literal

from loomtrain.config.conditions import ForTasks, When, With, Without
from loomtrain.config.schema.declare import required, section, setting

_MEGATRON_DATA = With("data.data_prefix")
_ROWS = Without("data.data_prefix")  # data that comes in rows, as all but Megatron's does


@dataclass(frozen=True)
class Tokenizer:
    type: str | None = setting(
        None,
        "A Hub name, a folder or a SentencePiece `.model`. Null: that of `model.pretrained`.",
        Without("data.tokenizer.vocab_file"),
        path="if present",
    )
    vocab_file: str | None = setting(
        None, "The vocabulary file of a GPT-2 BPE tokenizer.", When.ALWAYS, path="always"
    )
    merge_file: str | None = setting(
        None,
        "The merges file of that tokenizer.",
        With("data.tokenizer.vocab_file"),
        path="always",
    )
    vocab_size: int | None = setting(
        None,
        "With no other tokenizer, train a SentencePiece model of this size on the training text.",
        Without("data.tokenizer.type"),
        Without("data.tokenizer.vocab_file"),
        Without("model.pretrained"),
        _ROWS,
        When.DATA_USES_IT,
        least=300,
        most=10**8,
    )
    truncation_side: Literal["left", "right"] | None = setting(
        None,
        "The end at which a labelled text that is too long is cut. Null: as the tokenizer says.",
        When.ALWAYS,
    )


@dataclass(frozen=True)
class WeightedSource:
    """An entry of the list in `data.train_dir`."""

    path: str = required(path="always")
    weight: float = required(above=0)


@dataclass(frozen=True)
class Data:
    train_dir: str | tuple[WeightedSource, ...] | None = setting(
        None,
        "A file, a glob, a folder, or `hub:NAME[:SUBSET]:SPLIT`. "
        "In a list, weights are shares of the examples drawn.",
        When.ALWAYS,
        path="always",
    )
    val_dir: str | dict[str, str] | None = setting(
        None,
        "The validation data: one source, or a mapping of names to sources.",
        When.VALIDATION_ON,
        path="always",
        free=True,
    )
    val_fraction: float = setting(
        0.0,
        "With no `val_dir`, the fraction of data to hold out.",
        Without("data.val_dir"),
        _ROWS,
        When.DATA_USES_IT,
        least=0,
        below=1,
    )
    score_trained_rows: bool = setting(
        False,
        "Also score the validation rows that the model is or was trained on.",
        When.VALIDATING,
        When.DATA_USES_IT,
        free=True,
        kept=True,
    )
    global_batch_size: int = setting(
        8, "Examples in an optimizer step.", When.ALWAYS, least=1, most=10**9
    )
    micro_batch_size: int | Literal["auto"] = setting(
        1,
        "Examples in a forward pass. `auto`: as many as fit in 4,096 tokens and in memory.",
        When.ALWAYS,
        least=1,
        most=10**9,
        free=True,
        chosen="`auto`",
        kept=True,
    )
    seq_length: int | None = setting(
        None,
        "Tokens in a block of text, or at most in an example. "
        "Null: blocks of up to 2,048, and whole examples.",
        When.ALWAYS,
        least=2,
    )
    split_long_rows: bool = setting(
        True,
        "Divide a row of tags or of tokens that is too long, and lose none of it.",
        _ROWS,
        When.DATA_USES_IT,
    )
    spaces_begin_words: bool = setting(
        True,
        "A token that is only the space before a word gets that word's tag, as in `transformers`.",
        _ROWS,
        When.DATA_USES_IT,
    )
    shuffle: bool = setting(True, "Shuffle the examples in each epoch.", When.ALWAYS)
    dev_choose_samples: int | None = setting(
        None, "Use only this many first rows of each split.", _ROWS, When.DATA_USES_IT, least=1
    )
    text_column: str = setting("text", "The column of texts.", _ROWS, When.DATA_USES_IT)
    text_pair_column: str | None = setting(
        None, "The column of second texts, to classify pairs.", _ROWS, When.DATA_USES_IT
    )
    label_column: str | tuple[str, ...] = setting(
        "label",
        "The column of classes, tags or scores. Several, for `multi_label` and `regression`.",
        _ROWS,
        When.DATA_USES_IT,
    )
    label_names: tuple[str, ...] | dict[str, str] | None = setting(
        None, "Names for numbered classes: in order from 0, or by number.", _ROWS, When.DATA_USES_IT
    )
    merge_numeric_labels: bool | None = setting(
        None,
        "Whether labels such as 250 and 250.0 are one class. Null: yes, unless one file has both.",
        _ROWS,
        When.DATA_USES_IT,
    )
    head_ignores_case: bool = setting(
        True,
        "Keep a pretrained head whose classes differ from the labels only in letter case.",
        _ROWS,
        When.DATA_USES_IT,
    )
    read_numpy_lists: bool = setting(
        True,
        "Read cells such as `[np.int64(1)]` and `set()` as lists, and refuse a list with a gap.",
        _ROWS,
        When.DATA_USES_IT,
    )
    label_delimiter: str | None = setting(
        None,
        "What separates the labels in a `multi_label` cell. Null: a comma, a semicolon or a bar.",
        _ROWS,
        When.DATA_USES_IT,
    )
    class_weights: Literal["balanced"] | tuple[float, ...] | dict[str, float] | None = setting(
        None,
        "Each class's weight in the loss, in order or by name. "
        "`balanced`: inverse to its frequency.",
        _ROWS,
        When.DATA_USES_IT,
        least=0,
    )
    decimal_mark: Literal["point", "comma", "either"] | None = setting(
        None,
        "What precedes a target's decimals. The other mark then separates thousands, but not with "
        "`either`. Null: as the file's numbers show.",
        _ROWS,
        When.DATA_USES_IT,
    )
    scale_targets: bool = setting(
        True,
        "A new regression head learns standardized targets. Scores and the export keep your units.",
        ForTasks(("regression",)),
    )
    column_names: tuple[str, ...] | None = setting(
        None, "The columns of a delimited file that has no header.", _ROWS, When.DATA_USES_IT
    )
    delimiter: str | None = setting(
        None,
        "What separates columns. Null: detect a comma, semicolon, tab or bar.",
        _ROWS,
        When.DATA_USES_IT,
    )
    quoting: bool | None = setting(
        None,
        "Whether quotes enclose fields, as a spreadsheet writes them. "
        "Null: only in `.csv` and `.tsv`.",
        _ROWS,
        When.DATA_USES_IT,
    )
    mask_probability: float = setting(
        0.15,
        "The share of tokens that masked LM predicts.",
        ForTasks(("masked_lm",)),
        above=0,
        below=1,
    )
    prompt_form: Literal["auto", "plain"] = setting(
        "auto",
        "`auto` sends instructions and text prompts through the chat template, if there is one. "
        "`plain` never does.",
        _ROWS,
        When.DATA_USES_IT,
    )
    chat_template: str | None = setting(
        None,
        "A Jinja template, or its file, in place of the tokenizer's.",
        _ROWS,
        When.DATA_USES_IT,
        path="if present",
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Variables for the template, such as `enable_thinking`.", _ROWS, When.DATA_USES_IT
    )
    always_add_bos: bool = setting(
        False,
        "Start a fine-tuning text with BOS even if the tokenizer adds none. True in NxDT's files.",
        _ROWS,
        When.DATA_USES_IT,
        free=True,  # the digest of the tokens tells a resume if it has changed them
    )
    split_special_tokens: bool = setting(
        False,
        "Tokenize control tokens in the data, such as `</s>`, as plain text.",
        _ROWS,
        When.DATA_USES_IT,
    )
    data_prefix: tuple[float | str, ...] | None = setting(
        None,
        "Megatron data: alternating weights and `.bin`/`.idx` prefixes.",
        When.ALWAYS,
        path="always",
        above=0,
    )
    splits_string: str = setting(
        "969,30,1", "Megatron data: the train, validation and test shares.", _MEGATRON_DATA
    )
    eod_mask_loss: bool = setting(
        False,
        "Megatron data: no loss on an end-of-document input token.",
        _MEGATRON_DATA,
        When.DATA_USES_IT,
    )
    reset_position_ids: bool = setting(
        False,
        "Megatron data: positions restart with each document.",
        _MEGATRON_DATA,
        When.DATA_USES_IT,
    )
    reset_attention_mask: bool = setting(
        False, "The documents in a block of text do not attend to each other.", When.DATA_USES_IT
    )
    no_seqlen_plus_one_input_tokens: bool = setting(
        False, "Megatron data: a window's last token has no target.", _MEGATRON_DATA
    )
    tokenizer: Tokenizer = section(Tokenizer)
