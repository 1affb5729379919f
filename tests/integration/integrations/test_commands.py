"""Commands in real jobs: their words, their code, their output and their signals."""

import json
import os
import shutil
import signal

import psutil
import pytest
from dora_projects import ARGPARSE, open_lab
from in_process import orch
from support import REPOSITORY, endings, wait_for, wait_until_ended

import orchestrator

SAVES_WHEN_STOPPED = """
trap 'sleep 0.3; echo saved > "$1/checkpoint"; exit 0' TERM
[ -e "$1/checkpoint" ] && exit
echo $$ > "$1/started"
while :; do sleep 0.1 & wait; done
"""


def launch(command, *overrides, **options):
    return orchestrator.launch([f"orch.command={command}", *overrides], **options)[0]


def run(command, *overrides):
    return orchestrator.run([f"orch.command={command}", *overrides])


def test_the_shell_example_is_swept_without_a_project(builtin):
    shutil.copytree(REPOSITORY / "examples/shell", builtin.root, dirs_exist_ok=True)
    assert not any("orch" in path.read_text().lower() for path in builtin.root.iterdir())
    sweep = ["sweep", "lr=0.1,1e-2", "--", './train.sh {lr} 20 {folder} "$ORCH_METRICS"']
    done = orch(*sweep)
    assert "lr=1e-2" in done.stdout and "loss" in done.stdout and "2 completed" in done.stdout
    fast, slow = builtin.statuses()
    assert abs(float((fast.folder / "slope.txt").read_text()) - 3) < 0.05
    assert "after 20 steps" in orch("logs", slow.sig).stdout
    assert "Nothing to submit" in orch(*sweep).stderr
    assert {path.name for path in builtin.root.iterdir()} == {"model.sh", "train.sh", "outputs"}
    builtin.write("model.sh", "loss() { echo 0; }")
    assert builtin.statuses()[0].staleness.causes == ["model.sh has changed"]


def test_a_pending_job_runs_its_scripts_as_they_were_submitted(builtin, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    builtin.write(".gitignore", "data/\n")
    builtin.write("data/in.txt", "data")
    builtin.write("alone.sh", "echo old $PWD >> alone.txt; python run.py >> alone.txt")
    builtin.write("run.py", "import module; print(module.WORD)")
    builtin.write("module.py", "WORD = 'old'")
    builtin.write("main.sh", ". ./lib.sh; mkdir results; echo old $word $(cat data/*) > results/a")
    builtin.write("lib.sh", "word=old")
    launch("until [ -e go ]; do sleep 0.05; done")
    jobs = [launch("sh alone.sh"), launch("sh main.sh")]
    for name in ("alone.sh", "main.sh", "lib.sh", "module.py"):
        builtin.write(name, (builtin.root / name).read_text().replace("old", "new"))
    builtin.write("go", "")
    alone, main = map(wait_until_ended, jobs)
    assert (builtin.root / "alone.txt").read_text() == f"old {builtin.root}\nold\n"
    assert (builtin.root / "results/a").read_text() == "old old data\n"
    assert alone.staleness.causes == ["alone.sh has changed", "module.py has changed"]
    assert main.staleness.causes == ["lib.sh has changed", "main.sh has changed"]


def test_parallel_xps_lose_no_line_that_they_append(builtin, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "2")
    builtin.write("lib.sh", "")
    builtin.write("old.txt", "before\n")
    builtin.write("add.py", "import sys\nprint(sys.argv[1], file=open('out/py.txt', 'a'))")
    builtin.write(
        "job.sh",
        """
        . ./lib.sh
        table="new.csv"
        [ -e $table ] || echo x > $table
        echo $1 >> "$table"
        echo $1 | tee -a old.txt
        echo $1 > own.txt
        mkdir -p out && python add.py $1
        touch $2/started
        until [ -e $2/go ]; do sleep 0.05; done
        """,
    )
    jobs = [launch("sh job.sh {x} {folder}", f"x={x}") for x in (1, 2)]
    wait_for(lambda: all((job.folder / "started").exists() for job in jobs))
    for job in jobs:
        (job.folder / "go").touch()
        assert wait_until_ended(job).state == "completed"
    names = ("new.csv", "old.txt", "out/py.txt", "own.txt")
    texts = [(builtin.root / name).read_text() for name in names]
    assert texts == ["x\n1\n2\n", "before\n1\n2\n", "1\n2\n", "1\n"]
    assert not list(builtin.root.glob(".orch*"))


def test_a_command_gets_its_words_and_no_secret_is_stored(plain):
    plain.write(".env", "MY_TOKEN=hunter2hunter2")
    plain.write("words.py", "import json, sys\njson.dump(sys.argv[1:], open('words.json', 'w'))")
    command = "python words.py {a} {b} {c.d} {sig} $ORCH_SIG {folder} $ORCH_FOLDER && echo {c.d}"
    status = run(command, "a=007", "b=", "c.d=it's $(ls)\nhunter2hunter2")
    expected = ["007", "", "it's $(ls)\nhunter2hunter2", *[status.sig] * 2]
    assert (
        json.loads((plain.root / "words.json").read_text()) == expected + [str(status.folder)] * 2
    )
    assert "it's $(ls)" in status.attempt.log().read_text()
    stored = [path for path in (plain.root / "outputs").rglob("*") if path.is_file()]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]

    assert not status.stale
    plain.write("config/config.yaml", "x: 1")
    plain.write("pyproject.toml", '[tool.orch]\nmain = "plain:other"\n')
    assert not orchestrator.info(status.sig).stale
    plain.write("words.py", "")
    assert orchestrator.info(status.sig).staleness.causes == ["words.py has changed"]


