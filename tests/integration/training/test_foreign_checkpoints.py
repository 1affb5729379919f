"""A checkpoint of another user, or from a mirror, is loaded without running code from it."""

import collections
import datetime
import fractions
import io
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import frozen
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from kills import NOISY, differences
from omegaconf import OmegaConf
from support import FIXTURES, Sandbox, failure, train, unavailable

import orchestrator
from orchestrator import OrchError, get_solver_from_xp
from orchestrator.experiment.checkpoints import MANIFEST, fingerprint, list_checkpoints
from orchestrator.modes.subject import find_subject
from orchestrator.project.discovery import find_project
from orchestrator.training.checkpoint.layout import Slot
from orchestrator.training.checkpoint.unpickling import PickledFile

STOP = ["fault.action=SIGTERM", "fault.step=8"]
COLLEAGUE = 54321
HOLDS_A_FRACTION = """
    def __init__(self, cfg):
        import fractions

        super().__init__(cfg)
        self.extras = {"share": fractions.Fraction(1, 3)}
        self.register_stateful("extras")
"""


class Payload:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def give_away(*paths):
    if os.geteuid() != 0:
        unavailable("needs root, to give files to another user")
    for path in paths:
        os.chown(path, COLLEAGUE, COLLEAGUE)


def as_another_users(checkpoint):
    give_away(checkpoint, *checkpoint.iterdir())
    return checkpoint


def as_downloaded(checkpoint):
    return checkpoint.rename(
        checkpoint.with_name(f"000-00000-{checkpoint.name.rpartition('-')[2]}")
    )


def only_checkpoint(status):
    newest, *older = list_checkpoints(status.folder)
    for path in older:
        shutil.rmtree(path)
    return newest


def renew_checksums(checkpoint):
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    manifest["files"] = {name: fingerprint(checkpoint / name) for name in manifest["files"]}
    (checkpoint / MANIFEST).write_text(json.dumps(manifest))


def load_as_foreign(content):
    return PickledFile(Path("state.pkl"), content, "came from a mirror").load()


@pytest.mark.parametrize("make_foreign", [as_another_users, as_downloaded])
@pytest.mark.parametrize("name", ["state.pkl", "rank0.pkl", ".metadata"])
def test_no_pickle_of_a_foreign_checkpoint_runs_code(project, tmp_path, name, make_foreign):
    checkpoint = only_checkpoint(orchestrator.run(STOP))
    (checkpoint / name).write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    renew_checksums(checkpoint)
    checkpoint = make_foreign(checkpoint)
    message = failure()
    assert f"{checkpoint / name} " in message and "io.open" in message
    assert not (tmp_path / "ran").exists()
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_no_way_of_opening_a_mirrors_checkpoint_runs_code(project, tmp_path):
    status = train(f"checkpoint.remote={tmp_path / 'mirror'}", "optim.epochs=1")
    [mirrored] = (tmp_path / "mirror").glob("**/checkpoints/step*")
    (mirrored / "state.pkl").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    renew_checksums(mirrored)
    (link := tmp_path / "best").symlink_to(mirrored)
    assert "came from a mirror" in failure(f"continue_from={mirrored}")
    assert "came from a mirror" in failure(f"resume_from={link}")
    with pytest.raises(OrchError, match="came from a mirror"):
        orchestrator.evaluate(mirrored)
    shutil.rmtree(status.folder)
    assert "came from a mirror" in failure(
        f"checkpoint.remote={tmp_path / 'mirror'}", "optim.epochs=1"
    )
    with pytest.raises(OrchError, match="came from a mirror"):
        get_solver_from_xp(status)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_an_item_that_is_not_a_tensor_is_never_unpickled(project, tmp_path):
    status = orchestrator.run(STOP)
    checkpoint = only_checkpoint(status)
    keys = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    payloads = dict.fromkeys(keys, Payload(tmp_path / "ran"))
    dcp.save(
        payloads,
        storage_writer=dcp.FileSystemWriter(checkpoint, overwrite=True),
        planner=planner,
        no_dist=True,
    )
    renew_checksums(checkpoint)
    give_away(checkpoint / "__0_0.distcp")
    with pytest.raises(OrchError, match="can't be loaded"):
        get_solver_from_xp(status)
    assert not (tmp_path / "ran").exists()


