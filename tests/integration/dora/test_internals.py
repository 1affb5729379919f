"""The private names of other libraries that the worker uses."""

import argparse

import dora

from orchestrator.dora import internals


def test_private_names_are_where_the_worker_expects_them(monkeypatch):
    monkeypatch.setenv(internals.ORIGINAL_FOLDER_VARIABLE, "/project")
    assert dora.to_absolute_path("data") == "/project/data"
    dora.shep.register_preemption_callaback(print)
    assert internals.preemption_callbacks().pop() is print
    internals.forget_failed_comparison()
    parser = argparse.ArgumentParser()
    parser.add_subparsers().add_parser("fit").add_argument("--lr")
    assert "lr" in [action.dest for action in internals.actions_of(parser)]
