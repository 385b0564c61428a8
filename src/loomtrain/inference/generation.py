"""Generated text: the model's likeliest tokens or a sample of them, exactly as it wrote them."""

from functools import cached_property
from itertools import takewhile
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from loomtrain.data import Row, Tokenizer
from loomtrain.data.chat.prompts import INPUT_COLUMNS, PromptReader
from loomtrain.data.diagnostics import Finding
from loomtrain.data.token_cache import Tally
from loomtrain.errors import UserError
from loomtrain.inference.base import Predictor, has_nothing_in, refuse_nan
from loomtrain.inference.request import Request
from loomtrain.inference.results import Answer
from loomtrain.resolve.stop_tokens import listed
from loomtrain.tasks.decoding import answer_to
from loomtrain.tasks.inputs.base import Input

_CUT_SHORT = Finding("cut-short", "{row} reached --max-new-tokens before its end.")
# Of a folder's generation_config.json, only these count, and only when sampling.
_CUT_OFFS = ("top_k", "top_p", "min_p")
# With any other value than these, such a setting changes the likeliest text in `transformers`.
_NEUTRAL = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "stop_strings": None,
}


class _NanCheck(LogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        refuse_nan(scores.isnan())
        return scores


class Generation(Predictor):
    auto_class = "AutoModelForCausalLM"
    batch_tokens = 8192
    batches_in_chunk = 2

    def __init__(self, request: Request, model: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__(request, model, tokenizer)
        self.options = request.options
        self._folder_settings: dict[str, Any] = model.generation_config.to_dict()
        self.stop_tokens = listed(self._folder_settings["eos_token_id"])
        self.pad_id = self.stop_tokens[0] if self.stop_tokens else 0
        # `generate` would fill in whatever it is not told from the model's own settings.
        model.generation_config = GenerationConfig(
            eos_token_id=self.stop_tokens or None, pad_token_id=self.pad_id, **self._sampling()
        )

    @cached_property
    def _prompts(self) -> PromptReader:
        is_typed_in = isinstance(self.request.data, list)  # as from --text
        return PromptReader(self.tokenizer, self.data, self.options.prompt_form, is_typed_in)

    def notices(self) -> list[str]:
        settings = self._folder_settings
        unused = [key for key in _NEUTRAL if settings.get(key) not in (None, [], _NEUTRAL[key])]
        notices = []
        if unused:
            notices.append(
                f"The model's generation_config.json sets {', '.join(unused)}. That is not applied "
                "here, so `transformers` or a server may answer otherwise."
            )
        cut_offs = [f"{key}={value}" for key, value in self._sampling().items() if key in _CUT_OFFS]
        if cut_offs:
            notices.append(f"Sampling with the model's own {', '.join(cut_offs)}.")
        return notices

    def is_empty(self, row: Row) -> bool:
        return has_nothing_in(row, [self.data.text_column, *INPUT_COLUMNS])

    def encode(self, rows: list[Row], tally: Tally) -> list[Input]:
        prompts = []
        for row in rows:
            tokens = self._prompts.tokens(row, tally.diagnostics)
            if len(tokens) >= self.positions:
                raise UserError(
                    f"{row.location} has {len(tokens):,} tokens, and the model takes "
                    f"{self.positions:,}. Shorten it."
                )
            prompts.append(Input(tokens))
        return prompts

    def rows_in_batch(self, longest: int) -> int:
        would_cut_others_short = self._most_new_tokens(longest) < self.options.max_new_tokens
        may_change_rope = longest + self.options.max_new_tokens > self.rope_changes_after
        return 1 if would_cut_others_short or may_change_rope else super().rows_in_batch(longest)

    def answers(self, rows: list[Row], inputs: list[Input], tally: Tally) -> list[Answer]:
        arguments = self.arguments(inputs, pad_left=True)
        prompt_length = arguments["input_ids"].shape[1]
        most = self._most_new_tokens(prompt_length)
        checks = LogitsProcessorList([_NanCheck()])
        generated = self.model.generate(**arguments, max_new_tokens=most, logits_processor=checks)
        new_tokens = generated[:, prompt_length:].tolist()

        answers = []
        for row, prompt, tokens in zip(rows, inputs, new_tokens, strict=True):
            written = list(takewhile(lambda token: token not in self.stop_tokens, tokens))
            if len(written) == len(tokens):
                tally.diagnostics.report(_CUT_SHORT, row.location)
            answers.append({"prediction": answer_to(self.tokenizer, prompt.tokens, written)})
        return answers

    def _sampling(self) -> dict[str, Any]:
        if self.options.temperature == 0:
            return {}
        settings = {"do_sample": True, "temperature": float(self.options.temperature)}
        for key in _CUT_OFFS:
            if self._folder_settings.get(key) is not None:
                settings[key] = self._folder_settings[key]
        return settings

    def _most_new_tokens(self, prompt_length: int) -> int:
        # Rotary positions go on past the trained length. A table of positions ends.
        if getattr(self.model.config, "rope_parameters", None):
            return self.options.max_new_tokens
        return min(self.options.max_new_tokens, self.positions - prompt_length)
