"""What is asked of Ray, and what is made of its answers, without a cluster."""

import grp
import os
import signal
import subprocess

import pytest

from orchestrator.backends.ray import variables
from orchestrator.backends.ray.api import dashboard_of
from orchestrator.backends.ray.endings import RanksOutcome, ending_of, with_retry
from orchestrator.backends.ray.shape import GB, shape_of, shortfall
from orchestrator.config.resources import Resources
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import AttemptSpec, ExitRecord
from orchestrator.experiment.checkpoints import checkpoint_name
from orchestrator.experiment.xp import TRAIN, XP
from orchestrator.util import processes


@pytest.mark.parametrize(
    ("settings", "workers", "ranks", "needs"),
    [
        ({}, 1, 1, {"CPU": 1, "GPU": 1}),
        (
            {"gpus": 4, "cpus_per_gpu": 3, "mem_per_gpu": 2},
            4,
            4,
            {"CPU": 3, "GPU": 1, "memory": 2 * GB},
        ),
        ({"gpus": 8, "nodes": 2, "cpus_per_task": 2}, 2, 8, {"CPU": 8, "GPU": 4}),
        ({"gpus": 4, "one_task_per_node": True, "cpus_per_gpu": 2}, 1, 1, {"CPU": 8, "GPU": 4}),
        (
            {"gpus": 0, "nodes": 2, "tasks_per_node": 3, "ray_resources": {"disk": 1}},
            2,
            6,
            {"CPU": 3, "disk": 3},
        ),
        ({"gpu_type": "a100"}, 1, 1, {"CPU": 1, "GPU": 1, "accelerator_type:A100": 0.001}),
    ],
)
def test_the_settings_of_slurm_give_the_workers(settings, workers, ranks, needs):
    shape = shape_of(Resources(**settings))
    assert (shape.workers, shape.ranks, shape.needs) == (workers, ranks, needs)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": 3, "nodes": 2}, "can't be spread evenly"),
        ({"ray_resources": {"GPU": 1}}, "Set slurm.gpus"),
        ({"ray_resources": {"disk": 1.5}}, "a whole number"),
    ],
)
def test_what_ray_would_refuse_is_refused_before(settings, words):
    with pytest.raises(UsageError, match=words):
        shape_of(Resources(**settings))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": 2}, None),
        ({"gpus": 0, "nodes": 3}, "it has 2 nodes"),
        ({"gpus": 0, "cpus_per_task": 9}, "it has 10 CPU, at most 8 CPU on a node"),
        ({"gpu_type": "h100"}, "no node has GPUs of type H100"),
        ({"gpus": 1, "cpus_per_gpu": 4}, "its nodes hold 0"),
    ],
)
def test_the_reason_names_what_the_cluster_lacks(settings, words):
    reason = shortfall(shape_of(Resources(**settings)), [{"CPU": 8}, {"CPU": 2, "GPU": 2}])
    assert (reason and reason.rpartition(": ")[2]) == words


@pytest.mark.parametrize(
    "address", ["127.0.0.1:8265", " http://127.0.0.1:8265/", "http://127.0.0.1:8265/#/overview"]
)
def test_the_dashboard_is_named_as_people_write_it(address):
    assert dashboard_of(address) == "http://127.0.0.1:8265"


def test_the_rank_that_died_is_blamed_and_not_those_that_lost_it():
    ending = ending_of(
        RanksOutcome(["a", "b", "b"], exits={0: 1, 1: -signal.SIGABRT, 2: -signal.SIGKILL}),
        "",
        True,
    )
    assert (ending.reason, ending.message) == ("killed", "Rank 2 on b was killed by SIGKILL.")


@pytest.mark.parametrize(("saves_in", "starts"), [((), 4), ((2,), 6), (range(99), 11)])
def test_a_killed_job_starts_again_only_so_often(tmp_path, saves_in, starts):
    xp, me, states = XP(tmp_path), processes.identify(), []
    while "failed" not in states:
        request = AttemptSpec(
            TRAIN, "ray", "", "token", 0, "{}", [], "/", me, 0, resources={"max_num_timeout": 10}
        )
        request.restart, request.job_id = len(states), "job"
        attempt = xp.claim(request, xp.latest(TRAIN))
        if request.restart in saves_in:
            (tmp_path / "checkpoints" / checkpoint_name(attempt.number, 1, attempt.number)).mkdir(
                parents=True
            )
        attempt.end(with_retry(attempt, ExitRecord("failed", "killed")))
        states.append(attempt.exit_record().state)
    assert states == ["requeued"] * (starts - 1) + ["failed"]


def test_variables_arrive_as_text_and_search_paths_keep_the_nodes_own(tmp_path):
    odd = "$(touch run) `touch run` ${HOME} ' \" \\ é\n\n"
    file = tmp_path / "0.env"
    variables.write(
        file, {"ODD": odd, "PATH": "/mine", "HOME": "/not/on/this/node"}, variables.readers(None)
    )
    assert file.stat().st_mode & 0o777 == 0o600
    script = "\n".join(
        [*variables.loading_lines(file), 'printf "%s|%s|%s|" "$ODD" "$PATH" "$HOME"']
    )
    node = {"PATH": "/usr/bin:/bin", "HOME": "/node"}
    assert (
        subprocess.check_output(["bash", "-c", script], env=node).decode()
        == f"{odd}|/mine:/usr/bin:/bin|/node|"
    )
    assert not (tmp_path / "run").exists()
    assert not file.exists()


def test_the_environment_is_for_one_group_where_ray_runs_as_another_user(tmp_path):
    variables.write(
        file := tmp_path / "0.env", {}, variables.readers(grp.getgrgid(os.getgid()).gr_name)
    )
    assert (file.stat().st_mode & 0o777, file.stat().st_gid) == (0o640, os.getgid())
    with pytest.raises(
        UsageError, match="ray_group is 'no-such-group', which is none of your groups"
    ):
        variables.readers("no-such-group")
