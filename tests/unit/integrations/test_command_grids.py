"""Commands as the launcher sees them: signatures, refusals, and folders without a project."""

import json

import pytest
from in_process import orch, refusal
from support import Sandbox

import orchestrator

ECHO = "orch.command=echo {x}"


def sigs(*arguments):
    return [record["sig"] for record in json.loads(orch(*arguments, "--json").stdout)]


def test_a_grid_mixes_commands_with_its_projects_own_code(fake_backend, plain):
    plain.write("config/config.yaml", "x: 0\nslurm: {gpus: 0, account: lab, time: 5}\n")
    plain.grid(
        "mixed",
        """
        launcher(x=1)
        launcher.bind(x=1).command("echo {x}")()
        launcher.command("echo {x}")("x=1", "slurm.time=5")
        launcher.command("echo {x}")("x=1e-3", "slurm.time=7", label="again")
        launcher.command("true {x}")(x=1)
        """,
    )
    table = orch("grid", "mixed", "--no-monitoring")
    assert "echo {x}: x=1e-3 label=again" in table.stdout and "warning" not in table.stderr
    own, echo, labelled, other = (fake_backend.job(sig) for sig in sigs("status", "mixed"))
    assert (own.attempt.spec.main, echo.attempt.spec.main) == ("plain:main", ECHO)
    resources = [job.attempt.spec.resources for job in (own, echo, labelled)]
    settings = [
        (asked["account"], asked["time"], asked["one_task_per_node"]) for asked in resources
    ]
    assert settings == [("lab", 5, False), ("lab", 5, True), ("lab", 7, True)]
    assert "Nothing to submit" in orch("grid", "mixed", "--no-monitoring").stderr
    fake_backend.finish_all()

    assert orchestrator.info(overrides=[ECHO, "x=1"]).sig == echo.sig
    assert orch("cat", "-f", echo.sig).stdout.startswith(
        f"# Signature: {echo.sig}\n# Runs: echo {{x}}\nx: 1\n"
    )
    assert "launch --gpus 0 'orch.command=\"echo {x}\"' x=1" in orch("info", echo.sig).stdout
    [derived] = orchestrator.launch(["x=2"], from_sig=other.sig, dry_run=True)
    assert derived.overrides == ['orch.command="true {x}"', "x=2"]
    assert [xp.sig for xp in orchestrator.import_xps(orchestrator.share(echo.sig))] == [echo.sig]
    assert sigs("ls", "--where", "x<0.5") == [labelled.sig]
    assert not orchestrator.validate(["mixed"], imports=False).problems


@pytest.mark.parametrize(
    ("command", "values", "message"),
    [
        ("echo {lr}", ["rl=1"], "has {lr}, but no value is given"),
        ("echo {foldr}", [], "Did you mean 'folder'?"),
        ("echo ${lr}", ["lr=1"], "doesn't use it"),
        ("echo {sig}", ["sig=1"], "orch fills in {sig}"),
        ("echo {a} {a.b}", ["a=1", "a.b=2"], "has both {a} and {a.b}"),
        ("echo {slurm.gpus}", [], "$NPROC_PER_NODE"),
        ("echo {x}", ["x=${oc.env:NOT_SET}"], "Set the variable"),
        ("echo 'a", [], "bash can't read"),
        ("A=1 no-such-program", [], "not a program on the PATH"),
        ("{x} a", ["x=no-such-program"], "not a program on the PATH"),
        ("python plian.py", [], "Did you mean 'plain.py'?"),
        ("python plian.py", ["slurm.setup=[true]"], "there is no"),
        ("python -u plian.py", [], "Did you mean 'plain.py'?"),
        ("echo {x} runs/{x:03d}", ["x=1"], "can't be formatted"),
        ("sbatch job.sh", [], "Write bash in place of sbatch"),
        ("plain.py", [], "write ./plain.py"),
        ("./plain.py", [], "chmod +x"),
        ("sh windows.sh", [], "Windows line ends"),
        ("echo hunter2hunter2", [], "holds a secret"),
    ],
)
def test_a_command_that_cannot_run_is_refused(fake_backend, plain, command, values, message):
    (plain.root / "windows.sh").write_bytes(b"echo\r\n")
    plain.write(".env", "MY_TOKEN=hunter2hunter2")
    values = [value.replace("[true]", "['true']") for value in values]
    assert message in refusal(plain, "launch", f"orch.command={command}", *values)
    assert not fake_backend.jobs


