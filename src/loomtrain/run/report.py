"""report.html: a run, or the runs of a sweep, on one page that needs no other file or script."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from datetime import timedelta
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from loomtrain.config.run_settings import to_yaml
from loomtrain.errors import short_list
from loomtrain.run.charts import HEIGHT, WIDTH, Chart, Marker, lay_out
from loomtrain.run.curves import run_curves, score_keys, sweep_curves
from loomtrain.run.directory import RunDirectory
from loomtrain.run.records import Restart
from loomtrain.run.score_tables import score_tables
from loomtrain.run.section import Section, Table
from loomtrain.run.summary import Summary
from loomtrain.utils.console import printable
from loomtrain.utils.fencing import Fence
from loomtrain.utils.files import atomic_write

logger = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
# A page begins with this. A file that does not is the user's, and is never replaced.
_SIGNATURE = (
    '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8">'
    '<meta name="generator" content="loomtrain">'
)
_RESTART_HEADER = ["when", "layout", "from step", "steps lost", "seconds lost"]
_GREY = "#888"
_GREEN = "#18863b"


@dataclass(frozen=True)
class Page:
    """What the template shows, from top to bottom."""

    title: str
    facts: dict[str, str] = field(default_factory=dict)  # of a run
    comparison: Table = field(default_factory=list)  # of a sweep's runs
    charts: list[Chart] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    config: str = ""


def write_run_report(directory: RunDirectory, summary: Summary) -> None:
    def make_page() -> Page:
        restarts = directory.restarts()
        tables = score_tables(summary.class_scores, summary.confusion)
        scores = tables.sections(summary.step_of_model)
        return Page(
            title="/".join(directory.path.parts[-2:]),
            facts=_facts(summary),
            charts=lay_out(run_curves(directory.records()), _markers(summary, restarts)),
            sections=[*scores, *_worst_sections(summary), *_restart_sections(restarts)],
            config=to_yaml(directory.config, with_arguments=False),
        )

    _write(directory.path, make_page, directory.fence)


def write_sweep_report(
    folder: Path, title: str, comparison: Table, runs: Mapping[str, RunDirectory]
) -> None:
    def make_page() -> Page:
        records = {name: directory.records() for name, directory in runs.items()}
        charts = lay_out(sweep_curves(records), markers=[])
        return Page(title, comparison=comparison, charts=charts)

    _write(folder, make_page, Fence())


def render(page: Page) -> str:
    environment = Environment(
        autoescape=True,
        finalize=_without_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return f"{_SIGNATURE}\n{template.render(page=page, width=WIDTH, height=HEIGHT)}\n"


def shown(value: object) -> str:
    """Format a figure for a table."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)


def _write(folder: Path, make_page: Callable[[], Page], fence: Fence) -> None:
    """Write the page. Any failure is only a warning, since the run's results are safe by now."""
    path = folder / "report.html"
    try:
        if path.exists() and not path.read_bytes().startswith(_SIGNATURE.encode()):
            raise FileExistsError("A file of that name is there, and it is not loomtrain's.")
        html = render(make_page())
        fence.exit_if_replaced()
        atomic_write(path, html)
    except Exception as error:
        logger.info(f"Warning: {path} was not written. {type(error).__name__}: {error}")
    else:
        logger.info(f"The report is {path}")


def _without_control_characters(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)  # a macro gives Markup
    return printable(str(value)) if is_text else value


def _facts(summary: Summary) -> dict[str, str]:
    status = "stopped early" if summary.stopped_early else summary.status
    facts = {"status": f"{status} at step {summary.global_step:,}"}
    if summary.parameters is not None:
        origin = summary.base_model or "new weights"
        facts["model"] = f"{origin} ({summary.model_type}, {summary.parameters:,} parameters)"
    if summary.train_data:
        facts["training data"] = short_list(summary.train_data)
    if summary.validation_data:
        facts["validation data"] = short_list(summary.validation_data)
    if summary.seconds is not None:
        facts["time taken"] = str(timedelta(seconds=round(summary.seconds)))
    if summary.best_step is not None:
        score = shown(summary.best_score)
        facts["best step"] = f"{summary.best_step:,}, with {summary.monitor} {score}"
    if summary.exported_step is not None:
        facts["exported model"] = f"step {summary.exported_step:,}"
    scores = [f"{key} {shown(summary.metrics[key])}" for key in score_keys([summary.metrics])]
    if scores:
        facts["last validation"] = ", ".join(scores)
    if summary.layout:
        facts["ran on"] = f"{summary.device} in {summary.precision}, {_ranks(summary.layout)}"
    if summary.error is not None:
        facts["error"] = summary.error
    return facts


def _ranks(layout: dict[str, int]) -> str:
    """Describe a layout by the kinds of parallelism that it uses."""
    used = [f"{name.upper()} {size}" for name, size in layout.items() if size > 1]
    if not used:
        return "on one rank"
    return "with " + ", ".join(used).replace("VIRTUAL_PP", "virtual PP")


def _markers(summary: Summary, restarts: list[Restart]) -> list[Marker]:
    markers = []
    if restarts:
        markers.append(Marker("restart", _GREY, [restart.step for restart in restarts]))
    if summary.best_step is not None:
        markers.append(Marker("best step", _GREEN, [summary.best_step]))
    return markers


def _worst_sections(summary: Summary) -> list[Section]:
    examples = summary.worst_examples
    if not examples:
        return []
    columns = {
        "loss": ["not finite" if row.loss is None else shown(row.loss) for row in examples],
        "set": [row.set_name or "" for row in examples],
        "label": [row.label or "" for row in examples],
        "prediction": [row.prediction or "" for row in examples],
        "text": [row.text for row in examples],
    }
    filled = [[name, *cells] for name, cells in columns.items() if any(cells)]
    table = [list(row) for row in zip(*filled, strict=True)]
    title = f"The worst validation examples at step {summary.step_of_model:,}"
    return [Section(title, table, holds_texts=True)]


def _restart_sections(restarts: list[Restart]) -> list[Section]:
    if not restarts:
        return []
    rows = [_RESTART_HEADER]
    for restart in restarts:
        rows.append([str(value) for value in astuple(restart)])
    return [Section("Restarts", rows)]
