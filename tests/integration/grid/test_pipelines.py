"""Pipelines in real jobs: each kind of entry gets real paths, and records what it came after."""

import pytest
from dora_projects import ARGPARSE, HYDRA, as_new_command, open_lab
from in_process import orch
from starlette.datastructures import QueryParams
from support import train

import orchestrator
from orchestrator import run_grid
from orchestrator.dashboard.listings import Listings
from orchestrator.dashboard.parameters import Parameters
from orchestrator.project.discovery import find_project
from orchestrator.worker.execute import execute
from orchestrator.worker.signals import StopFlag

MAIN = """
from pathlib import Path

def main(cfg):
    return {"loss": float(Path(cfg.datasource.train, "n").read_text()) * cfg.x}
"""
APP = """
import hydra

@hydra.main(config_path="conf", config_name="app", version_base=None)
def main(cfg):
    return {"read": float(open(cfg.files[0]).read())}

if __name__ == "__main__":
    main()
"""
GRID = """
data = launcher.command("sh prepare.sh {folder}")()
fit = launcher.bind({"datasource.train": data.path()})
best = launcher.best([fit(x=2), fit(x=1)], "loss", mode="min")
report = launcher.command(f"echo {{sig_of_best}} >{{folder}}/out; cat {data.path('n')} {{n}} >>{{folder}}/out")
report(sig_of_best=best, n=data.path("n"))
launcher.script("app.py")(files=[data.path("n")])
"""  # noqa: E501


def watch(name="g", **options):
    return run_grid(name, silent=True, interval=0, **options)


def test_commands_mains_and_hydra_apps_read_their_parents_files(plain, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", str(plain.root.parent / "it's $(an) odd, place"))
    plain.write("config/config.yaml", "x: 0\ndatasource: {train: null}\nslurm: {gpus: 0}\n")
    plain.write("plain.py", MAIN)
    plain.write("app.py", APP)
    plain.write("conf/app.yaml", "files: []")
    plain.write("prepare.sh", 'echo 3 > "$1/n"')
    plain.grid("g", GRID)
    data, worse, better, report, app = outcome = watch()
    assert [(xp.state, xp.stale) for xp in outcome] == [("completed", [])] * 5
    assert (worse.result, better.result, app.result) == ({"loss": 6}, {"loss": 3}, {"read": 3})
    assert (report.folder / "out").read_text().split() == [better.sig, "3", "3"]
    assert not any("odd" in xp.xp.config_path.read_text() for xp in outcome)

    orchestrator.tag(data.sig, "raw")
    assert [xp.stale for xp in plain.statuses("g")] == [[]] * 5
    plain.write("prepare.sh", 'echo -3 > "$1/n"')
    assert f"its parent {data.sig} is stale" in orchestrator.info(report.sig).stale
    outcome = watch(on_stale="redo")
    assert [(xp.state, xp.stale) for xp in outcome] == [("completed", [])] * 5
    assert (outcome[3].folder / "out").read_text().split() == [worse.sig, "-3", "-3"]


@pytest.mark.parametrize("source", [HYDRA, ARGPARSE], ids=["hydra", "argparse"])
def test_a_dora_main_gets_a_real_path(builtin, monkeypatch, source):
    source = source.replace("def work(x, gate):", "def work(x, gate):\n    assert open(gate)")
    for lab in open_lab(builtin, source, monkeypatch):
        parent = "launcher.command('touch {folder}/file')()"
        lab.grid("g", f"launcher(x=1, gate={parent}.path('file'))")
        assert [xp.state for xp in watch()] == ["completed"] * 2


def test_a_remembered_grid_keeps_its_edges_and_its_decisions(builtin, monkeypatch):
    for lab in open_lab(builtin, f"{HYDRA}\nprint('imported')\n", monkeypatch):
        lab.grid("g", "a = launcher(x=1)", "launcher.after(launcher(gate=a.path()))(x=3)")
        lab.grid("h", "launcher(gate=launcher.best([launcher(x=1)], 'valid.loss', 'min'))")
        first, second = (as_new_command(lab, "grid", "g", "--dry_run") for _ in range(2))
        assert "imported" in first and "imported" not in second
        assert first.partition("#")[2].split("\n")[:8] == second.partition("#")[2].split("\n")[:8]
        assert "1 new, 2 waiting" in second
        for _ in range(2):
            assert "#1 waiting for best(valid.loss)" in as_new_command(
                lab, "grid", "h", "--dry_run"
            )


def test_a_solver_trains_and_opens_with_real_paths(project):
    parent = train("optim.epochs=1")
    inside = f"/@xp/{parent.sig}"
    child = train("optim.epochs=1", f"continue_from={inside}", f"+notes={inside}/history.json")
    assert child["attempts"][-1]["loaded"]["checkpoint"].startswith(str(parent.folder))
    assert orchestrator.get_solver_from_sig(child.sig).cfg.notes == str(parent.xp.history_path)
    assert f"continue_from {parent.sig}" in orch("info", child.sig).stdout
    orchestrator.run(["optim.epochs=1"], clear=True)
    assert orchestrator.info(child.sig).stale == [f"its parent {parent.sig} has been trained since"]


def test_a_queued_job_does_not_read_from_a_parent_that_runs_again(fake_backend, plain):
    plain.grid("g", "launcher.after(launcher(x=1))(x=2)")
    watch(monitor=False)
    fake_backend.finish_all()
    parent, child = watch(monitor=False)
    orchestrator.launch(["x=1"], replace_done=True)
    assert execute(fake_backend.job(child).lose().attempt, StopFlag(), own_process=False) == 1
    assert f"Its parent {parent.sig} was cleared" in orchestrator.info(child.sig).message
    assert watch(monitor=False, retry=True)[1].waits_for == [parent.sig]


def test_the_dashboards_table_has_what_waits_and_for_what(fake_backend, plain):
    grid = (
        "a = launcher(x=1)\nlauncher.after(a)(x=2)\nlauncher(gate=launcher.best([a], 'm', 'min'))"
    )
    plain.grid("g", grid)
    parent, child, _ = watch(monitor=False)
    listings, of_grid = Listings(find_project()), Parameters(QueryParams("grid=g"))
    table = listings.table(of_grid)
    column = [heading["name"] for heading in table["headings"]].index("reason")
    assert [(row["sig"], row["state"], row["cells"][column]) for row in table["rows"][1:]] == [
        (child.sig, "waiting", f"for {parent.sig}"),
        (None, "waiting", "for best(m)"),
    ]
    [card] = listings.grids(of_grid)["grids"]
    assert card["states"] == table["states"] == {"pending": 1, "waiting": 2}
    assert [xp["sig"] for xp in listings.curves(of_grid)["xps"]] == [parent.sig, child.sig]
