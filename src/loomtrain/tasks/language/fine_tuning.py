"""Reading for fine-tuning: rows of one or more conversations, in which only answers are learned."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loomtrain.config import Config
from loomtrain.data import Columns, Row, Rows, Source, Tokenizer
from loomtrain.data.chat.encoder import ChatSettings
from loomtrain.data.chat.exported_template import with_trained_template
from loomtrain.data.chat.reader import ChatReader
from loomtrain.data.chat.summary import ChatSummary, PromptForm
from loomtrain.data.token_cache import Tally, TokenCache
from loomtrain.errors import UserError
from loomtrain.resolve.architecture import Endings, ModelNeeds
from loomtrain.specs.families.architecture import Architecture
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading import row_inputs
from loomtrain.tasks.reading.options import Options, tokenizer_key
from loomtrain.tasks.reading.reader import FORMAT_NOT_PREPARED, Reader

_FORM_NAMES = {
    PromptForm.MESSAGES: "in the chat template's form",
    PromptForm.INSTRUCTION: "under ### Instruction headings",
    PromptForm.TEXT: "bare, with nothing between prompt and answer",
}


@dataclass(frozen=True)
class ChatOptions(Options):
    """Which of the `settings` were obeyed depends on the rows, so the cache tells that."""

    tokenizer_key: str | None
    settings: ChatSettings
    version: int = 8  # raise it when the same rows would be encoded differently


class FineTuningReader(Reader):
    """What the readers of supervised examples and of preference pairs share."""

    refusal_to_prepare = FORMAT_NOT_PREPARED
    rows_have_answers = True

    def __init__(
        self, config: Config, architecture: Architecture, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(config, architecture, tokenizer)
        self._settings = ChatSettings.of(config.data)
        # These are of all training sources.
        self._answer_ends: tuple[int, ...] | None = None
        self._rows_by_form: Counter[PromptForm] = Counter()
        self._has_string_prompts = False

    @abstractmethod
    def example_options(self) -> Options:
        """Return all that `examples` depends on."""

    @abstractmethod
    def examples(self, rows: Iterator[Row], chats: ChatReader, tally: Tally) -> Iterator[Columns]:
        """Encode the rows. An example with no answer is left out, and counted as `skipped`."""

    def row_input(self, row: Row) -> bytes | None:
        return row_inputs.prompt_in(row) or super().row_input(row)

    def read(self, sources: list[Source]) -> list[Rows]:
        return [self._read_source(source) for source in sources]

    def needs(self) -> ModelNeeds:
        return replace(super().needs(), endings=Endings.ANSWERS, answer_ends=self._answer_ends)

    def finish(self, train: Rows | None, validation: Rows | None) -> PreparedData:
        """Return the result, with a chat template that writes prompts as the training data does."""
        if self.tokenizer is None or not self._rows_by_form:
            return super().finish(train, validation)
        form = self._choose_exported_form()
        settings = self._settings
        tokenizer = with_trained_template(
            self.tokenizer, form, settings.always_add_bos, settings.variables
        )
        return replace(super().finish(train, validation), tokenizer=tokenizer)

    def _read_source(self, source: Source) -> TokenCache:
        def require_tokenizer() -> Tokenizer:
            return self.require_tokenizer(f"{source.location} holds text")

        def encode(rows: Iterator[Row], tally: Tally) -> Iterator[Columns]:
            chats = ChatReader(self.tokenizer, self._settings, tally.diagnostics, require_tokenizer)
            yield from self.examples(rows, chats, tally)
            tally.summary = chats.summary()

        chat_options = ChatOptions(tokenizer_key(self.tokenizer), self._settings)
        cache = self.encode(source, [chat_options, self.example_options()], encode)
        self._check(cache, source)
        if source.split == "train":
            summary = cache.summary(ChatSummary)
            self._answer_ends = (*summary.stop_tokens, *(self._answer_ends or ()))
            self._rows_by_form.update(summary.prompt_forms)
            self._has_string_prompts |= "data.prompt_form" in cache.diagnostics.used_keys
        return cache

    def _check(self, cache: TokenCache, source: Source) -> None:
        faults = cache.diagnostics.faults(source.location)
        if faults and not self.config.tolerates_data_mistakes:
            raise UserError("\n".join(str(fault) for fault in faults))
        if not len(cache):
            problem = (
                f"No example of {source.location} has an answer within its first {self.seq_length} "
                "tokens. Check its columns and roles, or raise data.seq_length."
            )
            hints = [notice.text for notice in cache.diagnostics.notices(source.location)]
            raise UserError("\n  ".join([problem, *hints]))
        if cache.stats.skipped:
            self.findings.tell(
                "no-answer",
                f"{cache.stats.skipped:,} examples of {source.location} have no answer to learn, "
                "and are skipped.",
            )

    def _choose_exported_form(self) -> PromptForm:
        """Return the commonest form of the training prompts, and tell the user of it."""
        prompted = dict(self._rows_by_form.most_common())
        prompted.pop(PromptForm.NONE, None)
        form = next(iter(prompted), PromptForm.NONE)

        if len(prompted) > 1:
            self._allow_mixed_forms(prompted)
        elif form in (PromptForm.INSTRUCTION, PromptForm.TEXT):
            self.findings.tell(
                "prompt-form",
                f"Prompts are {_FORM_NAMES[form]}. The exported model gets a chat template that "
                "writes them so.",
            )
        elif form is PromptForm.MESSAGES and self._has_string_prompts:
            self.findings.tell("prompt-form", f"Prompts are {_FORM_NAMES[form]}.")
        return form

    def _allow_mixed_forms(self, rows_by_form: dict[PromptForm, int]) -> None:
        """Refuse prompts in several forms, unless the user has asked for plain prompts."""
        counts = [f"{rows:,} {_FORM_NAMES[form]}" for form, rows in rows_by_form.items()]
        mix = (
            f"Of the training rows' prompts, there are {' and '.join(counts)}. "
            "A chat template can write only one form"
        )
        if not self._settings.plain:
            raise UserError(
                f"{mix}, so the model could not be served as it was trained. Give all prompts the "
                "same column, `instruction` or `prompt`, or set data.chat_template to put them all "
                "through one template."
            )
        self.findings.used_keys.add("data.prompt_form")
        self.findings.tell("mixed-prompt-forms", f"{mix}, and the exported one writes the first.")
