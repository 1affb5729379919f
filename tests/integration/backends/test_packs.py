"""Packs in the local queue: several XPs in one job."""

import gzip
import json
import os
import shutil
import signal

import pytest
from in_process import orch
from packed import await_states, starts, submit, write_project
from support import endings, wait_for, wait_until_ended

import orchestrator
from orchestrator.experiment.retries import count_recent_failures
from orchestrator.scheduling import submit as submitting
from orchestrator.states.usage import usage_of


@pytest.fixture
def packed(builtin):
    return write_project(builtin)


@pytest.mark.usefixtures("attended")
def test_each_member_has_its_own_state_log_and_cancel(packed):
    doings = [None, "raise", "crash", "kill its group", "vanish", "wait", "wait", None, None]
    first = submit(packed, doings, xps_per_job=20)
    assert len({status.job_id for status in first}) == 1
    wait_for(lambda: starts(first[5]))
    ended = ["completed", *["failed"] * 4]
    statuses = await_states(packed, *ended, "running", *["pending"] * 3)
    assert [status.reason for status in statuses[1:5]] == ["exception", "crashed", *["killed"] * 2]
    assert statuses[2].message == "Rank 0 was killed by SIGSEGV."
    assert statuses[6].reason == "waiting for its turn in the job"
    assert orch("logs", statuses[0].sig).stdout.count("this is x=") == 1

    orchestrator.cancel(statuses[7].sig)
    orchestrator.cancel(statuses[5].sig)
    await_states(packed, *ended, "cancelled", "running", "cancelled", "pending")
    packed.write("go-6", "")
    statuses = await_states(packed, *ended, "cancelled", "completed", "cancelled", "completed")
    assert starts(statuses[7]) == []
    assert len({start["slot"] for status in statuses for start in starts(status)}) == 1


def test_replacing_and_cancelling_all_members_ends_the_job(packed):
    old = submit(packed, ["wait"] * 3, xps_per_job=3, xps_at_once=2)
    wait_for(lambda: starts(old[0]) and starts(old[1]))
    await_states(packed, "running", "running", "pending")
    new = submit(packed, ["wait"] * 3, {"replace": True}, xps_per_job=3)
    assert new[0].job_id != old[0].job_id
    await_states(packed, "running", "pending", "pending")
    orchestrator.cancel("g")
    assert packed.states("g") == ["cancelled"] * 3
    wait_for(lambda: not list(packed.root.glob("outputs/queue/*/[ws]*/[0-9]*")))


def test_at_the_time_limit_those_that_never_began_go_first_and_lose_nothing(packed):
    submit(packed, ["wait once", None, None], xps_per_job=3, time="0:10")
    first, *others = await_states(packed, *["completed"] * 3)
    assert endings(first)[0] == ("requeued", "time limit")
    assert others[0].attempts[0].heartbeat().started < first.attempts[1].heartbeat().started
    assert all(count_recent_failures(other.attempts[:-1]) == 0 for other in others)


def test_a_killed_slot_fails_one_member_and_costs_the_rest_no_retry(packed):
    statuses = submit(packed, ["wait once", None], xps_per_job=2)
    [start] = wait_for(lambda: starts(statuses[0]))
    os.kill(start["slot"], signal.SIGKILL)
    wait_for(lambda: len(starts(statuses[0])) == 2 and starts(statuses[1]))
    killed, waiting = await_states(packed, "completed", "completed")
    assert endings(killed) == [("failed", "killed"), ("completed", None)]
    assert endings(waiting)[0] == ("unsubmitted", "its job ended before its turn")
    assert count_recent_failures(waiting.attempts[:-1]) == 0


def test_a_child_and_a_retry_start_while_the_pack_runs_on(packed):
    body = """
        launcher.slurm_(xps_per_job=3)
        parent = launcher(x=0)
        launcher(x=1, does="die once")
        launcher(x=2, does="wait")
        launcher.after(parent)(x=3)
        """
    packed.grid("g", body)
    orchestrator.run_grid("g", monitor=False)
    _, retried, *_ = await_states(packed, "completed", "completed", "running", "completed")
    assert endings(retried) == [("failed", "killed"), ("completed", None)]


