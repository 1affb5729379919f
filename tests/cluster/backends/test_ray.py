"""What only Ray has, on the sandbox's cluster. What it shares is in test_backends.py."""

import base64
import json
import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from functools import partial
from unittest import mock

import psutil
import pytest
import ray_cluster
from in_process import orch
from kills import NOISY, differences
from ray_cluster import ask, ray_state
from support import live_jobs, steps_taken, wait_for

import orchestrator
from orchestrator.backends.base import scheduler_log
from orchestrator.experiment.retries import has_saved_since

pytestmark = pytest.mark.timeout(ray_cluster.TIMEOUT)


@pytest.fixture(autouse=True)
def own_environment(isolated):
    """What a test's `.env` loads would pass for the shell's own credentials in later tests."""
    with mock.patch.dict(os.environ):
        yield


def only(sandbox):
    [status] = sandbox.statuses()
    return status


def ended(sandbox):
    return wait_for(lambda: not (status := only(sandbox)).live and status, 400)


def saves_a_new_step(sandbox, restart):
    def has():
        status = only(sandbox)
        assert status.live, status.exit_record
        return (
            status.attempt.spec.restart == restart
            and has_saved_since(status.attempt)
            and status.heartbeat
            and status
        )

    return wait_for(has, 400)


def driver_of(status):
    words = {"orchestrator.backends.ray.driver", str(scheduler_log(status.attempt).parent)}
    processes = psutil.process_iter(["cmdline"])
    return next(process for process in processes if words <= set(process.info["cmdline"] or ()))


@pytest.mark.alone_on_ray
def test_a_lost_worker_and_a_lost_node_change_nothing(ray, project, custom):
    # Each start but the last halts after 10 more steps, some of them after its last checkpoint.
    solver = custom("""
    def step(self, batch):
        start = len(list(self.folder.glob("attempts/*")))
        while self.cfg.label == "broken" and start < 3 and self.global_step == 10 * start:
            time.sleep(0.1)
        return super().step(batch)
    """)
    shared = [
        solver,
        *NOISY,
        "optim.epochs=4",
        "optim.updates_per_epoch=7",
        "checkpoint.every_steps=4",
    ]
    orch("launch", *shared, "label=broken", "+slurm.nodes=2", "--no-tail")

    wait_for(lambda: steps_taken(only(project))[-1:] == [10], 400)
    first = saves_a_new_step(project, 0)
    assert sorted(first.heartbeat.hosts) == ["head", "node2"]
    rank = psutil.Process(first.heartbeat.process["pid"])
    assert rank.parent().name().startswith("ray::RayTrain")
    driver = driver_of(first)
    for process in (driver, rank.parent()):
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
    rank.parent().kill()

    wait_for(lambda: steps_taken(only(project))[-1:] == [20], 400)
    saves_a_new_step(project, 1)
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
    ray_cluster.sandbox("kill-node")
    wait_for(
        lambda: (
            "can't meet the request for 2 nodes with 1 CPU each: it has 1 node"
            in str(only(project).reason)
        )
    )
    assert only(project).state == "pending"
    ray_cluster.sandbox("start-node")

    broken = ended(project)
    endings = [attempt.exit_record() for attempt in broken.attempts]
    assert [(ending.state, ending.reason) for ending in endings] == [
        ("requeued", "killed"),
        ("requeued", "node failure"),
        ("completed", None),
    ]
    assert endings[1].nodes == ["node2"]
    assert len({attempt.spec.job_id for attempt in broken.attempts}) == 1
    assert len(steps_taken(broken)) <= 28 + 2 * 4
    unbroken = project.start_ranks(2, [[*shared, "label=unbroken"]])
    assert [rank.wait() for rank in unbroken] == [0, 0]
    assert differences(broken, project.statuses()[-1]) == []


def test_cancel_saves_the_very_step(ray, project):
    orch("launch", "optim.updates_per_epoch=100000", "fault.pace=0.1", "--no-tail")
    wait_for(lambda: len(steps_taken(only(project))) > 3, 400)
    orch("cancel", only(project).sig)
    status = ended(project)
    assert (status.state, len(status.attempts)) == ("cancelled", 1)
    assert (
        orchestrator.get_solver_from_sig(status.sig, load_best=False).global_step
        == steps_taken(status)[-1]
    )
    wait_for(lambda: ray_state(status.job_id) == "STOPPED")


