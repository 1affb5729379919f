"""What tests/helpers/compositions.py hands from one test to the next is what Hydra composes."""

from unittest import mock

import compositions
from support import Sandbox

from orchestrator.config.hydra_loader import HydraSession
from orchestrator.config.location import PrimaryConfig


def composed(sandbox, compose):
    session = HydraSession(PrimaryConfig(str(sandbox.root / "config"), "config.yaml"))
    return compose(session, []), sorted(session.files.paths())


def test_a_composition_is_reused_only_for_the_same_files(tmp_path):
    first, copy, edited = (Sandbox.with_probe(tmp_path / name) for name in "abc")
    edited.write("config/model/tiny.yaml", "width: 3")
    composed(first, compositions.compose)
    with mock.patch.object(HydraSession, "_merge", side_effect=AssertionError):
        reused = composed(copy, compositions.compose)
    assert reused == composed(copy, HydraSession.compose)
    assert composed(edited, compositions.compose) == composed(edited, HydraSession.compose)
