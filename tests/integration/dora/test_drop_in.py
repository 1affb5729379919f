"""Typing `orch` for `dora`, in a project and an XP folder that real Dora has used."""

import base64
import io
import json
import os
import pickle
import shutil
import sys
import time
import zlib
from pathlib import Path

import pytest
import yaml
from dora_projects import ARGPARSE, CONFIG, HYDRA, DoraLab
from in_process import orch
from support import REPOSITORY, shell, slurm_state, wait_for

import orchestrator
from orchestrator.project.discovery import find_project

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*version_base")
BOTH = pytest.mark.parametrize("train", [HYDRA, ARGPARSE], ids=["hydra", "argparse"])


@pytest.fixture
def lab(builtin, train, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lab = DoraLab(builtin, train)
    yield lab
    if lab.xps.is_dir():
        orchestrator.cancel(*[status.sig for status in orchestrator.status() if status.live])


@pytest.fixture
def train():
    return HYDRA


def records(*arguments, status=0):
    return json.loads(orch(*arguments[:1], "--json", *arguments[1:], status=status).stdout)


def given(train, **values):
    return (
        ["--", *(f"--{k}={v}" for k, v in values.items())]
        if train == ARGPARSE
        else [f"{k}={v}" for k, v in values.items()]
    )


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@BOTH
def test_first_under_dora_then_under_orch(slurm, lab, train):
    before = [
        "launcher(x=2)",
        "with launcher.job_array():",
        "    launcher(x=1, workers=8)",
        "    launcher(x=3, gate='go')",
    ]
    dropped = "launcher.slurm(setup=['sleep 600'])(x=5)"
    lab.grid("g", *before, dropped)
    lab.dora("grid", "g", "--no_monitoring")
    jobs = {
        path.parent.name: json.loads(path.read_text())["job_id"]
        for path in lab.xps.glob("*/job.json")
    }

    def told():
        return {record["name"].partition(" ")[0]: record for record in records("status", "g")}

    states = {"x=1": "completed", "x=2": "failed", "x=3": "running", "x=5": "running"}
    wait_for(
        lambda: (
            {name: one["state"] for name, one in told().items()} == states
            and told()["x=3"]["epoch"]
        )
    )
    found = told()
    assert {record["sig"]: record["job_id"] for record in found.values()} == jobs
    assert (found["x=1"]["metrics"], found["x=2"]["reason"]) == (
        {"valid": {"loss": 10}},
        "exception",
    )
    assert "two is unlucky" in orch("info", found["x=2"]["sig"]).stdout
    assert "working on 1" in orch("logs", found["x=1"]["job_id"]).stdout
    assert "which Dora submitted" in orch("run", *given(train, x=3, gate="go"), status=2).stderr

    reads = (
        f"main.get_xp_history(main.get_xp_from_sig({found['x=1']['sig']!r}))[-1]['valid']['loss']"
    )
    lab.grid("g", *before, f"launcher(x={reads})")
    (lab.root / "mended").touch()
    done = orch("grid", "g", "--no_monitoring", "--yes", "--retry")
    assert "Submitted 2 XPs to slurm" in done.stderr
    assert "x1:COMPLETED:True" in done.stdout
    assert "x3:RUNNING:False" in done.stdout
    assert "10.00" in done.stdout
    assert slurm_state(found["x=5"]["job_id"]) in ("COMPLETING", "CANCELLED")
    (lab.root / "go").touch()
    retried, *doras, new = records("grid", "g")
    assert [(one["state"], one["job_id"]) for one in doras] == [
        ("completed", found[x]["job_id"]) for x in ("x=1", "x=3")
    ]
    assert [(one["backend"], one["state"]) for one in retried["attempts"]] == [
        ("dora", "failed"),
        ("slurm", "completed"),
    ]
    runs = [
        (lab.xps / one["sig"] / "runs.txt").read_text().count("ran")
        for one in (retried, *doras, new)
    ]
    assert runs == [2, 1, 1, 1]
    assert {link.resolve() for link in (lab.root / "runs/grids/g").iterdir()} == {
        lab.xps / one["sig"] for one in (retried, *doras, new)
    }
    assert "TimeLimit=00:07:00" in shell("scontrol", "show", "job", new["job_id"])
    assert '{"valid": {"loss": 100}}' in lab.dora("info", "-f", new["sig"], "-m").stderr

    for path in (lab.root / lab.package / "train.py", lab.root / lab.package / "conf/config.yaml"):
        path.write_text(path.read_text().replace("0.1", "0.2"))
    lab.forget()
    drifts = [record["drift"] for record in records("grid", "g", status=2)]
    change = {"lr": {"old": 0.1, "new": 0.2}}
    # With argparse, Dora keeps no record of the defaults that an XP ran with.
    assert drifts == ([change] * 4 if train == HYDRA else [change, {}, {}, change])


def made_by_dora(lab, argv, job=None, result=None):
    """A folder as older releases of Dora left it, years ago."""
    main = find_project().dora_main
    xp = main.init_xp(main.get_xp(argv))
    xp.link.push_metrics({"valid": {"loss": 1}})
    (xp.folder / "submitit").mkdir(exist_ok=True)
    if job:
        (xp.folder / "job.pkl").write_bytes(pickle.dumps(({"_job_id": job}, [], [])))
        (xp.folder / "submitit" / f"{job}_0_log.out").write_text("old news")
    if result:
        (xp.folder / "submitit" / f"{job}_0_result.pkl").write_bytes(pickle.dumps(result))
    return xp


def test_jobs_that_slurm_has_long_forgotten(no_accounting, lab):
    stranger = shell("sbatch", "--parsable", "--hold", "--wrap=true")
    made_by_dora(lab, ["x=1"], stranger, ("success", None))
    made_by_dora(lab, ["x=2"], "999991", ("error", "Traceback...\nKeyError: 7"))
    made_by_dora(lab, ["x=3"], stranger)
    made_by_dora(lab, ["x=4"])
    (made_by_dora(lab, ["x=5"], "999992").folder / "job.pkl").write_bytes(b"\x80\x04\x95")
    lab.grid(
        "g",
        "for x in range(1, 6):",
        "    launcher.slurm(additional_parameters={'hold': True})(x=x)",
    )
    found = records("grid", "g", "--dry_run")
    assert [(one["state"], one["epoch"]) for one in found] == [
        (state, 1) for state in ("completed", "failed", "unknown", "new", "unknown")
    ]
    assert "job.pkl" in found[4]["reason"]
    assert [one["state"] for one in records("grid", "g", "--retry", "--no_monitoring")] == [
        *("completed", "pending", "pending", "pending", "unknown")
    ]
    orch("grid", "g", "--cancel")
    lab.grid("g", "pass")
    orch("grid", "g")
    orchestrator.import_xps(orchestrator.share(found[0]["sig"]))
    orch("gc", "--yes")
    assert (lab.xps / found[0]["sig"]).is_dir()
    (lab.root / "runs/grids/old").mkdir()
    (lab.root / "runs/grids/old" / found[0]["sig"]).symlink_to(lab.xps / found[0]["sig"])
    orch("gc", "--yes", "--forget", "old")
    assert (lab.xps / found[0]["sig"] / "history.json").exists()
    assert not (lab.root / "runs/grids/old").exists()
    assert slurm_state(stranger) == "PENDING"
    shell("scancel", stranger)


def test_a_job_of_doras_that_was_requeued_is_judged_by_its_last_start(slurm, lab):
    xp = made_by_dora(lab, ["x=1"])
    job = shell(
        "sbatch", "--parsable", "--hold", f"--job-name={lab.package}_{xp.sig}", "--wrap=true"
    )
    made_by_dora(lab, ["x=1"], job, ("error", "Traceback...\nKeyError: 7"))
    preempted = "slurmstepd: error: *** JOB 1 ON node1 CANCELLED AT 2022-01-01T00:00:00 DUE TO PREEMPTION ***\n"
    for x, log in {
        2: preempted,
        3: f"{preempted}Starting with JobEnvironment(...)\nAll done",
    }.items():
        (made_by_dora(lab, [f"x={x}"], "999993").folder / "submitit/999993_0_log.out").write_text(
            log
        )
    lab.grid("g", "for x in (1, 2, 3):", "    launcher(x=x)")
    done = orch("grid", "g", "--no_monitoring", "--json")
    assert [record["state"] for record in json.loads(done.stdout)] == [
        "pending",
        "failed",
        "unknown",
    ]
    assert "Nothing to submit" in done.stderr
    assert "Nothing to submit" in orch("grid", "g", "0", "--retry", "--no_monitoring").stderr
    orch("cancel", xp.sig)
    assert slurm_state(job) == "CANCELLED"


def test_only_a_real_change_of_defaults_is_drift_for_an_xp_of_doras(lab):
    lab.write("conf/config.yaml", f"{CONFIG}loaders: ${{workers}}\n")
    lab.dora("run", "x=1", "lr=0.1", "loaders=1")
    [sig] = [folder.name for folder in lab.xps.iterdir()]
    for overrides in (["x=1"], ["x=1", "loaders=1"]):
        assert [
            records("launch", "--dry_run", *overrides)[key] for key in ("sig", "drift", "epoch")
        ] == [sig, {}, 1]
    assert records("info", "x=1", "model=small")["sig"] != sig
    lab.write("conf/model/big.yaml", "width: 1\nheads: 2")
    lab.write("conf/config.yaml", f"{CONFIG}loaders: ${{workers}}\n".replace("small", "big"))
    assert records("info", "x=1")["drift"] == {"model": {"old": "small", "new": "big"}}


def test_a_config_that_collides_with_one_of_doras_gets_its_own_folder(lab):
    lab.write("conf/config.yaml", f"{CONFIG}seed: 0\n")
    old = made_by_dora(lab, ["seed=74759"], "7", ("success", None))
    lab.grid("g", "launcher(seed=77789)", "launcher(seed=74759)")
    for _ in range(2):
        new, same = records("grid", "g", "--dry_run", "--init")
        assert (same["sig"], same["state"]) == (old.sig, "completed")
        assert (new["sig"][:8], len(new["sig"]), new["state"]) == (old.sig, 12, "new")


@BOTH
def test_signatures_are_doras(lab, train):
    bound = [{}, {"x": 1, "workers": 3}, {"lr": 1e-5, "gate": "a b"}]
    if train == HYDRA:
        bound += [
            {"model": "big", "model.width": 3},
            {"continue_from": 3},
            {"execute_only": "evaluate"},
        ]
    lab.grid("g", *(f"launcher({values!r})" for values in bound))
    main = find_project().dora_main
    sigs = [main.get_xp(main.value_to_argv(values)).sig for values in bound]
    assert [record["sig"] for record in records("grid", "g", "--dry_run", "--init")] == sigs
    assert [main.get_xp_from_sig(sig).sig for sig in sigs] == sigs
    assert [records("launch", "--dry_run", "-f", sig)["sig"] for sig in sigs] == sigs


@pytest.mark.parametrize("train", [ARGPARSE], ids=["argparse"])
def test_flags_reach_the_projects_parser(lab):
    main = find_project().dora_main
    sig = main.get_xp(["--x", "4", "--log-dir", "there"]).sig
    assert f"XP {sig}: completed" in orch("run", "--x", 4, "--", "--log-dir", "there").stderr
    assert records("info", "--", "--x", 4, "--log-dir", "there")["state"] == "completed"
    assert "Did you mean '--gate'?" in orch("launch", "--", "--gates=1", status=2).stderr
    assert "invalid int value: 'many'" in orch("run", "--", "--x=many", status=2).stderr


def test_every_slurm_setting_of_doras_has_its_effect(slurm, lab):
    from dora.conf import SlurmConfig

    effects = {
        "gpus": (4, "--gres=gpu:2"),
        "mem_per_gpu": (1.5, "--mem=3072M"),
        "time": (9, "--time=9"),
        "cpus_per_gpu": (2, "--cpus-per-task=4"),
        "one_task_per_node": (True, "--ntasks-per-node=1"),
        "partition": ("dev", "--partition=dev"),
        "comment": ("hi", "--comment=hi"),
        "setup": (["module load it"], "\nmodule load it\n"),
        "constraint": ("[a|b]", "--constraint='[a|b]'"),
        "array_parallelism": (1, "--array=0-1%1"),
        "exclude": ("node1", "--exclude=node1"),
        "nodelist": (["node2", "node3"], "--nodelist=node2,node3"),
        "qos": ("high", "--qos=high"),
        "account": ("lab", "--account=lab"),
        "container_chdir": (True, f"--container-workdir {lab.root}"),
        "srun_args": (["--label"], " --label "),
        "python": ("apptainer exec it python", " apptainer exec it python -u"),
    }
    others = {
        "cpus_per_task": 3,
        "container_chdir": True,
        "force_chdir": False,
        "dependents": 1,
        "max_num_timeout": 2,
    }
    assert {*effects, *others} == set(vars(SlurmConfig()))
    asked = {key: value for key, (value, _) in effects.items()}
    lab.grid("g", f"launcher.slurm_(**{asked!r})", "launcher(x=1)", "launcher(x=3)")
    script = orch("grid", "g", "--script").stdout
    assert [key for key, (_, words) in effects.items() if words not in script] == []
    lab.grid("g", f"launcher.slurm(**{others!r})(x=1)")
    script = orch("grid", "g", "--script", "--dev", "-p", "main", status=2).stderr
    assert "'devlab'" in script
    script = orch("grid", "g", "--script").stdout
    assert all(
        words in script
        for words in ("--cpus-per-task=3", "--no-requeue", "--time=7", "--mem=1024M")
    )
    assert "--container-workdir" not in script


def test_the_slurm_defaults_are_the_projects_and_a_profile_wins_over_them(slurm, lab):
    lab.write("conf/model/big.yaml", "# @package _global_\nslurm: {time: 99}")
    assert (
        "--time=7" in orch("launch", "model=big", "--script").stdout
    )  # Dora reads them from the defaults alone.
    assert "--time=5" in orch("launch", "slurm.time=5", "--script").stdout
    lab.sandbox.write(
        "pyproject.toml",
        f'[tool.orch]\npackage = "{lab.package}"\nclusters.sandbox.partition = "dev"',
    )
    assert "--partition=dev" in orch("launch", "--script").stdout


def test_dependents_take_over_from_a_job_that_fails_and_go_when_it_completes(slurm, plain):
    plain.write(
        "plain.py", "import os\ndef main(cfg):\n    assert os.environ.get('ORCH_JOB_LINK') or cfg.x"
    )
    plain.grid("g", "launcher.slurm_(dependents=2)\nlauncher(x=0)\nlauncher(x=1)")
    second_time, first_time = records("grid", "g")
    assert [attempt["state"] for attempt in second_time["attempts"]] == ["failed", "completed"]
    assert len({attempt["job_id"] for attempt in second_time["attempts"]}) == 2
    assert [attempt["state"] for attempt in first_time["attempts"]] == ["completed"]
    plain.grid("g", "launcher.slurm(dependents=2, setup=['sleep 600'])(x=2)")
    orch("grid", "g", "--no-monitoring")
    assert shell("squeue", "--noheader", "--format=%o").count(str(plain.root)) == 3
    orch("grid", "g", "--cancel")
    assert str(plain.root) not in shell("squeue", "--noheader", "--format=%o")


@BOTH
def test_xps_are_exchanged_with_dora(lab, train, monkeypatch):
    theirs = made_by_dora(
        lab, given(train, x=7, gate="é")[train == ARGPARSE :] if train == ARGPARSE else ["x=7"]
    )
    text = lab.dora("export", theirs.sig).stdout
    assert orch("share", theirs.sig[:4]).stdout.strip() == text.strip()
    for data in (
        text.encode(),
        text.replace("\n", "\r\n  ").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        shutil.rmtree(lab.xps)
        feed(monkeypatch, data)
        assert orch("import").stdout.startswith(f"{theirs.sig}  x=7")
        assert find_project().dora_main.get_xp_from_sig(theirs.sig).cfg.x == 7
    assert f"orch share {theirs.sig}" in orch("export", theirs.sig, status=2).stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "The empty input"),
        (b"hello there", "is not what"),
        (base64.b64encode(zlib.compress(b'[["x=1"], ["x=2"]]'))[:-8], "cut short"),
        (base64.b64encode(zlib.compress(b'{"x": 1}')), "is not what"),
        (base64.b64encode(zlib.compress(b"[" * 100_000)), "is not what"),
        (base64.b64encode(zlib.compress(b" " * 20_000_000)), "more than 16 MiB"),
        (base64.b64encode(zlib.compress(b'[["x=1"], ["y=2"]]')), "no key 'y'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_text_that_cannot_be_imported_changes_nothing(plain, monkeypatch, data, words):
    feed(monkeypatch, data)
    assert words in orch("import", status=2).stderr
    assert not (plain.root / "outputs").exists()


def test_the_shared_folder_gives_others_xps_and_is_skipped_when_unreadable(
    lab, tmp_path, monkeypatch
):
    lab.write("conf/config.yaml", f"{CONFIG}dora: {{shared: {tmp_path}/shared}}\n")
    lab.grid("g", "launcher(x=4)")
    [ours] = records("grid", "g", "--dry_run", "--init")
    assert json.loads((tmp_path / "shared/xps" / ours["sig"] / ".argv.json").read_text()) == ["x=4"]
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "a colleague's"))
    assert records("launch", "--dry_run", "-f", ours["sig"])["sig"] == ours["sig"]
    assert records("info", "-f", ours["sig"])["overrides"] == ["x=4"]
    shutil.rmtree(tmp_path / "shared")
    (tmp_path / "shared").touch()
    assert "is skipped: Not a directory" in orch("launch", "-f", ours["sig"], status=2).stderr
    assert "is skipped: Not a directory" in orch("grid", "g", "--dry_run", "--init").stderr