def unpacked(answer):
    """An answer of the API as text, followed by whatever it holds in base64, compressed or not."""
    text = json.dumps(answer)
    parts = [text.encode()]
    for piece in re.findall(r"[A-Za-z0-9+/]{40,}={0,2}", text):
        with suppress(ValueError, zlib.error):
            parts.append(base64.b64decode(piece))
            parts.append(zlib.decompress(parts[-1], wbits=47))
    return b"\n".join(parts)


def test_two_launchers_give_one_job_each_and_pending_jobs_say_why(ray, plain, monkeypatch):
    with open(plain.root / "pyproject.toml", "a") as file:
        file.write("\n[tool.orch.clusters.small]\nray_max_jobs = 4\n")
    monkeypatch.setenv("ORCH_CLUSTER", "small")
    plain.grid("g", "launcher.slurm(gpus=8)(x=1)\nlauncher.slurm(ray_resources={'tpu': 1})(x=2)")
    launchers = [plain.start("grid", "g", "--no-monitoring") for _ in range(2)]
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    wide, custom = statuses = plain.statuses("g")
    assert live_jobs(plain, "ray") == {wide.sig: 1, custom.sig: 1}
    assert [len(status.attempts) for status in statuses] == [1, 1]

    wait_for(lambda: all("can't meet" in str(status.reason) for status in plain.statuses("g")), 400)
    wide, custom = (status.record() for status in plain.statuses("g"))
    assert (wide["state"], custom["state"]) == ("pending", "pending")
    assert wide["reason"].endswith(
        "8 workers with 1 CPU, 1 GPU each: it has 4 GPU, at most 2 GPU on a node"
    )
    assert custom["reason"].endswith("no node has tpu")

    # They have taken all the places that such jobs get, and none of the others'.
    def place_of(job_id):
        named = (
            f"filter_keys=name&filter_predicates=%3D&filter_values=_ray_internal_job_actor_{job_id}"
        )
        actors = ask(f"/api/v0/actors?detail=1&{named}")["data"]["result"]["result"]
        return actors and actors[0]["state"] == "ALIVE" and actors[0]["required_resources"]

    for record in (wide, custom):
        assert wait_for(partial(place_of, record["job_id"]), 400) == {"node:__internal_head__": 0.4}

    # Ray's own way to stop a job is a cancellation too.
    orch("cancel", wide["sig"])
    ask(f"/api/jobs/{custom['job_id']}/stop", {"by": "hand"})
    wait_for(lambda: not live_jobs(plain, "ray"))
    assert plain.states("g") == ["cancelled", "cancelled"]


def test_a_job_that_ray_stops_before_its_driver_listens_is_cancelled(ray, plain):
    [status] = orchestrator.launch(slurm={"python": "sh -c 'touch started; exec sleep 600'"})
    wait_for((plain.root / "started").exists, 400)
    ask(f"/api/jobs/{status.job_id}/stop", {"by": "hand"})
    wait_for(lambda: not live_jobs(plain, "ray"))
    assert (only(plain).state, len(only(plain).attempts)) == ("cancelled", 1)


def test_a_job_that_is_cancelled_in_the_queue_stays_so_while_ray_starts_it(ray, plain):
    [status] = orchestrator.launch(["gate=never"])
    orchestrator.cancel(status.sig)
    seen = set()
    wait_for(
        lambda: seen.add(only(plain).state) or ray_state(status.job_id) in ("STOPPED", "FAILED"),
        400,
    )
    assert seen == {"cancelled"}


def test_ranks_that_leave_without_training_are_never_completed(ray, attended, plain):
    plain.write("plain.py", "import os\n\ndef main(cfg):\n    os._exit(0)\n")
    orch("launch", "+slurm.max_num_timeout=0", "--no-tail")
    status = ended(plain)
    assert [attempt.exit_record().state for attempt in status.attempts] == ["failed"]
    assert status.exit_record.policy.job_is_lost
    assert "exited with status 0" in status.exit_record.message
    wait_for(lambda: ray_state(status.job_id) == "FAILED")


@pytest.mark.parametrize(
    ("hidden", "node"), [("unshared", "head node head"), ("head-only", "node node2")]
)
def test_a_node_that_does_not_see_the_folder_fails_the_job_at_once(
    ray, plain, monkeypatch, hidden, node
):
    folder = tempfile.mkdtemp(dir=ray_cluster.FOLDER / hidden)
    monkeypatch.setenv("ORCH_DIR", folder)
    done = orch("launch", "+slurm.ray_resources={node2: 1}", status=1)
    status = only(plain)
    assert (status.state, status.reason, len(status.attempts)) == (
        "failed",
        "XP folder not shared",
        1,
    )
    assert f"Ray's {node} doesn't see the XP folder {folder}" in " ".join(
        (done.stdout + done.stderr).split()
    )
    shutil.rmtree(folder)