def test_validate_and_doctor_find_a_missing_program(fake_backend, plain):
    plain.grid("bad", "launcher.command('no-such-program')()")
    assert "not a program on the PATH" in refusal(plain, "validate", "bad", "--no-imports")
    assert "not a program on the PATH" in orch("doctor", status=2).stdout


@pytest.mark.parametrize(
    "overrides",
    [
        ["orch.command=no-such-program", "slurm.setup=['module load it']"],
        ["orch.command=env no-such-program"],
        ["orch.command=cd build && ./made-there"],
        ["orch.command=PATH=/opt/bin no-such-program"],
        ["orch.command=for x in 1; do :; done"],
    ],
)
def test_a_program_that_only_the_job_may_have_is_taken(fake_backend, plain, overrides):
    assert orchestrator.launch(overrides)[0].state == "pending"


@pytest.mark.parametrize("has_recipes", [False, True])
def test_folders_without_a_project_never_share_xps(
    fake_backend, tmp_path, monkeypatch, has_recipes
):
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "store"))
    folders = [Sandbox(tmp_path / name / "work") for name in "ab"]
    for folder in folders * has_recipes:
        orchestrator.launch(project=folder.root)
    for folder in folders:
        folder.write("run.py", "")
        folder.write("notes/a.txt", "")
        monkeypatch.chdir(folder.root)
        done = orch("sweep", "--name", "s", "--no-monitoring", "x=1", "--", "python run.py {x}")
        assert "Submitted 1 XP" in done.stderr and "No project here" not in done.stderr
    first, second = fake_backend.jobs[-2:]
    assert first.xp.folder != second.xp.folder and first.is_live
    for folder, job in zip(folders, (first, second), strict=True):
        monkeypatch.chdir(folder.root)
        assert [status.folder for status in orchestrator.status()] == [job.xp.folder]
        assert "Nothing to submit" in orch("grid", "s", "--no-monitoring").stderr
        assert sorted(path.name for path in folder.root.iterdir()) == ["notes", "run.py"]
        snapshot = job.xp.folder.parents[1] / "snapshots" / job.attempt.spec.snapshot
        assert (snapshot / "notes/a.txt").exists()

    orchestrator.init_project(folders[1].root)
    assert [status.folder for status in orchestrator.status()] == [second.xp.folder]


def test_a_folder_without_a_project_keeps_its_xps_when_it_moves(fake_backend, builtin, monkeypatch):
    assert "No project here" in orch("status").stderr
    builtin.grid("mine", "launcher.command('echo {x}')(x=1)")
    [sig] = sigs("grid", "mine", "--no-monitoring")
    fake_backend.finish_all()
    monkeypatch.chdir(builtin.root.rename(builtin.root.with_name("moved")))
    done = orch("status")
    assert sig in done.stdout and done.stderr == ""
    assert "Nothing to submit" in orch("grid", "mine").stderr


def test_a_command_that_saves_is_retried_for_as_long_as_it_does(fake_backend, plain):
    for round_number in range(9):
        [status] = orchestrator.launch([ECHO, "x=1"])
        if not status.live:
            break
        if round_number < 5:
            (status.folder / "model.ckpt").write_text("saved")
            (status.folder / "model.ckpt").touch()
        fake_backend.job(status).kill()
    assert len(fake_backend.jobs) == 8
