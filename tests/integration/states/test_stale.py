"""A result knows what made it, and is marked once any of that has changed."""

import csv
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from dora_projects import CONFIG as DORA_CONFIG
from dora_projects import HYDRA, DoraLab
from in_process import orch
from labs import CONFIG

import orchestrator
from orchestrator import run_grid
from orchestrator.project.project import Project
from orchestrator.snapshot import data, fingerprints

CHANGES = {
    "helper.py has changed": lambda lab, env: lab.write("helper.py", "VERSION = 2\n"),
    "helper.py is gone": lambda lab, env: (lab.root / "helper.py").unlink(),
    "the data in data.txt has changed": lambda lab, env: lab.write("data.txt", "2"),
    "the data in words has changed": lambda lab, env: lab.write("words/b.txt", "b"),
    "$SCALE has another value": lambda lab, env: env.setenv("SCALE", "3"),
    "the default of lr was 0.1 and is now 0.2": lambda lab, env: lab.edit(
        "config/config.yaml", "0.1", "0.2"
    ),
    "added=5 is new among the defaults": lambda lab, env: lab.write(
        "config/config.yaml", f"{CONFIG}added: 5\n"
    ),
    "lr is no longer among the defaults": lambda lab, env: lab.edit(
        "config/config.yaml", "lr: 0.1\n", ""
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_each_change_makes_the_result_stale(counting, monkeypatch, cause):
    assert orchestrator.run(["seed=1"]).stale == []
    CHANGES[cause](counting, monkeypatch)
    assert counting.stale() == [[cause]]
    printed = orch("grid", "g", "--json", status=2 if "lr was" in cause else 0).stdout
    [record] = json.loads(printed)
    assert (record["stale"], len(record["attempts"])) == ([cause], 1)


@pytest.mark.parametrize(
    "cause", ["helper.py has changed", "the default of lr was 0.1 and is now 0.2"]
)
def test_a_stale_result_is_marked_everywhere_and_nothing_trains(counting, monkeypatch, cause):
    orchestrator.run(["seed=1"])
    assert counting.stale() == [[]]
    CHANGES[cause](counting, monkeypatch)
    [status] = counting.statuses()
    exits = {"grid": 2 if "lr was" in cause else 0}  # That is drift too.
    for command in (["status"], ["grid", "g"]):
        table = orch(*command, status=exits.get(command[0], 0)).stdout
        assert (
            "(stale)" in table
            and f"Stale: {cause} ({status.sig})" in table
            and "1 completed; 1 stale" in table
        )
    for command in (["status"], ["grid", "g"], ["ls"]):
        records = json.loads(orch(*command, "--json", status=exits.get(command[0], 0)).stdout)
        assert [record["stale"] for record in records] == [[cause]]
    assert f"stale     {cause}" in orch("info", status.sig).stdout
    assert "(stale)" in orch("diff", status.sig, status.sig).stdout
    assert any(cause in note for note in orchestrator.plot(metric="valid.loss").notes)
    assert (orchestrator.ls(where="stale==false").sigs, orchestrator.ls(where="stale").sigs) == (
        [],
        [status.sig],
    )
    assert len(counting.statuses()[0].attempts) == 1


def test_what_does_not_count(counting, monkeypatch, tmp_path):
    monkeypatch.setenv("LAB_TOKEN", "madeUpToken0123456789")
    orchestrator.run(["seed=1"])
    counting.write("helper.py", '"""A docstring."""\n# A comment.\nVERSION = (\n    1\n)\n')
    counting.write("unused.py", "VERSION = 2\n")
    counting.grid("g", "launcher(seed=1)  # Edited.\npass")
    counting.write(
        "config/config.yaml", f"# A comment.\n{CONFIG.replace('epochs: 4', 'epochs: 5')}"
    )
    counting.write("words/.DS_Store", "")
    os.utime(counting.root / "data.txt", (1, 1))
    for name, value in {
        "LAB_TOKEN": "rotatedToken0123456789",
        "WORKERS": "8",
        "SCALE": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert counting.stale() == [[]]
    shutil.copytree(counting.root, copy := tmp_path / "copy", copy_function=shutil.copyfile)
    assert [status.stale for status in orchestrator.status(project=copy)] == [[]]


def test_a_default_counts_only_for_the_xps_that_used_it(counting):
    for overrides in (["seed=1"], ["seed=2", "lr=0.1"], ["seed=3", "lr=0.5"], ["seed=4"]):
        orchestrator.run(overrides)
    counting.edit("config/config.yaml", "0.1", "0.2")
    assert [bool(causes) for causes in counting.stale()] == [True, False, False, True]
    counting.edit("config/config.yaml", "0.2", "0.1")
    assert counting.stale() == [[]] * 4


def test_modules_of_other_ranks_forks_and_child_pythons_count(counting):
    for name in ("of_rank", "of_fork", "of_child", "script"):
        counting.write(f"{name}.py", "import of_child\n" * (name == "script"))
    counting.write(
        "counting.py",
        """
        import os, subprocess, sys

        def main(cfg):
            if os.environ["RANK"] == "1":
                import of_rank
            elif os.fork() == 0:
                import of_fork
                os._exit(0)
            else:
                os.wait()
                subprocess.run([sys.executable, "script.py"], check=True)
        """,
    )
    [status] = run_grid("g", silent=True, slurm={"tasks_per_node": 2})
    recorded = json.loads((status.folder / "inputs.json").read_text())["code"]
    assert list(recorded) == ["counting.py", "of_child.py", "of_fork.py", "of_rank.py", "script.py"]


def test_a_notebook_that_runs_a_module_from_before_an_edit_gets_a_stale_result(counting):
    orchestrator.run(["seed=1"])
    counting.write("helper.py", "VERSION = 20\n")
    status = orchestrator.run(["seed=2"])
    assert (status.metrics["valid"]["code"], status.stale) == (1, ["helper.py has changed"])


def test_data_that_the_job_downloads_is_what_it_read(counting):
    shutil.rmtree(counting.root / "words")
    counting.edit(
        "counting.py",
        "    path = ",
        '    os.mkdir("words"); Path("words/a").write_text("a")\n    path = ',
    )
    assert orchestrator.run().stale == []
    counting.write("words/a", "b")
    assert counting.stale() == [["the data in words has changed"]]


def test_data_path_is_recorded(project, custom):
    project.write("extra.txt", "1")
    body = (
        "    def build_model(self):\n"
        "        self.data_path('extra.txt')\n"
        "        return super().build_model()\n"
    )
    assert orchestrator.run([custom(body)]).stale == []
    project.write("extra.txt", "2")
    assert project.statuses()[0].stale == ["the data in extra.txt has changed"]


def test_many_shards_share_one_budget(counting):
    shards = [counting.write(f"shard{number}.txt", "1").name for number in range(8)]
    status = orchestrator.run([f"vocabulary=[{','.join(shards)}]"])
    recorded = json.loads((status.folder / "inputs.json").read_text())["data"]
    assert (
        sum(int(fingerprints.meaning(one).partition(":")[0]) for one in recorded.values())
        <= data.MAX_BYTES_IN_ALL
    )
    counting.write(shards[0], "1")
    counting.write(shards[1], "2")
    assert counting.stale() == [["the data in shard1.txt has changed"]]


def test_a_mean_never_mixes_stale_and_current_results(counting):
    for seed in (1, 2):
        orchestrator.run([f"seed={seed}"])
    counting.write("helper.py", "VERSION = 10\n")
    counting.forget_modules()
    for seed in (3, 4):
        orchestrator.run([f"seed={seed}"])
    printed = orch("ls", "--mean-over", "seed", "--columns", "valid.loss", "--csv").stdout
    means = [
        (row["stale"], row["count"], row["valid.loss.mean"])
        for row in csv.DictReader(io.StringIO(printed))
    ]
    assert means == [("true", "2", "2.5"), ("false", "2", "13.5")]
    assert "| stale |" in orch("ls", "--columns", "valid.loss", "--markdown").stdout


def test_redo_trains_only_the_stale_and_sets_their_results_aside_until_gc(counting):
    counting.grid("g", "launcher(seed=1)\nlauncher(seed=2, lr=0.5)")
    old, current = run_grid("g", silent=True)
    orchestrator.tag(old.sig, "paper")
    counting.edit("config/config.yaml", "0.1", "0.2")
    assert "Would submit 1 XP" in orch("grid", "g", "--on-stale", "redo", "--dry-run").stderr
    assert not (counting.root / "outputs/replaced").exists()
    new, same = run_grid("g", silent=True, on_stale="redo")
    assert (new.sig, new.stale, [entry["valid"]["lr"] for entry in new.history]) == (
        old.sig,
        [],
        [0.2] * 4,
    )
    assert same.attempt.spec.token == current.attempt.spec.token
    assert orchestrator.ls(where="tags==paper").sigs == [old.sig]
    [aside] = (counting.root / "outputs/replaced").iterdir()
    assert json.loads((aside / "history.json").read_text()) == old.history
    orch("gc", "--yes")
    assert not aside.exists() and counting.states() == ["completed"] * 2


def test_keep_excuses_that_change_and_no_later_one(counting):
    orchestrator.run(["seed=1"])
    counting.write("helper.py", "VERSION = 2\n")
    counting.edit("config/config.yaml", "0.1", "0.2")
    orch("grid", "g", "--on-stale", "keep", "--dry-run", status=2)
    assert len(counting.stale()[0]) == 2
    orch("grid", "g", "--on-stale", "keep")
    assert "stale" not in orch("grid", "g").stdout + orch("status").stdout
    assert counting.made_of("code") == [1] * 4
    counting.write("helper.py", "VERSION = 3\n")
    assert counting.stale() == [["helper.py has changed"]]


def test_a_frame_of_histories_names_the_stale_ones(counting, capsys):
    status = orchestrator.run()
    counting.write("data.txt", "2")
    orchestrator.history()
    assert f"Stale: the data in data.txt has changed ({status.sig})" in capsys.readouterr().err


def test_another_thread_finds_changed_defaults_without_touching_hydra(counting, monkeypatch):
    orchestrator.run()
    counting.edit("config/config.yaml", "0.1", "0.2")
    monkeypatch.setattr(Project, "composer", lambda project: pytest.fail("Hydra's state is global"))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(counting.stale).result() == [
            ["the default of lr was 0.1 and is now 0.2"]
        ]


def test_a_dora_projects_results_go_stale_too(builtin):
    lab = DoraLab(builtin, HYDRA)
    assert builtin.fork("run", "x=1").wait() == 0
    assert builtin.json("status")[0]["stale"] == []
    lab.write("conf/config.yaml", DORA_CONFIG.replace("lr: 0.1", "lr: 0.2"))
    with ThreadPoolExecutor() as pool:
        [status] = pool.submit(builtin.statuses).result()
    assert (
        status.stale
        == builtin.json("status")[0]["stale"]
        == ["the default of lr was 0.1 and is now 0.2"]
    )


def test_run_can_redo_and_keep_too(counting):
    orchestrator.run(["seed=1"])
    counting.write("data.txt", "2")
    assert "Stale: the data in data.txt has changed" in orch("run", "seed=1").stderr
    assert orchestrator.run(["seed=1"], on_stale="keep").stale == []
    counting.write("data.txt", "3")
    assert orchestrator.run(["seed=1"], on_stale="redo").stale == []
    assert counting.made_of("data") == [3] * 4


def test_a_damaged_record_is_never_taken_for_current(counting):
    (orchestrator.run().folder / "inputs.json").write_text("{")
    [[cause]] = counting.stale()
    assert "inputs.json can't be read" in cause


@pytest.mark.parametrize("flag, value", [("--on-stale", "retrain"), ("--code", "old")])
def test_a_wrong_choice_is_named(counting, flag, value):
    assert f"{flag} is '{value}'" in orch("grid", "g", flag, value, status=2).stderr


def test_a_mistyped_input_key_is_refused(counting):
    counting.edit("pyproject.toml", "vocabulary", "vocabluary")
    assert "Did you mean 'vocabulary'?" in orch("run", status=2).stderr


def test_a_restored_xp_knows_what_made_it_and_mixes_nothing_in(project, tmp_path):
    project.write("data.txt", "1")
    overrides = [f"checkpoint.remote={tmp_path}/mirror", "datasource.train=data.txt"]
    stopped = orchestrator.run([*overrides, "fault.action=SIGTERM", "fault.step=8"])
    shutil.rmtree(project.root / "outputs")
    project.write("data.txt", "2")
    refused = orchestrator.run(overrides)
    assert (refused.reason, refused.stale) == ("drift", ["the data in data.txt has changed"])
    project.write("data.txt", "1")
    status = orchestrator.run(overrides)
    assert (status.state, status.heartbeat.first_step, status.stale, status.mixed) == (
        "completed",
        stopped.step,
        [],
        None,
    )


def test_redo_gives_an_xp_that_keeps_the_old_default_a_result_of_its_own(counting):
    counting.grid("g", "launcher()")
    run_grid("g", silent=True)
    counting.edit("config/config.yaml", "0.1", "0.2")
    counting.grid("g", "launcher()\nlauncher(lr=0.1)")
    assert [
        status.metrics["valid"]["lr"] for status in run_grid("g", silent=True, on_stale="redo")
    ] == [0.2, 0.1]


def test_a_module_counts_however_it_was_reached(counting):
    for name in ("lib/by_dots.py", "by_location.py", "script.py"):
        counting.write(name, "")
    counting.write(
        "counting.py",
        """
        import importlib.util, os, subprocess, sys

        def main(cfg):
            sys.path.append(os.path.join(os.path.dirname(__file__), "grids", "..", "lib"))
            import by_dots
            spec = importlib.util.spec_from_file_location("nameless", "./by_location.py")
            spec.loader.exec_module(importlib.util.module_from_spec(spec))
            subprocess.run([sys.executable, "script.py"], check=True)
        """,
    )
    counting.orch("run")
    recorded = json.loads((counting.statuses()[0].folder / "inputs.json").read_text())["code"]
    assert list(recorded) == ["by_location.py", "counting.py", "lib/by_dots.py", "script.py"]


def test_a_module_counts_as_it_was_when_it_was_imported(counting):
    body = "    Path('helper.py').write_text('VERSION = 22')\n    import helper\n"
    counting.write("counting.py", f"from pathlib import Path\ndef main(cfg):\n{body}")
    counting.orch("run")
    counting.write("helper.py", "VERSION = 1\n")
    assert counting.stale() == [["helper.py has changed"]]


def test_data_beside_the_xps_counts(counting, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "scratch"))
    data = counting.write("../scratch/data.txt", "1").resolve()
    orchestrator.run([f"datasource.train={data}"])
    data.write_text("2")
    assert counting.stale() == [[f"the data in {data} has changed"]]


def test_an_option_that_a_variable_chooses_counts(counting, monkeypatch):
    counting.write("config/model/a.yaml", "width: 1")
    counting.write("config/model/b.yaml", "width: 2")
    counting.write(
        "config/config.yaml", f"defaults:\n  - _self_\n  - model: ${{oc.env:MODEL,a}}\n{CONFIG}"
    )
    assert orchestrator.run().stale == []
    monkeypatch.setenv("MODEL", "b")
    assert "the default of model.width was 1 and is now 2" in counting.stale()[0]


def test_another_main_counts_and_a_key_that_is_no_longer_excluded_does_not(counting):
    orchestrator.run()
    counting.edit("config/config.yaml", "[workers, epochs]", "[workers]")
    assert counting.stale() == [[]]
    counting.edit("pyproject.toml", "counting:main", "unused:main")
    assert counting.stale() == [["[tool.orch] main has changed"]]
