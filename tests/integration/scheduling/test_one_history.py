"""One history is one experiment: an XP goes on with what it began with, or is marked as mixed."""

import json
import subprocess

import pytest
from in_process import orch
from labs import CONFIG
from support import shell, wait_for, wait_until_ended

import orchestrator
from orchestrator import run_grid


def stop_halfway(lab, trouble="stop"):
    lab.write("trouble", trouble)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCH_UNATTENDED", "0")  # Or a kill would be retried at once.
        [status] = run_grid("g", silent=True, monitor=False)
    assert wait_until_ended(status).epoch == 2


def edit_code_and_defaults(lab):
    lab.write("helper.py", "VERSION = 22\n")
    lab.write("config/config.yaml", f"{CONFIG}added: 5\n")


@pytest.mark.parametrize(
    "trouble, flags", [("kill", []), ("kill", ["--retry"]), ("stop", ["--retry"])]
)
def test_an_unfinished_xp_goes_on_with_its_own_code_and_defaults(counting, trouble, flags):
    stop_halfway(counting, trouble)
    edit_code_and_defaults(counting)
    assert "without the changes to helper.py" in orch("grid", "g", *flags).stderr
    assert (counting.made_of("code"), counting.made_of("added")) == ([1] * 4, [0] * 4)
    [status] = counting.statuses()
    assert (status.mixed, status.stale) == (
        None,
        ["helper.py has changed", "added=5 is new among the defaults"],
    )


@pytest.mark.parametrize("command", [["run"], ["launch", "--retry"]])
def test_so_does_one_that_orch_run_began(counting, command):
    counting.write("trouble", "stop")
    orchestrator.run()
    edit_code_and_defaults(counting)
    counting.orch(*command)
    assert (counting.made_of("code"), counting.made_of("added")) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize(
    "trouble, flags", [("stop", ["--retry", "--code", "today"]), ("bug", ["--retry"])]
)
def test_todays_code_marks_it_as_mixed(counting, trouble, flags):
    stop_halfway(counting, trouble)
    edit_code_and_defaults(counting)
    assert "(mixed from epoch 3)" in orch("grid", "g", *flags).stdout
    assert (counting.made_of("code"), counting.made_of("added")) == ([1, 1, 22, 22], [0, 0, 5, 5])
    assert counting.stale() == [
        ["mixed from epoch 3, when helper.py has changed, added=5 is new among the defaults"]
    ]
    assert orchestrator.ls(columns="valid.loss").rows[0]["mixed"] is True
    [kept] = run_grid("g", silent=True, on_stale="keep")
    assert (kept.stale, kept.mixed) == ([], "epoch 3")


def test_a_solver_is_mixed_from_the_step_of_its_checkpoint(project):
    first = orchestrator.run(["fault.action=raise", "fault.step=8"])
    wait_for(lambda: first.xp.history())
    project.write("probe.py", (project.root / "probe.py").read_text() + "MENDED = True\n")
    assert project.fork("run").wait() == 0
    [status] = project.statuses()
    assert (status.state, status.mixed) == ("completed", "step 6")


def test_an_xp_that_saved_nothing_takes_todays_code_and_is_not_mixed(counting):
    counting.write("helper.py", "VERSION = None\n")
    assert run_grid("g", silent=True)[0].state == "failed"
    edit_code_and_defaults(counting)
    assert counting.stale() == [[]]
    [status] = run_grid("g", silent=True, retry=True)
    assert (status.stale, status.mixed, counting.made_of("added")) == ([], None, [5] * 4)


def test_a_mending_that_fails_too_mixes_nothing(counting):
    stop_halfway(counting, "bug")
    counting.write("helper.py", "VERSION = None\n")
    [status] = run_grid("g", silent=True, retry=True)
    assert (status.state, status.mixed, status.stale) == ("failed", None, ["helper.py has changed"])


