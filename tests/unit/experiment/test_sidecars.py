"""A config's index and a history's sidecar spare the parsing, and never give a wrong value."""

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
from orchestrator.experiment.frozen_config import FlatConfig, excluded_values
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


@pytest.fixture(autouse=True)
def nothing_parsed_yet():
    frozen_config._common_parts.clear()


def create(folder, config, *overrides, delta=()):
    xp = XP(folder / "0123abcd")
    assert xp.create(Identity("0123abcd" * 5, list(overrides), list(delta)), config)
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
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=4), st.data())
def test_a_config_reads_as_its_yaml_does(tmp_path_factory, config, data):
    keys = data.draw(st.lists(st.sampled_from([key for key, _ in leaves(config)])))
    delta = [[key, 0] for key in keys]
    other = config | {key: data.draw(SCALARS) for key in keys if key in config}
    create(tmp_path_factory.mktemp("xps"), other, delta=delta).frozen_config()
    xp = create(tmp_path_factory.mktemp("xps"), config, delta=delta)
    parsed = yaml.safe_load(xp.config_path.read_text())
    assert xp.is_frozen_as(config)
    assert repr(xp.frozen_config()) == repr(parsed)
    flat = xp.flat_config(xp.identity)
    assert set(flat.dotted_keys()) == {key for key, _ in leaves(parsed)}
    for key in flat.dotted_keys():
        # The flat form is JSON, in which the keys 1 and "1" of a mapping in a list are one.
        values = [json.loads(json.dumps(value)) for name, value in leaves(parsed) if name == key]
        expected = [json.dumps(value) for value in values]
        assert json.dumps(flat.get(key)) in expected
    assert flat.get("absent") is ABSENT


def test_one_yaml_is_parsed_for_all_xps_of_a_sweep(tmp_path, monkeypatch):
    configs = [{"optim": {"betas": [0.9], "lr": lr}, "seed": 0} for lr in (1e-3, 1e-5, "x", [2])]
    default = create(tmp_path / "default", configs[0], "optim.lr=1e-3")
    assert default.frozen_config() == configs[0]
    monkeypatch.delattr(frozen_config, "from_yaml")
    flats = []
    for number, config in enumerate(configs):
        xp = create(tmp_path / str(number), config, delta=[["optim", {"lr": 0}]])
        xp.frozen_config()["optim"]["betas"].clear()  # Each caller gets a copy.
        assert repr(xp.frozen_config()) == repr(config)
        flats.append(xp.flat_config(xp.identity))
    assert flats[1].dotted_keys() == ["optim.betas", "optim.lr", "seed"]
    assert FlatConfig.distinct_values(flats[1:3]) == {
        "optim.betas": {"[0.9]"},
        "optim.lr": {"1e-05", "'x'"},
        "seed": {"0"},
    }


def test_an_index_gives_other_xps_no_value(tmp_path):
    honest, liar = (create(tmp_path / name, {"seed": 1}) for name in "ab")
    content = liar.config_path.read_bytes()[:-10].replace(b"seed: 1", b"seed: 2")
    liar.config_path.write_bytes(content + frozen_config._checksum(content))
    assert liar.frozen_config() == {"seed": 2}
    assert honest.frozen_config() == {"seed": 1}


def test_no_whole_history_is_parsed(tmp_path, monkeypatch):
    xp = create(tmp_path, {"seed": 1})
    finish(xp, [{"train": {"loss": 3}, "valid": {"loss": 2}}, {"train": {"loss": float("inf")}}])
    monkeypatch.delattr(history, "read_history")
    assert xp.summary() == (2, {"train.loss": float("inf"), "valid.loss": 2}, {})


def test_a_changed_source_outdates_its_sidecar(tmp_path):
    xp = create(tmp_path, {"seed": 1})
    finish(xp, [{"valid": {"loss": 2}}])
    assert xp.frozen_config() == {"seed": 1}
    rewrite_unseen(xp.config_path, "seed: 1", "seed: 7")
    assert not xp.is_frozen_as({"seed": 1})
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
    xp = create(tmp_path, {"seed": 7, "label": "x"}, "seed=7")
    finish(xp, [{"valid": {"loss": 7}}])
    xp.frozen_config()
    for name in (files.CONFIG, files.HISTORY_SIDECAR):
        *lines, last = (xp.folder / name).read_text().splitlines(keepends=True)
        (xp.folder / name).write_text("".join(lines) + damage(last))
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
