"""Generated text. A prompt gets the tokens that it would have had in training."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loomtrain.data import Row, Tokenizer
from loomtrain.data.chat import ChatEncoder
from loomtrain.data.chat_notes import Notes
from loomtrain.data.chat_rows import Fields, text_prompt
from loomtrain.data.conversation import MESSAGE_COLUMNS, conversation_of, is_conversational, prompt_messages
from loomtrain.errors import UserError
from loomtrain.inference.base import Answer, Example, Predictor
from loomtrain.inference.request import Request


class Generation(Predictor):
    auto_class = "AutoModelForCausalLM"
    batch_tokens = 8192
    batches_in_chunk = 2

    def __init__(self, request: Request, model: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__(request, model, tokenizer)
        self.options, settings = request.options, model.generation_config
        self.stops = np.ravel([] if settings.eos_token_id is None else settings.eos_token_id).tolist()
        self.pad = self.stops[0] if self.stops else 0
        self.notes = Notes({"corrections": []})
        # Such settings would count the padding among a prompt's tokens.
        self.sees_padding = (
            settings.repetition_penalty not in (None, 1) or settings.no_repeat_ngram_size or settings.min_length
        )

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.notes, {}, self.data.always_add_bos, self.data.split_special_tokens)

    def example(self, row: Row) -> Example:
        self.notes.start_row(row.where)
        tokens = self._prompt(row)
        if len(tokens) >= self.positions:
            raise UserError(
                f"{row.where} has {len(tokens):,} tokens, and the model takes {self.positions:,}. Shorten it."
            )
        return Example(tokens)

    def _prompt(self, row: Row) -> list[int]:
        data, form = self.data, self.options.prompt_form
        named = [data.text_column] * (data.text_column != "text")
        column = row.column(*named, *MESSAGE_COLUMNS, "instruction", "prompt", "question", "input", "text")
        if column is None:
            row.text(data.text_column, "data.text_column")  # which raises
        assert column
        has_template = bool(self.tokenizer.hf.chat_template)
        if (
            form is None
            and has_template
            and (column == row.column("instruction", "question") or isinstance(self.request.data, list))
        ):
            form = "messages"
        if (
            form == "instruction"
            and isinstance(row.values[column], str)
            and column != row.column("question", *MESSAGE_COLUMNS)
        ):
            others = {name: value for name, value in row.values.items() if name != column}
            row, column = replace(row, values=others | {"instruction": row.values[column]}), "instruction"
        fields = Fields(row, self.notes, self.encoder.screen)
        if form == "messages" or column == row.column(*MESSAGE_COLUMNS) or is_conversational(fields, column):
            return self._conversation(fields, column)
        segments = text_prompt(fields, column, self.encoder.eos_text, learns_history=False)
        return self.encoder.from_texts(segments).tokens.tolist()

    def _conversation(self, fields: Fields, column: str) -> list[int]:
        """A last message of the assistant's is the row's own answer, and the model is asked for one in its place."""
        messages, hf = prompt_messages(fields, column), self.tokenizer.hf
        if not hf.chat_template:
            raise UserError(
                f"{fields.where} is a conversation, and the model has no chat template. Set data.chat_template."
            )
        asked = conversation_of(fields, messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages)
        variables = (self.data.chat_template_kwargs or {}) | asked.variables
        try:
            text = hf.apply_chat_template(asked.messages, tokenize=False, add_generation_prompt=True, **variables)
        except Exception as error:  # a template raises whatever it likes
            raise UserError(f"{fields.where} does not suit the chat template: {error}") from error
        encoder = copy(self.encoder)
        encoder.before = []  # the template writes its own
        return encoder.from_texts([(text, False)]).tokens.tolist()

    def _room(self, length: int) -> int:
        """Rotary positions go on past the trained length. A table of positions ends."""
        most = self.options.max_new_tokens
        return most if getattr(self.model.config, "rope_parameters", None) else min(most, self.positions - length)

    def rows_in_batch(self, longest: int) -> int:
        alone = self.sees_padding or self._room(longest) < self.options.max_new_tokens
        return 1 if alone else super().rows_in_batch(longest)

    def answers(self, examples: list[Example]) -> list[Answer]:
        inputs, heat = self.inputs(examples, left=True), self.options.temperature
        length = inputs["input_ids"].shape[1]
        settings = {"do_sample": heat > 0, "max_new_tokens": self._room(length), "pad_token_id": self.pad}
        settings |= {"num_return_sequences": 1} | ({"temperature": heat} if heat else {})
        answers = []
        for tokens in self.model.generate(**inputs, **settings)[:, length:].tolist():
            end = next((position for position, token in enumerate(tokens) if token in self.stops), None)
            self.counts["reached --max-new-tokens before their end"] += end is None
            answers.append({"prediction": self.tokenizer.hf.decode(tokens[:end], skip_special_tokens=True)})
        return answers