LOOKER = """
    import json, os, time

    def main(cfg):
        print("masked", os.environ["HF_TOKEN"], flush=True)
        with open("seen.json", "w") as file:
            json.dump(dict(os.environ), file)
        open("looked", "w").close()
        while not os.path.exists("open"):
            time.sleep(0.1)
    """


def test_a_job_gets_its_snapshot_variables_and_resources_and_shows_none(ray, plain, monkeypatch):
    of_shell = {"HF_TOKEN": "madeUp-in-the-shell", "ODD": "madeUp a $HOME `b` 'c' é\n"}
    for name, value in of_shell.items():
        monkeypatch.setenv(name, value)
    plain.write(".env", "MY_SECRET=madeUp-in-the-file\n")
    plain.write("plain.py", LOOKER)
    settings = {
        "gpus": 1,
        "cpus_per_task": 2,
        "ray_resources": {"node2": 1},
        "ray_run_name": "my run/${oc.env:HF_TOKEN}",
        "setup": ["export FROM_SETUP=yes", 'echo "token $MY_SECRET $HF_TOKEN"'],
    }
    plain.grid("g", f"launcher.slurm(**{settings})(x=7)")
    orch("grid", "g", "--no-monitoring")
    plain.write("plain.py", "raise SystemExit('edited after the submission')")
    wait_for((plain.root / "looked").exists, 400)

    seen = json.loads((plain.root / "seen.json").read_text())
    of_job = {"MY_SECRET": "madeUp-in-the-file", "FROM_SETUP": "yes", "OMP_NUM_THREADS": "2"}
    expected = of_shell | of_job | {"NODE_RANK": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    assert {name: seen[name] for name in expected} == expected
    assert seen["CUDA_VISIBLE_DEVICES"] in ("0", "1")

    job = f"/api/jobs/{only(plain).job_id}"
    kinds = ("jobs", "actors", "tasks", "runtime_envs", "workers")
    for path in ("/api/jobs/", job, f"{job}/logs", *(f"/api/v0/{kind}?detail=1" for kind in kinds)):
        assert b"madeUp" not in unpacked(ask(path)), path

    (plain.root / "open").touch()
    status = ended(plain)
    assert (status.state, status.attempt.heartbeat().hosts) == ("completed", ["node2"])
    assert "plain.py" in (status.folder / "inputs.json").read_text()
    wait_for(lambda: "masked ${HF_TOKEN}" in status.attempt.log().read_text())
    [submission] = (plain.root / "outputs" / "submissions").iterdir()
    assert [path.name for path in (submission / "0.train").iterdir()] == ["my_run___HF_TOKEN_"]
    assert "token " in (submission / "0.log").read_text()
    stored = [path for path in (plain.root / "outputs").rglob("*") if path.is_file()]
    assert [path for path in stored if b"madeUp" in path.read_bytes()] == []


def test_the_launcher_imports_neither_ray_nor_torch(ray, plain):
    plain.grid("g", "launcher(x=1)")
    done = plain.orch("grid", "g", "--dry-run", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "orchestrator.backends.ray.api" in imported
    assert not imported & {"ray", "torch"}
    assert not live_jobs(plain, "ray")


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({"RAY_ADDRESS": ""}, 2, "No Ray cluster is named. Set RAY_ADDRESS"),
        ({"RAY_ADDRESS": "http://127.0.0.1:1"}, 1, "Ray at http://127.0.0.1:1 doesn't answer"),
        ({"RAY_ADDRESS": "http://127.0.0.1:6379"}, 1, "so it is no dashboard"),
        ({"RAY_ADDRESS": "http://127.0.0.1:port"}, 2, "which is no URL"),
        ({"RAY_ADDRESS": "http://me:hunter2@127.0.0.1:8265"}, 2, "holds a password"),
        ({"RAY_AUTH_TOKEN": "wrong"}, 1, "refuses the request"),
        ({"RAY_JOB_HEADERS": "[1]"}, 2, "must be a JSON object"),
    ],
)
def test_a_cluster_that_cannot_be_reached_is_an_error_and_claims_nothing(
    ray, plain, monkeypatch, variables, status, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    error = orch("launch", "x=1", status=status).stderr
    assert words in " ".join(error.split())
    assert "hunter2" not in error
    assert not list(plain.root.glob("outputs/xps/*/attempts/*"))
