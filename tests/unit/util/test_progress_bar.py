"""The progress bar."""

import io
import sys

import pytest

from orchestrator.text import say
from orchestrator.util import progress

ERASE_LINE = "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shows"),
    [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)],
)
def test_a_bar_shows_only_for_long_work_on_a_terminal(monkeypatch, stream, delay, shows):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    with progress.tracked("Reading XPs", range(150)) as numbers:
        assert sum(numbers) == sum(range(150))
    text = sys.stderr.getvalue()
    if shows:
        assert "Reading XPs" in text and "1/150" in text and text.endswith(ERASE_LINE)
    else:
        assert text == ""


def test_a_bar_is_erased_before_an_error_and_hides_those_inside_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    with pytest.raises(KeyboardInterrupt), progress.progress_bar("Outer", 2) as advance:
        with progress.tracked("Inner", [1, 2]) as each:
            assert list(each) == [1, 2]
        advance()
        raise KeyboardInterrupt
    text = sys.stderr.getvalue()
    assert "Outer" in text and "Inner" not in text and text.endswith(ERASE_LINE)


def test_a_message_goes_above_the_bar_and_stays_as_it_is(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    message = "[red]a long line[/red] " * 20 + "ends"
    with progress.progress_bar("Work", 2) as advance:
        advance()
        say(message)
    assert f"{ERASE_LINE}{message}\nWork" in terminal.getvalue() and sys.stderr is terminal