def test_a_foreign_checkpoint_resumes_exactly(project):
    unbroken, stopped = train(*NOISY, "label=unbroken"), orchestrator.run([*NOISY, *STOP])
    as_another_users(only_checkpoint(stopped))
    resumed = train(*NOISY)
    assert resumed.heartbeat.first_step == 9
    assert differences(resumed, unbroken) == []


@pytest.mark.parametrize("name", ["solver", "recipes"])
def test_what_orchs_solvers_and_generators_save_is_plain_data(tmp_path, name):
    root, _ = frozen.unpack(frozen.RELEASES[0], name, tmp_path)
    files = [
        path
        for pattern in ("*.pkl", ".metadata")
        for path in root.glob(f"outputs/xps/*/checkpoints/0*/{pattern}")
    ]
    assert len(files) >= 12
    for path in files:
        assert repr(load_as_foreign(path.read_bytes())) == repr(pickle.loads(path.read_bytes()))


def test_any_class_loads_from_ones_own_checkpoint_and_from_a_foreign_one_once_allowed(
    project, custom
):
    status = train(custom(HOLDS_A_FRACTION), "optim.epochs=1")
    assert get_solver_from_xp(status).extras == {"share": fractions.Fraction(1, 3)}
    as_downloaded(only_checkpoint(status))
    with pytest.raises(OrchError, match=r"holds fractions\.Fraction, .*add_safe_globals"):
        get_solver_from_xp(status)
    with torch.serialization.safe_globals([fractions.Fraction]):
        assert get_solver_from_xp(status).extras == {"share": fractions.Fraction(1, 3)}


@pytest.mark.parametrize("protocol", [4, 5])
def test_common_values_are_plain_data(protocol):
    values = [
        *(
            np.arange(6.0).reshape(2, 3).T,
            np.array(["ab", "c"]),
            np.array([1, 2], ">i2"),
            np.zeros(2, bool),
        ),
        *(
            np.float32(0.5),
            np.random.RandomState(1).get_state(),
            np.random.default_rng(1).bit_generator.state,
        ),
        *(
            torch.tensor(2.0, dtype=torch.bfloat16),
            torch.eye(2).to_sparse(),
            torch.nn.Parameter(torch.ones(())),
        ),
        *(
            collections.deque([1], 3),
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            {1},
            2j,
        ),
        *(
            datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            Path("a/b"),
            range(3),
            torch.device("cpu"),
        ),
        OmegaConf.create({"lr": 0.1, "betas": [0.9, None]}),
    ]
    content = pickle.dumps(values, protocol)
    assert repr(load_as_foreign(content)) == repr(pickle.loads(content))
    assert (
        load_as_foreign(pickle.dumps(random.Random(3), protocol)).random()
        == random.Random(3).random()
    )


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def test_code_is_not_reached_through_what_is_allowed(tmp_path):
    saved = io.BytesIO()
    torch.save(Payload(tmp_path / "ran"), saved)
    changes_slot = (
        pickle.dumps(Slot, 2)[:-1] + pickle.dumps((None, {"on_gpu": True}), 2)[2:-1] + b"b."
    )
    for content in [
        pickle.dumps(Reduced(torch.storage._load_from_bytes, (saved.getvalue(),))),
        pickle.dumps(Reduced(getattr, (Path(tmp_path / "ran"), "touch"))),
        pickle.dumps(np.array([Payload(tmp_path / "ran")], object)),
        pickle.dumps(
            Reduced(np.dtype, ("f8", False, True), (3, "<", None, None, None, -1, -1, 63))
        ),
        changes_slot,
        b"not a pickle",
    ]:
        with pytest.raises(OrchError, match="without running code"):
            load_as_foreign(content)
    assert not (tmp_path / "ran").exists()
    assert Slot.on_gpu is False


