"""The one table layout."""

import time

import pytest

from orchestrator.util.tables import align, columns_that_fit, crop


def test_wide_and_combining_characters_line_up():
    rows = [["name", "loss"], ["漢字", "1"], ["e\u0301", "22"]]
    assert align(rows, right=[1]) == ["name  loss", "漢字     1", "e\u0301       22"]


def test_markup_and_control_characters_stay_text():
    assert align([["[bold]a[/]", "x"], ["\x1b[2J\n", "y"]]) == ["[bold]a[/]  x", r"\x1b[2J\n   y"]


def test_colours_take_no_room_and_lines_end_without_spaces():
    lines = align([["a", "b", ""], ["ccc", "d", "e"]], style=lambda row, column: "red" * (row == 0))
    assert lines == ["\x1b[31ma\x1b[0m    \x1b[31mb\x1b[0m", "ccc  d  e"]


@pytest.mark.parametrize(("room", "kept"), [(16, [0, 1, 2]), (15, [0, 1]), (9, [1]), (0, [1])])
def test_expendable_columns_go_in_order_until_the_rest_fit(room, kept):
    assert columns_that_fit([4, 4, 4], room, expendable=[2, 0]) == kept


def test_cropping_counts_the_columns_of_a_terminal():
    assert [crop("漢字漢字", width) for width in (8, 7)] == ["漢字漢字", "漢字..."]


def test_ten_thousand_rows_stay_quick():
    rows = [[f"{row}-{column}" for column in range(8)] for row in range(10_000)]
    started = time.thread_time()
    assert len(align(rows)) == 10_000
    assert time.thread_time() - started < 2
