"""A run's spec without its rows and its weights, for the commands that only need its shapes.

It is made by the same functions as a real one. Local data is read only where it decides a shape.
Neither data nor weights are fetched from the Hub.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loomtrain.config import Config
from loomtrain.data import Source
from loomtrain.engine.spec import RunSpec
from loomtrain.errors import UserError
from loomtrain.resolve.lengths import given_seq_length
from loomtrain.resolve.validate_data import data_problems
from loomtrain.run.spec import assemble_spec, with_adapter
from loomtrain.run.spec_model import ConfiguredModel, base_of
from loomtrain.run.spec_weights import find_initial_weights
from loomtrain.specs import named_data
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.prepare import prepare_data
from loomtrain.tasks.reading.reader import Reader
from loomtrain.tasks.reading.sources import training_sources, validation_sources
from loomtrain.utils.notice import Notice


def declare_run_spec(config: Config) -> RunSpec:
    """Return the spec that training would have, with notices of only what had to be assumed."""
    configured = _configure(config)
    reader = configured.create_reader()
    sources = _sources_of(config)
    local_sources = _readable_here(config, sources)

    if local_sources and local_sources == sources and _all_data_matters(reader):
        # An error, such as a tokenizer that is out of reach, leaves the shapes to be assumed.
        with suppress(UserError):
            return _from_all_data(config)

    deciding = reader.sources_for_shapes(local_sources)
    if deciding:
        configured = ConfiguredModel.load(config)
        reader = configured.create_reader()
        reader.read(deciding)
    reader.assume_shapes([source for source in local_sources if source not in deciding])
    spec = _without_rows_or_weights(configured, reader, reader.finish(None, None))
    return replace(spec, notices=tuple(_assumptions(spec, configured, reader)))


def spec_without_data(config: Config) -> RunSpec:
    """Return the spec of a model and its tokenizer alone, with notices of the model's config."""
    configured = ConfiguredModel.load(config)
    reader = configured.create_reader()
    spec = assemble_spec(configured, reader, reader.finish(None, None))
    return replace(with_adapter(spec, configured), notices=tuple(configured.notices()))


def _configure(config: Config) -> ConfiguredModel:
    """Load the tokenizer only if the vocabulary may depend on it, and if it is within reach."""
    if _sizes_vocabulary_by_tokenizer(config) or config.model.pretrained:
        with suppress(UserError):
            return ConfiguredModel.load(config)
    return ConfiguredModel.without_tokenizer(config)


def _sizes_vocabulary_by_tokenizer(config: Config) -> bool:
    return bool(config.model.make_vocab_size_divisible_by) and not config.model.vocab_size


def _sources_of(config: Config) -> list[Source]:
    sources = training_sources(config)
    if config.trainer.limit_val_batches:
        sources += validation_sources(config)
    return sources


def _readable_here(config: Config, sources: list[Source]) -> list[Source]:
    """Return the sources that need no download, or none if the first training source does."""
    if not config.data.train_dir or any(data_problems(config)):
        return []
    local_sources = [source for source in sources if not source.location.startswith(named_data.HUB)]
    return local_sources if sources[0] in local_sources else []


def _all_data_matters(reader: Reader) -> bool:
    """Tell whether any one row could change a shape, or which modules LoRA trains whole."""
    config = reader.config
    if reader.vocabulary.may_grow:
        return True
    adapts_base = bool(config.model_alignment_strategy.peft and base_of(config))
    if reader.cuts_blocks:
        # A large corpus need not be tokenized to know the size of its blocks. Only a tokenizer
        # other than the base's own can put tokens in it that the base never learned.
        return adapts_base and bool(config.data.tokenizer.type)
    return adapts_base or not given_seq_length(config)


def _from_all_data(config: Config) -> RunSpec:
    configured = ConfiguredModel.load(config)
    reader = configured.create_reader()
    spec = _without_rows_or_weights(configured, reader, prepare_data(reader))
    return replace(spec, notices=())


def _without_rows_or_weights(
    configured: ConfiguredModel, reader: Reader, data: PreparedData
) -> RunSpec:
    data = replace(data, train=None, validation=None, named_validation={})
    spec = None
    if _adapts_local_weights(configured.config):
        with suppress(UserError):  # the folder may hold only a config.json
            weights = find_initial_weights(configured.config, configured.architecture)
            spec = assemble_spec(configured, reader, data, weights)
    if spec is None:
        spec = assemble_spec(configured, reader, data)
    return replace(with_adapter(spec, configured), pretrained=None)


def _adapts_local_weights(config: Config) -> bool:
    """Tell whether LoRA starts from files on this disk, which show the modules that they lack."""
    base = base_of(config)
    if base is None or config.exp_manager.resume_from_checkpoint:
        return False
    return bool(config.model_alignment_strategy.peft) and isinstance(base, Path)


def _assumptions(spec: RunSpec, configured: ConfiguredModel, reader: Reader) -> list[Notice]:
    notices = []
    vocab_size = spec.architecture.vocab_size
    if configured.tokenizer is None and _sizes_vocabulary_by_tokenizer(spec.config):
        text = (
            f"Without the tokenizer, a vocabulary of {vocab_size:,} is assumed. "
            "Set model.vocab_size to change it."
        )
        notices.append(Notice("vocabulary-assumed", text))
    elif reader.vocabulary.may_grow:
        text = (
            f"The data was not read, so a vocabulary of {vocab_size:,} is assumed. Training adds "
            "rows if the data uses the tokenizer's added tokens. Set model.vocab_size, here and in "
            "training, to fix its size."
        )
        notices.append(Notice("vocabulary-assumed", text))
    if spec.data.lengths.is_assumed:
        text = (
            f"The data was not read, so examples are assumed to have {spec.fitted_length:,} "
            "tokens. Set data.seq_length, here and in training, to fix their length."
        )
        notices.append(Notice("length-assumed", text))
    return notices