def test_a_failure_in_a_pipe_fails_the_xp_and_nothing_is_left_running(plain):
    status = run("setsid sleep 600 & echo $! > pid; (echo oops >&2; exit 3) | cat")
    assert (status.state, status.reason) == ("failed", "non-zero exit")
    assert "status 3: oops" in orch("info", status.sig).stdout
    wait_for(lambda: not is_running(plain.root / "pid"))


def is_running(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def await_start(status):
    wait_for(
        lambda: (status.folder / "started").exists() and (status.folder / "started").read_text()
    )


def test_a_stopped_command_saves_and_is_never_completed(plain):
    plain.write("job.sh", SAVES_WHEN_STOPPED)
    status = launch("sh job.sh {folder} | tee /dev/null; touch went_on")
    await_start(status)
    [cancelled] = orchestrator.cancel(status.sig)
    assert endings(cancelled) == [("cancelled", "by request")]
    assert (status.folder / "checkpoint").exists() and not (plain.root / "went_on").exists()

    status = wait_until_ended(launch("sh job.sh {folder}", slurm={"time": "0:04"}))
    assert endings(status) == [("requeued", "time limit"), ("completed", None)]


@pytest.mark.usefixtures("attended")
def test_a_command_dies_with_its_worker(plain):
    status = launch("setsid sh -c 'echo $$ > $ORCH_FOLDER/started; exec sleep 600' & wait")
    await_start(status)
    os.kill(orchestrator.info(status.sig).attempt.heartbeat().process["pid"], signal.SIGKILL)
    wait_for(lambda: not is_running(status.folder / "started"), 20)
    assert wait_until_ended(status).reason == "killed"


def test_a_data_loaders_workers_outlive_the_save(plain):
    plain.write(
        "loads.py",
        """
        import multiprocessing, pathlib, signal, sys, threading, time

        folder, stop = pathlib.Path(sys.argv[1]), threading.Event()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        worker.start()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        (folder / "started").write_text(str(worker.pid))
        stop.wait()
        worker.join(0.5)
        (folder / "saved").write_text(str(worker.is_alive()))
        worker.terminate()
        """,
    )
    status = launch("python loads.py {folder}")
    await_start(status)
    orchestrator.cancel(status.sig)
    assert (status.folder / "saved").read_text() == "True"


@pytest.fixture
def flags_lab(builtin, monkeypatch):
    yield from open_lab(builtin, ARGPARSE, monkeypatch)


def test_a_dora_project_runs_commands_which_dora_is_not_shown(fake_backend, flags_lab):
    flags_lab.grid("g", "launcher(x=2)", "launcher.bind(x=2).command('echo {x}')()")
    orch("grid", "g", "--no-monitoring")
    own, command = map(fake_backend.job, orchestrator.status("g"))
    assert (own.overrides, command.overrides) == (["--x=2"], ['orch.command="echo {x}"', "x=2"])
    assert command.attempt.spec.resources["one_task_per_node"]
    assert os.listdir(own.xp.folder.parents[1] / "grids/g") == [own.sig]
    fake_backend.finish_all()
    status = orchestrator.run(["x=3"], from_sig=command.sig)
    assert (status.state, status.attempt.log().read_text(), status.stale) == (
        "completed",
        "3\n",
        [],
    )