@pytest.mark.parametrize(
    ("old", "new", "config", "folder", "imports"),
    [
        ("", "", "", "runs", False),
        ('main.dora.dir = "runs"', "", "", "outputs", False),
        ('main.dora.dir = "runs"', "", "dora: {dir: '${oc.env:WHERE}'}", "there", False),
        ('"runs"', 'os.environ["WHERE"]', "", "there", True),
        ('main.dora.dir = "runs"', 'setattr(main.dora, "dir", "there")', "", "there", True),
        ('main.dora.dir = "runs"', 'if True:\n    main.dora.dir = "there"', "", "there", True),
    ],
)
def test_the_module_is_imported_only_if_its_folder_cannot_be_told_otherwise(
    lab, monkeypatch, old, new, config, folder, imports
):
    monkeypatch.setenv("WHERE", "there")
    lab.write("train.py", HYDRA.replace(old, new))
    lab.write("conf/config.yaml", CONFIG + config)
    orch("status")
    assert (lab.package in sys.modules) == imports
    project = find_project()
    assert project.store.folder == lab.root / folder == project._imported.dora.dir


def test_finding_the_package(lab):
    lab.grid("g", "launcher()")
    lab.sandbox.write("examples/train.py", "from dora import hydra_main")
    other = DoraLab(lab.sandbox, "")
    other.write("fit.py", ARGPARSE.replace("slurm=slurm", f"grid_package='{lab.package}.grids'"))
    assert orch("grid").stdout == orch("--main_module", "fit", "grid").stdout == "g\n"
    other.write("train.py", "from dora import hydra_main\n1 / 0")
    assert "Choose one with -P" in orch("grid", status=2).stderr
    assert (
        "train.py, line 2: ZeroDivisionError" in orch("-P", other.package, "grid", status=2).stderr
    )
    other.write("train.py", "def main(): ...")
    assert "no `main` that is decorated" in orch("-P", other.package, "grid", status=2).stderr
    assert "g declares 1 XP" in orch("-P", lab.package, "doctor").stdout