def test_the_ranks_of_a_member_start_and_fail_together(packed):
    submit(packed, ["crash", None], xps_per_job=2, tasks_per_node=2)
    crashed, completed = await_states(packed, "failed", "completed")
    assert (crashed.reason, crashed.message) == ("crashed", "Rank 1 was killed by SIGSEGV.")
    [first], [second] = starts(completed, 0), starts(completed, 1)
    assert (first["WORLD_SIZE"], second["LOCAL_RANK"]) == ("2", "1")
    assert first["MASTER_PORT"] == second["MASTER_PORT"]


@pytest.mark.parametrize(("share", "given", "gpus"), [(False, "ab", 1), (True, "aa", 0.5)])
def test_members_have_their_own_gpus_unless_they_share(packed, monkeypatch, share, given, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b")
    statuses = submit(packed, ["wait", "wait"], gpus=1, xps_at_once=2, share_gpus=share)
    seen = [wait_for(lambda status=status: starts(status))[0] for status in statuses]
    assert sorted(start["CUDA_VISIBLE_DEVICES"] for start in seen) == list(given)
    for status in await_states(packed, "running", "running"):
        wait_for(status.attempt.heartbeat)
        assert [usage.gpus for usage in usage_of(status)] == [gpus]


def test_a_fault_of_the_disk_ends_no_member_that_shares_the_slot(packed):
    statuses = submit(packed, ["wait", "wait", None], xps_per_job=3, xps_at_once=2, share_gpus=True)
    wait_for(lambda: starts(statuses[0]) and starts(statuses[1]))
    [claim] = packed.root.glob("outputs/submissions/*/pack-0/0.taken")
    claim.unlink()
    claim.mkdir()  # The slot can't delete that.
    packed.write("go-0", "")
    wait_for(lambda: "can't go on" in (claim.parents[1] / "0.log").read_text())
    claim.rmdir()
    await_states(packed, "completed", "running", "completed")


def test_a_member_of_another_snapshot_runs_its_own_code(packed, monkeypatch):
    submit(packed, ["wait once"], xps_per_job=2)
    [status] = await_states(packed, "running")
    wait_for(lambda: starts(status))
    (status.folder / "checkpoint.th").write_text("saved work")
    orchestrator.cancel("g")
    source = (packed.root / "packed_main.py").read_text()
    packed.write("packed_main.py", source.replace('"y": cfg.x', '"y": -cfg.x - 5'))
    monkeypatch.setattr(submitting, "group_by_resources", lambda orders: [list(orders)])
    submit(packed, ["wait once", None], {"retry": True}, xps_per_job=2)
    old, new = await_states(packed, "completed", "completed")
    assert old.job_id == new.job_id
    assert (old.metrics, new.metrics) == ({"y": 0}, {"y": -6})


def test_the_settings_change_no_signature_and_make_nothing_stale(packed):
    [before] = orchestrator.launch(["slurm.xps_per_job=2"])
    wait_until_ended(before)
    config = "x: 0\ndoes: null\nslurm: {gpus: 0, xps_per_job: 9, xps_at_once: 1}\n"
    packed.write("config/config.yaml", config)
    [after] = orchestrator.launch([])
    assert (after.sig, after.state, after.stale, after.drift) == (before.sig, "completed", [], {})


def test_a_damaged_member_is_cancelled_alone(packed):
    statuses = submit(packed, [None, "wait", "wait"], xps_per_job=3)
    wait_for(lambda: starts(statuses[1]))
    (statuses[1].attempt.folder / "attempt.json").write_text("{")
    orchestrator.cancel(statuses[1].sig)
    wait_for(lambda: starts(statuses[2]))
    shutil.rmtree(statuses[1].folder)


def test_commands_and_hydra_scripts_run_in_packs(packed):
    script = """
        import hydra

        @hydra.main(config_path=".", config_name="app", version_base="1.3")
        def main(cfg):
            return {"y": cfg.x}

        if __name__ == "__main__":
            main()
        """
    packed.write("app.py", script)
    packed.write("app.yaml", "x: 0\n")
    body = """
        launcher.slurm_(xps_per_job=2, gpus=0)
        for x in (0, 3):
            launcher.command("exit {x}")(x=x)
            launcher.script("app.py")(x=x)
        """
    packed.grid("g", body)
    orchestrator.run_grid("g", monitor=False)
    statuses = await_states(packed, "completed", "completed", "failed", "completed")
    assert statuses[2].reason == "non-zero exit"
    assert statuses[3].metrics == {"y": 3}
    assert len({status.job_id for status in statuses}) == 2


LIBRARY = """
import os, random
with open(os.environ["IMPORTS"], "a") as file:
    print(__name__, file=file)
SEEN = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "RANK", "MODE")}
unseeded, seeded = random.Random(), random.Random(1)
"""
NUMPY = "import numpy.random\n"
PROGRAM = """
import gzip, json, os, random
import numpy.random
import quiet, {second}
from helper import DRAWN
os.environ["MODE"] = "set"
import late
from orchestrator.worker.context import current_run

def main(cfg):
    global unclosed
    draws = [DRAWN, quiet.unseeded.random(), numpy.random.rand(), random.random()]
    same = [quiet.SEEN, late.SEEN, quiet.seeded.random()]
    unclosed = open(current_run().xp.folder / "seen.json", "w")
    json.dump([draws, same, dict(os.environ)], unclosed)
    if cfg.x == 1:
        quiet.archive = gzip.open(current_run().xp.folder / "archive.gz", "wt")
        quiet.archive.write("whole")
"""


@pytest.fixture
def libraries(packed, tmp_path, monkeypatch):
    """Returns a function that tells how often a library has been imported."""
    for name in ("quiet", "also_quiet", "late"):
        packed.write(f"../site-packages/{name}.py", LIBRARY)
    thread = "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True)"
    packed.write("../site-packages/threaded.py", f"{LIBRARY}{thread}.start()\n")
    packed.write("../site-packages/opening.py", f"{LIBRARY}device = open(os.devnull)\n")
    packed.write("../site-packages/seeding.py", f"{LIBRARY}random.seed(0)\n")
    packed.write("../site-packages/seeding_numpy.py", f"{LIBRARY}{NUMPY}numpy.random.seed(0)\n")
    packed.write("../site-packages/drawing.py", f"{LIBRARY}{NUMPY}G = numpy.random.default_rng()\n")
    packed.write("../site-packages/shadowed.py", f"{LIBRARY}import helper\n")
    packed.write("../site-packages/helper.py", "")
    packed.write("helper.py", "import random\nDRAWN = random.random()\n")
    packed.write("config/config.yaml", "x: 0\ndoes: null\nnum_threads: 3\nslurm: {gpus: 0}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("IMPORTS", str(tmp_path / "imports"))
    return lambda name: (tmp_path / "imports").read_text().split().count(name)


def test_libraries_are_imported_once_and_a_member_sees_what_a_new_process_would(packed, libraries):
    packed.write("packed_main.py", PROGRAM.format(second="also_quiet"))
    body = """
        for x in range(2):
            launcher.slurm(xps_per_job=3)(x=x)
        launcher.slurm(xps_per_job=3)(num_threads=5)
        launcher(x=9)
        """
    packed.grid("g", body)
    orchestrator.run_grid("g", monitor=False)
    statuses = await_states(packed, *["completed"] * 4)
    assert list(map(libraries, ("quiet", "also_quiet", "late"))) == [3, 3, 4]
    seen = [json.loads((status.folder / "seen.json").read_text()) for status in statuses]
    draws, same, variables = zip(*seen, strict=True)
    assert len({draw for of_one in draws for draw in of_one}) == 16
    assert same[0] == same[1] == same[3]
    assert (same[0][1]["MODE"], same[2][0]["OMP_NUM_THREADS"]) == ("set", "5")
    assert gzip.decompress((statuses[1].folder / "archive.gz").read_bytes()) == b"whole"
    member, alone = variables[0], variables[3]
    differing = {name for name in {*member, *alone} if member.get(name) != alone.get(name)}
    own = {name for name in differing if not name.startswith("ORCH_")}
    assert own - {"MASTER_PORT"} == {"TMPDIR"}
    inputs = [json.loads((status.folder / "inputs.json").read_text()) for status in statuses]
    assert inputs[0]["code"] == inputs[3]["code"]
    packed.write("helper.py", "DRAWN = 0\n")
    assert all(status.stale for status in packed.statuses("g"))


@pytest.mark.parametrize(
    "library", ["threaded", "opening", "seeding", "seeding_numpy", "drawing", "shadowed"]
)
def test_a_library_that_forks_cannot_share_is_imported_by_each_member(packed, libraries, library):
    packed.write("packed_main.py", PROGRAM.format(second=library))
    submit(packed, [None] * 2, xps_per_job=2)
    await_states(packed, "completed", "completed")
    assert (libraries("quiet"), libraries(library)) == (2, 3)
    [log] = packed.root.glob("outputs/submissions/*/0.log")
    assert f"each XP imports {library} itself" in log.read_text()
