"""What a pack asks of Slurm and Ray, and what its members' states are made of."""

import re
from pathlib import Path

import pytest

from orchestrator.backends.base import Job
from orchestrator.backends.job_spec import JobSpec
from orchestrator.backends.packs import Pack, create_packs, jobs_of_members, withdraw_members
from orchestrator.backends.ray.shape import shape_of
from orchestrator.backends.slurm import sbatch
from orchestrator.backends.slurm.backend import SlurmBackend
from orchestrator.backends.slurm.nodes import parse_nodes
from orchestrator.backends.slurm.steps import share_of_allocation
from orchestrator.config.resources import Resources, check_resources
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import TRAIN, AttemptSpec, Start
from orchestrator.experiment.reasons import Reason
from orchestrator.experiment.state import State
from orchestrator.experiment.store import Store
from orchestrator.util import processes


@pytest.fixture
def site(tmp_path):
    """A back end for three nodes with four GPUs each."""
    backend = SlurmBackend(Store(tmp_path))
    nodes = parse_nodes("\n".join(f"n{number}|main*|gpu:4|(null)" for number in range(3)))
    vars(backend).update(_nodes=nodes, _cluster_name="site")
    return backend


def spec_of(size, folder=Path("/xps/submissions/token"), **asked):
    return JobSpec(folder.name, "name", folder, Path("/project"), Resources(**asked), size)


@pytest.mark.parametrize(
    ("size", "asked", "options"),
    [
        (25, {}, "array=0-2 gres=gpu:1 nodes=1 ntasks-per-node=1"),
        (9, {"xps_at_once": 8, "mem_per_gpu": 1}, "gres=gpu:4 mem=4096M nodes=2 ntasks-per-node=4"),
        (2, {"xps_at_once": 8}, "gres=gpu:2 nodes=1 ntasks-per-node=2"),
        (5, {"xps_at_once": 8}, "gres=gpu:3 nodes=2 ntasks-per-node=3"),
        (
            9,
            {"xps_at_once": 2, "gpus": 2, "cpus_per_gpu": 3},
            "cpus-per-task=6 gres=gpu:4 nodes=1 ntasks-per-node=2",
        ),
        (
            9,
            {"xps_at_once": 8, "share_gpus": True, "mem_per_gpu": 1},
            "cpus-per-task=8 gres=gpu:1 mem=8192M nodes=1 ntasks-per-node=1",
        ),
        (
            9,
            {"xps_at_once": 8, "gpus": 0, "cpus_per_task": 2, "mem_per_gpu": 1},
            "cpus-per-task=2 mem-per-cpu=512M ntasks=8",
        ),
    ],
)
def test_a_job_asks_for_what_runs_at_once(site, size, asked, options):
    script = site.render(spec_of(size, xps_per_job=10, **asked))
    found = re.findall(r"#SBATCH --((?:array|cpus|gres|mem|nodes|ntasks).*)", script)
    assert " ".join(found) == options


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"gpus": 8, "xps_per_job": 2}, "must each fit on one"),
        ({"xps_at_once": 13}, "xps_at_once=13 XPs with 1 GPU each don't fit"),
        ({"xps_at_once": 8, "container": "/"}, "one node, as a container needs"),
        ({"xps_per_job": 10_001}, "the limit is 10000"),
        ({"xps_at_once": 0}, "xps_at_once"),
    ],
)
def test_what_cannot_be_packed_is_refused(site, asked, words):
    with pytest.raises(UsageError, match=words):
        site.render(spec_of(20, **vars(check_resources(asked))))


def test_a_submit_limit_counts_jobs(site, monkeypatch):
    monkeypatch.setattr(sbatch, "is_within_limit", lambda script, jobs: jobs <= 3)
    assert [site.room(spec_of(size, xps_per_job=10)) for size in (25, 95)] == [25, 30]


def test_steps_divide_what_the_site_has_given_the_job(monkeypatch):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "4(x2),2")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "32,16(x2)")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    assert share_of_allocation() == ["--cpus-per-task=4", "--mem=250M"]


def test_on_ray_xps_share_a_gpu_by_fractions():
    assert shape_of(Resources(xps_at_once=3)).needs["GPU"] == 1
    assert shape_of(Resources(xps_at_once=6, share_gpus=True)).needs["GPU"] == 0.1666
    with pytest.raises(UsageError, match="only XPs of one GPU"):
        shape_of(Resources(gpus=2, xps_at_once=2, share_gpus=True))


@pytest.fixture
def members(tmp_path):
    """The three attempts of one pack."""
    store, attempts = Store(tmp_path), []
    spec = spec_of(3, store.submission("a" * 12), xps_per_job=3)
    for index in range(3):
        xp = store.xp(f"{index:08}")
        xp.folder.mkdir(parents=True)
        asked = AttemptSpec(
            TRAIN, "slurm", "", spec.token, index, "", [], "", processes.identify(), 0
        )
        asked.resources = vars(spec.resources)
        attempts.append(xp.claim(asked, after=None))
    spec.write_manifest(attempts)
    create_packs(spec)
    return attempts


@pytest.mark.parametrize(
    ("job", "has_begun", "state"),
    [
        (Job(State.FAILED, Reason.NODE_FAILURE), True, State.NEW),
        (Job(State.FAILED, Reason.TIME_LIMIT), True, State.NEW),
        (None, True, State.NEW),
        (Job(State.FAILED, Reason.PREEMPTED), False, State.NEW),
        (Job(State.FAILED, Reason.TIME_LIMIT), False, State.FAILED),
        (Job(State.CANCELLED), True, State.CANCELLED),
    ],
)
def test_a_member_that_never_began_is_new_if_another_job_would_run_it(
    members, job, has_begun, state
):
    if has_begun:
        assert Pack.of(members[0]).take(0, slot=0)
        members[0].begin(Start("1", 0))
    first, _, last = jobs_of_members(members, [job] * 3)
    assert last.state is state
    assert first is job or not has_begun


def test_a_member_is_taken_once_and_one_that_had_a_whole_turn_goes_last(members):
    pack = Pack.of(members[0])
    assert [pack.take(0, slot) for slot in range(2)] == [True, False]
    assert pack.take(1, slot=1)
    pack.release(0, behind=True)
    pack.release(1)
    assert pack.waiting() == [1, 2, 0]
    assert withdraw_members(members[:2]) == []
    assert not pack.take(1, slot=0)
    assert withdraw_members(members[2:]) == members[2:]