def test_a_grid_runs_locally_with_an_orch_solver_inside_a_dora_main(lab):
    main = (
        '@hydra_main(config_name="config", config_path="conf")\ndef main(cfg):\n    Lm(cfg).run()\n'
    )
    lab.write(
        "train.py",
        f"from dora import hydra_main\nfrom orchestrator.recipes.lm import LMSolver as Lm\n{main}",
    )
    shutil.rmtree(conf := lab.root / lab.package / "conf")
    shutil.copytree(REPOSITORY / "config", conf)
    config = yaml.safe_load((conf / "config.yaml").read_text())
    lab.write("conf/config.yaml", yaml.safe_dump(config | {"slurm": {"gpus": 0}}, sort_keys=False))
    lab.grid(
        "g",
        "launcher('optim.epochs=1', 'optim.updates_per_epoch=2', 'generate.every=0', 'evaluate.every=0')",
    )
    [record] = records("grid", "g")
    assert (record["state"], record["step"]) == ("completed", 2)
    [saved] = Path(record["folder"]).glob("checkpoints/*/config.yaml")
    assert saved.read_text() == Path(record["folder"], "orch.yaml").read_text()


@pytest.mark.parametrize("age", [0, 3600], ids=["time noted", "time not noted yet"])
def test_arguments_that_dora_is_rewriting_are_waited_for(lab, monkeypatch, age):
    path = made_by_dora(lab, ["x=1"]).folder / ".argv.json"
    path.write_text("")
    os.utime(path, (time.time() - age,) * 2)
    monkeypatch.setattr("orchestrator.experiment.dora_format._rewrites.patient_from", 0)
    monkeypatch.setattr("time.sleep", lambda seconds: path.write_text('["x=1"]'))
    assert [(record["name"], record["state"]) for record in records("status")] == [("x=1", "new")]
