"""The sidecars of configs and histories: they spare the parsing, and never give a wrong value."""

import json
import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import RecordError
from orchestrator.experiment import files, frozen_config, history
from orchestrator.experiment.attempt import TRAIN, Attempt, AttemptSpec, ExitRecord
from orchestrator.experiment.config import ABSENT, leaves
from orchestrator.experiment.frozen_config import excluded_values
from orchestrator.experiment.xp import XP, Identity

KEYS = st.sampled_from(["a", "b", "a b", "a.b", "-x", "on", "1", 1, "é"])
TEXTS = st.sampled_from(["", "a: 1", "x\n  a: 1\n\nb: 2\n", "\u2028", '": "', "'", "1e3", "# c"])
SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
LAUNCHER = {"host": "far", "pid": 1, "started": 0}


@pytest.fixture(autouse=True, scope="module")
def unsynced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def create(folder, config):
    xp = XP(folder / "0123abcd")
    assert xp.create(Identity("0123abcd" * 5, [], []), config)
    return xp


def finish(xp, epochs):
    spec = AttemptSpec(TRAIN, "slurm", "lab", "t", 0, "{}", [], "/", LAUNCHER, 0)
    attempt = xp.claim(spec, None)
    xp.history_path.write_text(json.dumps(epochs))
    assert attempt.end(ExitRecord("completed"))


def rewrite_unseen(path, old, new):
    """Change a file so that neither its size nor its time tells."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@settings(max_examples=50, deadline=None)
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=4))
def test_a_config_reads_as_its_yaml_does(tmp_path_factory, config):
    xp = create(tmp_path_factory.mktemp("xps"), config)
    parsed = yaml.safe_load(xp.config_path.read_text())
    assert repr(xp.frozen_config()) == repr(parsed)
    flat = xp.flat_config(xp.identity)
    assert set(flat.dotted_keys()) == {key for key, _ in leaves(parsed)}
    for key in flat.dotted_keys():
        # The flat form is JSON, in which the keys 1 and "1" of a mapping in a list are one.
        values = [json.loads(json.dumps(value)) for name, value in leaves(parsed) if name == key]
        expected = [json.dumps(value) for value in values]
        assert json.dumps(flat.get(key)) in expected
    assert flat.get("absent") is ABSENT


def test_neither_yaml_nor_a_whole_history_is_parsed(tmp_path, monkeypatch):
    xp = create(tmp_path, {"optim": {"lr": 1e-5}})
    finish(xp, [{"train": {"loss": 3}, "valid": {"loss": 2}}, {"train": {"loss": float("inf")}}])
    monkeypatch.delattr(frozen_config, "from_yaml")
    monkeypatch.delattr(history, "read_history")
    assert xp.frozen_config() == {"optim": {"lr": 1e-5}}
    assert xp.flat_config(xp.identity).get("optim.lr") == 1e-5
    assert xp.summary() == (2, {"train.loss": float("inf"), "valid.loss": 2}, {})


def test_a_changed_source_outdates_its_sidecar(tmp_path):
    xp = create(tmp_path, {"seed": 1})
    finish(xp, [{"valid": {"loss": 2}}])
    rewrite_unseen(xp.config_path, "1", "7")
    rewrite_unseen(xp.history_path, "2", "8")
    assert xp.frozen_config() == {"seed": 7}
    assert xp.flat_config(xp.identity).get("seed") == 7
    assert xp.summary() == (1, {"valid.loss": 8}, {})
    xp.history_path.write_text("[{")
    with pytest.raises(RecordError, match=r"history\.json can't be read"):
        xp.summary()
    xp.history_path.unlink()
    assert xp.summary() == (0, {}, {})


@pytest.mark.parametrize(
    "damage", [lambda text: text.replace("7", "5"), lambda text: text[:-9], lambda text: ""]
)
def test_a_damaged_sidecar_is_ignored(tmp_path, damage):
    xp = create(tmp_path, {"seed": 7, "label": "x"})
    finish(xp, [{"valid": {"loss": 7}}])
    for name in (files.CONFIG_SIDECAR, files.HISTORY_SIDECAR):
        header, _, body = (xp.folder / name).read_text().partition("\n")
        (xp.folder / name).write_text(f"{header}\n{damage(body)}")
    assert xp.frozen_config() == {"seed": 7, "label": "x"}
    assert xp.summary() == (1, {"valid.loss": 7}, {})


def test_a_value_that_json_lacks_stays_what_it_is(tmp_path):
    config = {"salt": b"x", "weights": {1: 0.5}}
    xp = create(tmp_path, {"seed": 1})
    xp.freeze(config)
    assert xp.frozen_config() == config
    assert xp.flat_config(xp.identity).get("weights.1") == 0.5


def test_the_excluded_values_are_those_that_the_frozen_config_lacks():
    frozen = {"seed": 1, "data": {"size": 2}}
    config = {"seed": 1, "data": {"size": 2, "workers": 3}, "slurm": {"gpus": 4}}
    assert excluded_values(config, frozen) == {"data.workers": 3, "slurm.gpus": 4}


def test_a_completed_attempt_is_outlined_without_its_spec_until_that_changes(tmp_path, monkeypatch):
    xp = create(tmp_path, {"seed": 1})
    finish(xp, [])
    attempt = xp.latest()
    with monkeypatch.context() as patch:
        patch.delattr(Attempt, "read")
        outline = xp.list_attempts().outline(TRAIN)
    assert outline == (1, "t", attempt.exit_record(), attempt.spec.created)
    rewrite_unseen(attempt.folder / files.SPEC, '"token": "t"', '"token": "u"')
    assert xp.list_attempts().outline(TRAIN).token == "u"
