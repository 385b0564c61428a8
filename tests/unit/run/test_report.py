"""report.html, as a browser would parse it."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from helpers.html_page import HtmlPage

from loomtrain import load_config
from loomtrain.run import charts
from loomtrain.run.directory import RunDirectory
from loomtrain.run.report import write_run_report
from loomtrain.run.summary import Summary, WorstExample

REPORT = Path("run/report.html")
FINISHED = Summary("finished", 4)


@pytest.fixture
def directory():
    Path("run").mkdir()
    return RunDirectory(load_config(overrides=["exp_manager.explicit_log_dir=run"]))


def log_learning_rates(values):
    lines = [json.dumps({"global_step": step, "lr": value}) for step, value in enumerate(values, 1)]
    Path("run/metrics.jsonl").write_text("\n".join(lines))


def test_a_curve_spans_the_plot_from_its_lowest_value_to_its_highest(directory):
    log_learning_rates([1.0, 3.0, 2.0, 5.0])
    write_run_report(directory, FINISHED)
    [points] = HtmlPage(REPORT).polylines
    width = charts.RIGHT - charts.LEFT
    height = charts.BOTTOM - charts.TOP
    assert [(x - charts.LEFT) / width for x, _ in points] == [0.25, 0.5, 0.75, 1]
    assert [(charts.BOTTOM - y) / height for _, y in points] == [0, 0.5, 0.25, 1]


@pytest.mark.parametrize(
    "values",
    [[0.0], [3e-4] * 3, [-2.0] * 3, [1e-30, 2e-30], [-1e38, 1e38], [1, None, 2], range(100_000)],
)
def test_any_curve_is_drawn_within_its_chart_on_a_small_page(directory, values):
    log_learning_rates(values)
    write_run_report(directory, FINISHED)
    [points] = HtmlPage(REPORT).polylines
    assert REPORT.stat().st_size < 100_000
    for x, y in points:
        assert charts.LEFT <= x <= charts.RIGHT
        assert charts.TOP <= y <= charts.BOTTOM


@pytest.mark.parametrize("values", [[], [None]])
def test_a_metric_without_values_gets_no_chart(directory, values):
    log_learning_rates(values)
    write_run_report(directory, FINISHED)
    assert "svg" not in HtmlPage(REPORT).tags


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0, 4, ["0", "1", "2", "3", "4"]),
        (0.93, 1.41, ["1", "1.1", "1.2", "1.3", "1.4"]),
        (-25_000, 25_000, ["-20,000", "-10,000", "0", "10,000", "20,000"]),
        (1e-5, 4.1e-4, ["0.0001", "0.0002", "0.0003", "0.0004"]),
    ],
)
def test_ticks_are_round_numbers(low, high, labels):
    assert [tick.label for tick in charts.Axis(low, high, 0, 100).ticks()] == labels


def test_a_cell_gets_its_shade(directory):
    summary = Summary("finished", 4, confusion={"a": {"a": 3, "b": 1}, "b": {"a": 0, "b": 2}})
    write_run_report(directory, summary)
    cells = re.findall(r'--shade:(.+?)">(\d)', REPORT.read_text())
    assert cells == [("0.75", "3"), ("0.25", "1"), ("0.0", "0"), ("1.0", "2")]


@pytest.mark.parametrize(
    ("sizes", "text"),
    [({}, "on one rank"), ({"tp": 2, "pp": 4, "virtual_pp": 2}, "with TP 2, PP 4, virtual PP 2")],
)
def test_a_layout_is_named_by_the_parallelism_that_it_uses(directory, sizes, text):
    layout = {"dp": 1, "tp": 1, "pp": 1, "virtual_pp": 1} | sizes
    summary = Summary("finished", 4, device="cpu", precision="fp32", layout=layout)
    write_run_report(directory, summary)
    assert f"cpu in fp32, {text}" in HtmlPage(REPORT).texts


def test_the_page_names_the_model_the_data_and_the_time(directory):
    summary = Summary(
        "finished",
        4,
        base_model="owner/base",
        model_type="llama",
        parameters=1_234_567,
        train_data=["a.txt", "b.txt"],
        validation_data=["c.txt"],
        seconds=3_725.4,
    )
    write_run_report(directory, summary)
    facts = dict(pairwise(HtmlPage(REPORT).texts))
    assert facts["model"] == "owner/base (llama, 1,234,567 parameters)"
    assert facts["training data"] == "a.txt, b.txt"
    assert facts["validation data"] == "c.txt"
    assert facts["time taken"] == "1:02:05"


def test_the_worst_examples_get_the_columns_that_they_have(directory):
    worst = [WorstExample(None, "<b>one</b>", "bug", "billing"), WorstExample(2.5, "two", "a", "b")]
    write_run_report(directory, Summary("finished", 4, exported_step=3, worst_examples=worst))
    assert (
        "The worst validation examples at step 3|loss|label|prediction|text|"
        "not finite|bug|billing|<b>one</b>|2.5000|a|b|two"
    ) in "|".join(HtmlPage(REPORT).texts)


def test_a_users_text_stays_text(directory):
    markup = '"><script>alert(1)</script>'
    validation = {"global_step": 1, "val_samples": 1, f"val_loss/{markup}": 1.0}
    directory.record(validation)
    summary = Summary(
        "failed",
        1,
        metrics=validation,
        error=f"{markup}\x1b",
        confusion={markup: {markup: 1}},
        worst_examples=[WorstExample(1.0, markup, markup, markup)],
    )
    write_run_report(directory, summary)

    page = HtmlPage(REPORT)
    assert "script" not in page.tags
    assert page.texts.count(markup) == 5  # twice as a class, and three times in the example
    assert f"validation: {markup}" in page.texts
    assert f"{markup}\\x1b" in page.texts


def test_a_report_replaces_the_one_before(directory):
    write_run_report(directory, Summary("interrupted", 2))
    write_run_report(directory, FINISHED)
    assert "finished at step 4" in HtmlPage(REPORT).texts


def test_a_page_of_the_users_own_is_not_replaced(directory):
    REPORT.write_text("mine")
    write_run_report(directory, FINISHED)
    assert REPORT.read_text() == "mine"
