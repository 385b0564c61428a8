"""`predict`: a model's answer for each row of a file or a list."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loomtrain.utils import console

Data = str | list[Any]  # a name as data.val_dir takes it, or the rows themselves


@dataclass(frozen=True)
class Generation:
    """What the user has said about generating text. None leaves a choice to the predictor."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    prompt_form: str | None = None


def predict(
    source: str, data: Data, overrides: Sequence[str], generation: Generation
) -> list[dict[str, Any]]:
    """Return the rows, each with its prediction."""
    return list(_predictions(source, data, overrides, generation, for_table=False))


def predict_to_file(
    source: str, data: Data, out: Path, overrides: Sequence[str], generation: Generation
) -> Path:
    """Write the rows with their predictions, and return the file that has them."""
    from loomtrain.inference.output import is_table, require_new_file, write_rows

    rows = _predictions(source, data, overrides, generation, for_table=is_table(out))
    require_new_file(out)
    with closing(rows):
        written = write_rows(out, rows)

    message = f"The predictions are in {written}"
    if written != out:
        message = f"Something else has made {out} meanwhile. {message}"
    console.say(message)
    return written


def _predictions(
    source: str, data: Data, overrides: Sequence[str], generation: Generation, for_table: bool
) -> Generator[dict[str, Any], None, None]:
    from loomtrain.inference.request import Options
    from loomtrain.inference.stream import predictions

    given = {name: value for name, value in asdict(generation).items() if value is not None}
    return predictions(source, data, overrides, Options(**given), for_table)
