from loomtrain.run.score_tables import ScoreTables, shares_by_row
from loomtrain.run.section import Section

LONG_NAME = "two\nlines" + "x" * 40
TABLES = ScoreTables(
    by_class=[["class", "F1"], [LONG_NAME, "0.500"]],
    confusion=[["true \\ predicted", "a"], ["a", "12"]],
    confusion_shares=[[1.0]],
)


def test_the_console_gets_each_name_on_one_short_line():
    assert TABLES.as_text().splitlines() == [
        "class                                F1",
        "two linesxxxxxxxxxxxxxxxxxxxxxxx  0.500",
        "",
        "Confusion table:",
        "true \\ predicted   a",
        "a                 12",
    ]


def test_the_report_gets_the_same_tables_whole():
    assert TABLES.sections(1000) == [
        Section("Scores by class at step 1,000", TABLES.by_class),
        Section("Confusion matrix at step 1,000", TABLES.confusion, shades=[[1.0]]),
    ]


def test_a_confusion_matrix_is_shaded_by_the_shares_of_each_true_class():
    counts = [[90, 10, 0], [3, 1, 0], [0, 0, 0]]
    assert shares_by_row(counts) == [[0.9, 0.1, 0], [0.75, 0.25, 0], [0, 0, 0]]


def test_a_task_without_classes_has_no_tables():
    assert (ScoreTables().as_text(), ScoreTables().sections(1)) == ("", [])
