"""The model that a config describes, before its data and its weights have had their say."""

from dataclasses import dataclass

from loomtrain.config import Config
from loomtrain.data import Tokenizer
from loomtrain.interop.hf.generation import (
    GenerationSettings,
    read_generation_config,
    settings_in_config,
)
from loomtrain.interop.hf.replaced_values import replaced_values
from loomtrain.resolve.architecture import (
    ModelNeeds,
    PretrainedFacts,
    generates_text,
    resolve_architecture,
)
from loomtrain.resolve.model import architecture_of, is_hugging_face
from loomtrain.resolve.sources import pretrained_of
from loomtrain.resolve.stop_tokens import SpecialTokens
from loomtrain.run.spec_task import create_reader
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.keys import exported
from loomtrain.tasks.reading.reader import Reader
from loomtrain.tasks.reading.sources import tokenizer_of
from loomtrain.utils.hub import ModelSource, model_file, read_json
from loomtrain.utils.notice import Notice


@dataclass(frozen=True)
class ConfiguredModel:
    """A config's architecture and tokenizer. Every `RunSpec` is made from one of these."""

    config: Config
    architecture: Architecture
    tokenizer: Tokenizer | None
    generation_file: GenerationSettings | None  # the base's generation_config.json

    @classmethod
    def load(cls, config: Config) -> "ConfiguredModel":
        """Fetch the model's small files, and load or train its tokenizer."""
        tokenizer = tokenizer_of(config)
        architecture = architecture_of(config, tokenizer.info.size if tokenizer else None)
        base = base_of(config)
        generation_file = None
        if base and generates_text(config, architecture):
            generation_file = read_generation_config(base)
        return cls(config, architecture, tokenizer, generation_file)

    @classmethod
    def without_tokenizer(cls, config: Config) -> "ConfiguredModel":
        """Describe the model from its config.json alone."""
        return cls(config, architecture_of(config), None, None)

    def resolve(self, needs: ModelNeeds, has_own_head: bool = False) -> Architecture:
        """Return the architecture that meets the data's needs."""
        special_tokens = None
        if self.tokenizer:
            info = self.tokenizer.info
            special_tokens = SpecialTokens(info.bos, info.eos, frozenset(info.special_ids))
        base_stops = (self.generation_file or {}).get("eos_token_id")
        pretrained = PretrainedFacts(base_stops, has_own_head)
        return resolve_architecture(
            self.config, self.architecture, special_tokens, needs, pretrained
        )

    def create_reader(self) -> Reader:
        return create_reader(self.config, self.resolve(ModelNeeds()), self.tokenizer)

    def base_generation(self) -> GenerationSettings:
        """Return the settings with which the model generates before it is trained."""
        if self.generation_file is not None:
            return self.generation_file
        return settings_in_config(self.resolve(ModelNeeds()))

    def notices(self) -> list[Notice]:
        """Tell of odd keys in config.json, and of a base's values that a setting replaces."""
        notices = list(self.architecture.notices)
        base = base_of(self.config)
        if base:
            changes = replaced_values(base_architecture(base), self.architecture)
            notices += [Notice("replaced-value", f"{change}.") for change in changes]
        return notices

    def problem_type_notices(self, trained: Architecture) -> list[Notice]:
        """Tell the user if the model was a classifier of another kind than the run makes of it."""
        before = self.architecture.hf.get("problem_type")
        now = exported(trained.hf, trained.family).get("problem_type")
        if before is None or before == (now or "single_label_classification"):
            return []
        text = (
            f"The model's problem_type is {before}, and this run's task differs. "
            "Set `task` to keep it."
        )
        return [Notice("other-problem-type", text)]


def base_of(config: Config) -> ModelSource | None:
    """Return `model.pretrained` if it is a Hugging Face model, and not NxDT's bare weights."""
    return pretrained_of(config) if is_hugging_face(config.model.pretrained) else None


def base_architecture(base: ModelSource) -> Architecture:
    """Return a pretrained model's architecture as its own config.json has it."""
    path = model_file(base, "config.json")
    assert path is not None  # the run's architecture was read from it
    return Architecture(read_json(path), checked=False)