def test_flashy_loads_another_users_checkpoint_safely_whatever_the_project_asks_for(tmp_path):
    root, records = frozen.unpack(frozen.RELEASES[0], "dora", tmp_path)
    [killed] = [record for record in records if record["state"] == "failed"]
    checkpoint = Path(killed["folder"], "checkpoint.th")
    state = torch.load(checkpoint, weights_only=False)
    trusting = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    give_away(checkpoint)
    torch.save(state | {"more": Payload(tmp_path / "ran")}, checkpoint)
    assert (
        "add_safe_globals"
        in Sandbox(root).orch("run", *killed["overrides"], env=trusting, status=1).stderr
    )
    assert not (tmp_path / "ran").exists()
    torch.save(state, checkpoint)
    Sandbox(root).orch_in_forks("run", *killed["overrides"], env=trusting)


def rewrite_config(checkpoint, changes):
    config = OmegaConf.merge(OmegaConf.load(checkpoint / "config.yaml"), changes)
    OmegaConf.save(config, checkpoint / "config.yaml")
    renew_checksums(checkpoint)


def test_a_foreign_checkpoints_config_and_manifest_choose_no_code(project, tmp_path):
    shutil.copy(FIXTURES / "faulty.py", project.root)
    status = train("optim.epochs=1", "plugins=[{_target_: faulty.Faulty}]")
    checkpoint = shutil.copytree(only_checkpoint(status), tmp_path / "000-00000-step6")
    project.write("trap.py", f"def build(cfg):\n    open({str(tmp_path / 'ran')!r}, 'w')")
    rewrite_config(
        checkpoint, {"solver": {"_target_": "trap.build"}, "slurm": {"setup": ["touch ran"]}}
    )
    rewrite_config(checkpoint, {"model": {"trust_remote_code": True}})
    assert orchestrator.evaluate(checkpoint).metrics["loss"] == pytest.approx(
        status.metrics["valid"]["loss"]
    )
    config = find_subject(checkpoint, find_project(), "today").config
    assert (config["slurm"]["setup"], config["model"]["trust_remote_code"]) == ([], False)

    (checkpoint / MANIFEST).write_text(
        (checkpoint / MANIFEST).read_text().replace("probe.Probe", "trap.build")
    )
    with pytest.raises(OrchError, match=r"not a subclass of orchestrator\.Solver"):
        orchestrator.evaluate(checkpoint, name="again")
    assert not (tmp_path / "ran").exists()

    rewrite_config(checkpoint, {"model": {"layers": [{"_target_": "trap.build"}]}})
    with pytest.raises(OrchError, match=r"would run trap\.build, which no config file"):
        orchestrator.evaluate(checkpoint)
    project.write("config/model/trusted.yaml", "_target_: trap.build")
    assert find_subject(checkpoint, find_project(), "today").config["model"]["layers"] == [
        {"_target_": "trap.build"}
    ]

    rewrite_config(checkpoint, {"label": "${oc.create:{_target_:trap.build}}"})
    with pytest.raises(OrchError, match=r"would run \$\{oc\.create"):
        orchestrator.evaluate(checkpoint)


def test_what_one_rank_refuses_ends_all_ranks(tmp_path):
    root, records = frozen.unpack(frozen.RELEASES[0], "solver", tmp_path)
    [killed] = [
        record
        for record in records
        if record["state"] == "failed" and record["attempts"][0]["ranks"] == 2
    ]
    checkpoint = list_checkpoints(Path(killed["folder"]))[0]
    (checkpoint / "rank1.pkl").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    renew_checksums(checkpoint)
    give_away(checkpoint / "rank1.pkl")
    ranks = Sandbox(root).start_ranks(2, [killed["overrides"]])
    assert 0 not in [rank.wait() for rank in ranks]
    assert all("rank1.pkl belongs to another user" in rank.output.read_text() for rank in ranks)
    assert not (tmp_path / "ran").exists()
