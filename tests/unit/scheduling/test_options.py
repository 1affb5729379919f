"""The commands' keywords are checked before anything is loaded."""

import dataclasses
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


def test_a_keyword_of_another_command_is_refused():
    with pytest.raises(TypeError, match="monitor"):
        orchestrator.launch(monitor=False)
    with pytest.raises(TypeError, match="retry"):
        orchestrator.run(retry=True)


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
