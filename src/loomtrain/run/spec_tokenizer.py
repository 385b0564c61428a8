"""What the user must know of how a run's tokenizer suits its model."""

from loomtrain.config import Config
from loomtrain.data import Tokenizer
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.tasks.prepared import Lengths
from loomtrain.utils.notice import Notice

# A vocabulary is often rounded up, and keeps some rows for later tokens.
_USUAL_SPARE_SHARE = 0.1
_USUAL_SPARE_ROWS = 128


def tokenizer_notices(
    config: Config, tokenizer: Tokenizer | None, architecture: Architecture, lengths: Lengths
) -> list[Notice]:
    """`tokenizer` is the one that the config names, before a task has set it up."""
    if tokenizer is None:
        return []
    notices = [
        _of_spare_rows(config, tokenizer, architecture),
        _of_longer_examples(config, tokenizer, lengths),
        _of_forced_class(tokenizer, architecture),
    ]
    return [notice for notice in notices if notice]


def _of_spare_rows(
    config: Config, tokenizer: Tokenizer, architecture: Architecture
) -> Notice | None:
    if config.model.pretrained or config.model.make_vocab_size_divisible_by:
        return None
    # A tokenizer that is trained on little text comes out smaller than was asked for.
    tokens = max(tokenizer.info.size, config.data.tokenizer.vocab_size or 0)
    spare_rows = architecture.vocab_size - tokens
    if spare_rows <= max(_USUAL_SPARE_SHARE * tokens, _USUAL_SPARE_ROWS):
        return None
    text = (
        f"The model has rows for {architecture.vocab_size:,} tokens, and its tokenizer has only "
        f"{tokens:,}. To leave out the rows that no text can use, set model.vocab_size={tokens}."
    )
    return Notice("spare-vocabulary", text)


def _of_longer_examples(config: Config, tokenizer: Tokenizer, lengths: Lengths) -> Notice | None:
    if lengths.is_given or lengths.examples is None or task_spec_of(config).head is Head.LM:
        return None
    stated_length = tokenizer.settings.get("model_max_length")
    if not stated_length or lengths.examples.longest <= stated_length:
        return None
    text = (
        f"The tokenizer's model_max_length is {stated_length:,}, but the model takes "
        f"{lengths.limit:,} tokens, and examples of up to {lengths.examples.longest:,} are read. "
        f"To cut them as the tokenizer would, set data.seq_length={stated_length}."
    )
    return Notice("tokenizer-length", text)


def _of_forced_class(tokenizer: Tokenizer, architecture: Architecture) -> Notice | None:
    forced_class = architecture.family.forced_tokenizer
    if forced_class in (None, tokenizer.settings.get("tokenizer_class")):
        return None
    text = (
        f"Warning: AutoTokenizer loads the tokenizer of any {architecture.model_type} model as a "
        f"{forced_class}, which this one is not, and then gives other tokens. Load the exported "
        "one with transformers.PreTrainedTokenizerFast.from_pretrained."
    )
    return Notice("tokenizer-class", text)