@pytest.mark.parametrize(
    "what, cause", [("data", "the data in data.txt has changed"), ("scale", "$SCALE has another")]
)
def test_other_data_or_variables_are_drift(counting, monkeypatch, what, cause):
    stop_halfway(counting, "kill")
    counting.write("data.txt", "2") if what == "data" else monkeypatch.setenv("SCALE", "2")
    for command in (
        ["grid", "g"],
        ["grid", "g", "--retry", "--on-drift", "keep"],
        ["run", "seed=1"],
    ):
        assert cause in orch(*command, status=2).stderr
    assert "(drift)" in orch("status").stdout
    assert len(counting.statuses()[0].attempts) == 1
    [status] = run_grid("g", silent=True, on_drift="accept")
    assert (counting.made_of(what), status.mixed, status.drift) == ([1, 1, 2, 2], "epoch 3", {})


def test_drift_that_does_not_matter_lets_it_go_on_unmixed(counting):
    stop_halfway(counting, "kill")
    counting.write("data.txt", "1\n")
    [status] = run_grid("g", silent=True, on_stale="keep")
    assert (status.state, status.stale, status.mixed) == ("completed", [], None)


def test_code_that_is_not_kept_is_drift(counting):
    counting.write("trouble", "stop")
    run_grid("g", silent=True, snapshot=False)
    counting.write("helper.py", "VERSION = 22\n")
    assert "helper.py has changed" in orch("grid", "g", "--retry", status=2).stderr
    assert counting.made_of("code") == [1, 1]


@pytest.mark.parametrize("command", [["grid", "g"], ["run", "seed=1"]])
def test_accepting_drift_trains_a_finished_xp_anew(counting, command):
    orchestrator.run(["seed=1"])
    counting.edit("config/config.yaml", "0.1", "0.2")
    orch(*command, "--on-drift", "accept")
    assert (counting.made_of("lr"), counting.stale()) == ([0.2] * 4, [[]])
    assert len(list((counting.root / "outputs/replaced").iterdir())) == 1


def commit(lab):
    for command in (["init", "-q"], ["add", "-A", ":!outputs"], ["commit", "-qm", "A commit"]):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *command],
            cwd=lab.root,
            check=True,
        )
    return shell("git", "-C", lab.root, "rev-parse", "HEAD")


@pytest.mark.parametrize("flags", [[], ["--code", "today"]])
def test_replace_done_leaves_finished_numbers_under_their_commit(counting, flags):
    first = commit(counting)
    [old] = run_grid("g", silent=True)
    counting.write("helper.py", "VERSION = 22\n")
    commit(counting)
    orch("grid", "g", "--replace-done", *flags)
    record = json.loads(orch("info", old.sig, "--json").stdout)
    assert (len(record["attempts"]), record["stale"], record["mixed"]) == (
        2,
        ["helper.py has changed"],
        None,
    )
    assert f"git checkout --detach {first} &&" in record["reproduce"]


def test_replace_done_gives_finished_numbers_no_new_key(counting):
    [old] = run_grid("g", silent=True)
    counting.write("config/config.yaml", f"{CONFIG}added: 5\n")
    [status] = run_grid("g", silent=True, replace_done=True)
    assert "added" not in status.attempt.spec.config + old.xp.config_path.read_text()


def test_a_main_that_keeps_its_state_in_a_subfolder_has_saved_work(counting):
    counting.edit(
        "counting.py",
        '    path = current_run().xp.folder / "history.json"\n',
        "    path = saved()\n",
    )
    saved = (
        "    (folder := current_run().xp.folder / 'run').mkdir(exist_ok=True)\n"
        "    return folder / 'last.ckpt'\n"
    )
    counting.write(
        "counting.py", f"{(counting.root / 'counting.py').read_text()}def saved():\n{saved}"
    )
    counting.write("trouble", "stop")
    orchestrator.run()
    counting.write("data.txt", "2")
    assert "the data in data.txt has changed" in orch("run", status=2).stderr


def test_a_main_that_starts_over_with_todays_code_is_not_mixed(counting):
    counting.edit("counting.py", "json.loads(path.read_text()) if path.exists() else []", "[]")
    stop_halfway(counting, "bug")
    counting.write("helper.py", "VERSION = 22\n")
    assert "Going on with today's helper.py" in orch("grid", "g", "--retry").stderr
    assert (counting.made_of("code"), counting.stale()) == ([22] * 4, [[]])
