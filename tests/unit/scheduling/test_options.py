"""The commands' keywords are checked before anything is loaded."""

import dataclasses
import inspect
import re

import pytest

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.grid.options import GridOptions, RunOptions
from orchestrator.scheduling.options import SubmitOptions


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"on_drift": "redo"}, "must be keep or accept"),
        ({"on_stale": "accept"}, "must be redo or keep"),
        ({"code": "mine"}, "--code"),
        ({"cancel": True, "clear": True}, "Use one of the two"),
        ({"dry_run": True, "clear": True}, "can't be part of a dry run"),
    ],
)
def test_wrong_values_are_refused(keywords, message):
    with pytest.raises(UsageError, match=message):
        orchestrator.run_grid("no such grid", **keywords)
    with pytest.raises(UsageError, match=message):
        orchestrator.launch(["no such key=1"], **keywords)


@pytest.mark.parametrize(
    ("function", "keyword", "message"),
    [
        ("run_grid", "dryrun", "run_grid() has no keyword 'dryrun'. Did you mean 'dry_run'?"),
        ("launch", "fromsig", "launch() has no keyword 'fromsig'. Did you mean 'from_sig'?"),
        ("launch", "monitor", "launch() has no keyword 'monitor'."),
        ("run", "retry", "run() has no keyword 'retry'."),
        ("run", "rules", "run() has no keyword 'rules'."),
    ],
)
def test_an_unknown_keyword_is_refused(function, keyword, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        getattr(orchestrator, function)("no such thing", **{keyword: True})


def test_a_signature_lists_the_keywords_with_their_defaults():
    of_grid = inspect.signature(orchestrator.run_grid).parameters
    assert list(of_grid)[:3] == ["grid", "name", "project"]
    assert (of_grid["monitor"].default, of_grid["yes"].default) == (True, False)
    assert "keywords" not in of_grid
    assert inspect.signature(orchestrator.launch).parameters["yes"].default is True


def test_a_job_without_a_snapshot_runs_todays_code_unless_told_otherwise():
    assert SubmitOptions().code is None
    assert SubmitOptions(snapshot=False).code == "today"
    assert SubmitOptions(snapshot=False, code="own").code == "own"
    assert RunOptions(snapshot=False).rules.code is None  # `orch run` keeps a copy of its own.


@pytest.mark.parametrize(
    ("function", "options"),
    [("run_grid", GridOptions), ("launch", SubmitOptions), ("run", RunOptions)],
)
def test_each_keyword_is_documented(function, options):
    documented = re.findall(r"(\w+)[,:]", getattr(orchestrator, function).__doc__)
    assert {field.name for field in dataclasses.fields(options) if field.init} <= set(documented)
