import functools
import os

import pytest

from orchestrator.project import discovery


@pytest.fixture(autouse=True)
def one_project(monkeypatch):
    """A test's runs share their `Project`, so Hydra loads its config once. That halves a run."""
    discover = discovery.discover
    cached = functools.cache(lambda where, folder: discover(where))
    monkeypatch.setattr(discovery, "discover", lambda where: cached(where, os.getcwd()))
