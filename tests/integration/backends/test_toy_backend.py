"""A new back end is one package, and nothing else names it."""

import sys

import pytest
from in_process import orch
from support import FIXTURES, launch, shell, wait_until_ended, wait_until_running

import orchestrator
from orchestrator import backends
from orchestrator.backends import registry


@pytest.fixture
def toy(monkeypatch):
    """As if fixtures/backends/toy were in orchestrator/backends."""
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(FIXTURES / "backends")])
    monkeypatch.setenv("ORCH_BACKEND", "toy")
    registry._packages.cache_clear()
    yield
    registry._packages.cache_clear()
    registry.unregister("toy")
    del sys.modules["orchestrator.backends.toy.backend"]


def test_a_back_end_of_a_few_dozen_lines_is_listed_checked_and_runs_jobs(toy, plain):
    assert "toy" in orch("launch", "--backend", "toi", status=2).stderr.partition("Choose")[2]
    assert "toy, since ORCH_BACKEND says so" in orch("doctor").stdout

    completed, gated = launch("x=1"), launch("gate=never")
    wait_until_running(gated)
    assert orchestrator.info(gated.sig).state == "running"
    orchestrator.cancel(gated.sig)
    assert wait_until_ended(gated).state == "cancelled"
    assert wait_until_ended(completed).state == "completed"


def test_listing_the_back_ends_imports_none_of_them():
    program = (
        "import sys; from orchestrator.backends.registry import backend_names;"
        "print(*backend_names(), '|', *sys.modules)"
    )
    names, _, modules = shell(sys.executable, "-c", program).partition("|")
    assert {"local", "ray", "slurm"} <= set(names.split())
    imported = {name for name in modules.split() if name.startswith("orchestrator.backends.")}
    assert imported == {"orchestrator.backends.registry"}
