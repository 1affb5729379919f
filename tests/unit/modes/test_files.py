"""The inputs and outputs of the modes."""

import os
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from orchestrator.modes import inputs, outputs


def read(*given, as_text=False):
    paths, values = inputs.read_inputs(list(given), as_text, output=None)
    return paths, list(values)


@pytest.mark.parametrize(
    "text", ["hello", "", "1/2", "3.5", "https://example.org/a.txt", "Please go and see notes.txt"]
)
def test_a_word_that_is_like_no_path_is_text(text):
    assert read(text) == ([], [text])


@pytest.mark.parametrize("word", ["prompts", "promts.txt", "data/more", "other.jsonl", "my a.txt"])
def test_a_word_that_may_be_a_mistyped_path_is_text_only_if_the_user_says_so(word):
    Path("prompts.txt").write_text("a\nb\n")
    assert read("prompts.txt") == ([os.path.abspath("prompts.txt")], ["a", "b"])
    with pytest.raises(UsageError, match="add --text"):
        read(word)
    assert read(word, as_text=True) == ([], [word])


def test_a_job_takes_only_small_inputs_of_json_in_its_record():
    assert inputs.inline([Path("a"), (1, float("nan"))]) == ["a", [1, None]]
    with pytest.raises(UsageError, match="it holds a set"):
        inputs.inline([{1}])
    with pytest.raises(UsageError, match="Save them"):
        inputs.inline(["x" * inputs.MAX_INLINE_BYTES])


def test_an_output_never_replaces_a_file_that_has_appeared_meanwhile(tmp_path):
    path = tmp_path / "out.jsonl"
    draft = outputs.draft_of(path, "tag")
    with (
        pytest.raises(UsageError, match="add --force"),
        outputs.publishing(path, draft, is_folder=False, force=False),
    ):
        path.write_text("another's")
    assert (path.read_text(), draft.exists()) == ("another's", False)
