"""Defaults that change under XPs, and signatures that collide."""

import json

import pytest
from fake_backend import FakeJob
from in_process import orch

import orchestrator
from orchestrator import run_grid

MAIN = """
    import json
    from omegaconf import OmegaConf
    from orchestrator.worker.context import current_run

    def main(cfg):
        run = current_run()
        (run.attempt.folder / "got.json").write_text(json.dumps(OmegaConf.to_container(cfg)))
        assert not (run.root / "break").exists()
    """


@pytest.fixture
def lab(plain):
    plain.write("plain.py", MAIN)
    defaults(plain, "lr: 0.01")
    return plain


def defaults(sandbox, text):
    sandbox.write("config/config.yaml", f"seed: 0\nlabel: null\nslurm: {{gpus: 0}}\n{text}\n")


def got(status):
    return json.loads((status.attempt.folder / "got.json").read_text())


def look(*arguments, status=0):
    done = orch(*arguments, "--json", status=status)
    return json.loads(done.stdout), done.stderr


def test_drift_is_reported_and_each_way_out_works(lab):
    lab.grid("g", "for seed in (1, 2, 3):\n    launcher(seed=seed)")
    (lab.root / "break").touch()
    run_grid("g", silent=True)
    (lab.root / "break").unlink()
    defaults(lab, "lr: 0.1")
    change = {"lr": {"old": 0.01, "new": 0.1}}

    records, told = look("grid", "g", "--retry", status=2)
    assert [(record["drift"], len(record["attempts"])) for record in records] == [(change, 1)] * 3
    assert all(
        words in told
        for words in ("lr was 0.01 and is now 0.1", "--on-drift keep", "accept", "--clear", "label")
    )
    assert orch("status").stdout.count("(drift)") == 3
    assert look("launch", "seed=1", "--retry", status=2)[0]["drift"] == change
    orch("run", "seed=1", status=2)

    orch("grid", "g", "0", "--retry", "--on-drift", "keep")
    orch("grid", "g", "1", "--on-drift", "accept")
    orch("grid", "g", "2", "--clear", "--yes")
    kept, accepted, cleared = lab.statuses("g")
    assert (kept.state, got(kept)["lr"], kept.drift) == ("completed", 0.01, change)
    assert (accepted.state, got(accepted)["lr"], accepted.drift) == ("completed", 0.1, {})
    assert [attempt["accepted_drift"] for attempt in accepted["attempts"]] == [{}, change]
    assert (cleared.state, got(cleared)["lr"], len(cleared.attempts)) == ("completed", 0.1, 1)
    orch("grid", "g", "1", "2")
    orch("grid", "g", "0", status=2)  # Completed, but not with these defaults.
    labelled, _ = look("launch", "seed=1", "label=new")
    assert (labelled["state"], labelled["drift"]) == ("completed", {})


def test_a_queued_job_keeps_its_config_until_the_new_one_is_accepted(fake_backend, plain):
    plain.grid("g", "launcher(x=1)")
    config = (plain.root / "config/config.yaml").read_text()
    plain.write("config/config.yaml", f"{config}lr: 1\n")
    [old] = run_grid("g", monitor=False, silent=True)
    plain.write("config/config.yaml", f"{config}lr: 2\n")
    assert look("grid", "g", "--no-monitoring", "--replace", status=2)[0][0]["job_id"] == old.job_id
    [new] = run_grid("g", monitor=False, silent=True, on_drift="accept")
    assert "lr: 2" in new.attempt.spec.config
    assert [job.sig for job in fake_backend.live] == [old.sig]


def test_an_added_key_is_no_drift_and_old_xps_take_its_default(lab):
    lab.grid("g", "launcher(seed=1)")
    run_grid("g", silent=True)
    defaults(lab, "lr: 0.01\nwarmup: {steps: 5}")
    assert "Nothing to submit" in orch("grid", "g").stderr
    [status] = run_grid("g", silent=True, replace_done=True)
    assert got(status)["warmup"] == {"steps": 5}
    defaults(lab, "lr: 0.01\nwarmup: {steps: 6}")
    assert look("grid", "g", status=2)[0][0]["drift"] == {"warmup.steps": {"old": 5, "new": 6}}


def test_keeping_a_config_does_not_mix_in_another_classs_arguments(lab):
    defaults(lab, "optim: {_target_: SGD, momentum: 0.9}")
    orch("run")
    defaults(lab, "optim: {_target_: Adam, eps: 0.1}")
    orch("launch", "--replace-done", "--on-drift", "keep")
    assert got(lab.statuses()[0])["optim"] == {"_target_": "SGD", "momentum": 0.9}


def test_a_config_whose_signature_moved_with_a_default_is_not_trained_again(fake_backend, lab):
    fake_backend.on_submit = FakeJob.finish
    lab.grid("g", "for lr in (0.01, 0.1):\n    launcher(lr=lr)")
    sigs = [status.sig for status in run_grid("g", silent=True)]
    for text in ("lr: 0.1", "lr: 0.5\nadded: 1"):
        defaults(lab, text)
        records, told = look("grid", "g")
        assert [(r["sig"], r["state"], r["drift"], len(r["attempts"])) for r in records] == [
            (sig, "completed", {}, 1) for sig in sigs
        ]
        assert f"has the config of XP {sigs[0]}, from before a default moved" in told
        assert "already finished" in orch("run", "lr=0.01").stderr
        assert look("info", "lr=0.01")[0]["sig"] == sigs[0]
    assert len(lab.statuses()) == 2
    assert look("launch", "lr=0.01", "added=2")[0]["sig"] not in sigs
    assert look("launch", "lr=0.01", "--clear")[0]["sig"] not in sigs
    assert len(lab.statuses()) == 4


def test_a_queued_equivalent_xp_is_neither_dropped_nor_submitted_again(fake_backend, plain):
    plain.grid("g", "launcher(x=1)")
    [old] = run_grid("g", monitor=False, silent=True)
    jobs, config = fake_backend.live, plain.root / "config/config.yaml"
    config.write_text(config.read_text().replace("x: 0", "x: 1"))
    [now] = run_grid("g", monitor=False, silent=True, yes=True)
    assert (now.sig, now.job_id, now.state) == (old.sig, old.job_id, "pending")
    assert fake_backend.live == jobs


def test_a_moved_group_default_finds_its_equivalent_xp(lab):
    lab.write("config/model/a.yaml", "name: a\nwidth: 1")
    lab.write("config/model/b.yaml", "name: b\ndepth: 2")
    defaults(lab, "defaults: [_self_, {model: a}]")
    orch("run")
    [old] = lab.statuses()
    assert (
        look("info", "model=a")[0]["state"] == "new"
    )  # Nothing has moved: as in Dora, this is another XP.
    defaults(lab, "defaults: [_self_, {model: b}]")
    assert look("info", "model=a")[0]["sig"] == old.sig
    assert look("info", "model=a", "model.width=2")[0]["state"] == "new"


def test_values_from_the_environment_make_no_equivalent_xps(lab, monkeypatch):
    monkeypatch.setenv("DATA", "one")
    orch("run", "label=${oc.env:DATA}")
    monkeypatch.setenv("DATA", "two")
    defaults(lab, "lr: 0.1")
    assert look("info", "label=${oc.env:DATA}", "lr=0.01")[0]["state"] == "new"


def test_configs_with_the_same_digits_both_run(lab):
    lab.grid("g", "launcher(seed=74759)\nlauncher(seed=77789)")
    first, second = run_grid("g", silent=True)
    assert (first.sig, second.sig[:8], len(second.sig)) == ("3eb933f3", "3eb933f3", 12)
    assert [got(status)["seed"] for status in (first, second)] == [74759, 77789]
    lab.grid("g", "launcher(seed=77789)\nlauncher(seed=74759)")
    assert [status.sig for status in run_grid("g", silent=True)] == [second.sig, first.sig]


def test_equal_configs_in_a_grid_are_warned_of(lab):
    lab.grid("g", "launcher(lr=1)\nlauncher(lr=1.0)\nlauncher(lr=2)\nlauncher(lr=True)")
    (one, other, *rest), told = look("grid", "g", "--dry-run")
    assert f"{one['sig']} (lr=1) = {other['sig']} (lr=1.0)\n" in told
    assert not any(record["sig"] in told for record in rest)


def test_another_default_option_is_drift_even_if_it_shares_no_key(lab):
    lab.write("config/opt/sgd.yaml", "momentum: 0.9")
    lab.write("config/opt/adam.yaml", "eps: 0.1")
    defaults(lab, "defaults: [_self_, {opt: sgd}]")
    [old] = orchestrator.launch()
    orch("launch")
    defaults(lab, "defaults: [_self_, {opt: adam}]\nadded: 1")
    assert look("launch", status=2)[0]["drift"] == {"opt": {"old": "sgd", "new": "adam"}}
    assert look("info", "opt=sgd")[0]["sig"] == old.sig
    orch("launch", "--replace-done", "--on-drift", "keep")
    assert (got(lab.statuses()[0])["opt"], got(lab.statuses()[0])["added"]) == (
        {"momentum": 0.9},
        1,
    )
    orch("launch", status=2)
    orch("launch", "--on-drift", "accept")
    assert got(lab.statuses()[0])["opt"] == {"eps": 0.1}
    (lab.root / "config/opt/adam.yaml").rename(lab.root / "config/opt/adamw.yaml")
    defaults(lab, "defaults: [_self_, {opt: adamw}]\nadded: 1")
    assert "Nothing to submit" in orch("launch").stderr


def test_an_override_that_names_the_new_default_never_gets_the_old_defaults_xp(lab):
    orch("run")
    [old] = lab.statuses()
    defaults(lab, "lr: 0.1")
    orch("run", "lr=0.1", "--clear")
    kept, new = lab.statuses()
    assert (kept.sig, got(kept)["lr"], got(new)["lr"], new.sig[:8]) == (old.sig, 0.01, 0.1, old.sig)
    assert "already finished" in orch("run", "lr=0.1").stderr
    assert look("info")[0]["drift"] == {"lr": {"old": 0.01, "new": 0.1}}


def test_an_excluded_default_that_a_frozen_key_interpolates(lab):
    text = "batch: ${workers}\nworkers: %d\nother: %d\ndora: {exclude: [workers, other]}"
    defaults(lab, text % (1, 1))
    orch("run")
    defaults(lab, text % (1, 2))
    orch("run")
    defaults(lab, text % (2, 2))
    assert look("launch", status=2)[0]["drift"] == {"workers": {"old": 1, "new": 2}}
    orch("launch", "--replace-done", "--on-drift", "keep")
    assert (got(lab.statuses()[0])["workers"], got(lab.statuses()[0])["other"]) == (1, 2)


def test_a_key_that_is_excluded_later_is_frozen_no_longer(lab):
    defaults(lab, "workers: 4")
    orch("run")
    defaults(lab, "workers: 4\ndora: {exclude: [workers]}")
    orch("launch", "workers=8", "--replace-done")
    assert got(lab.statuses()[0])["workers"] == 8


def test_an_added_key_that_became_a_default_finds_its_equivalent_xp(lab):
    orch("run", "+y=5")
    defaults(lab, "lr: 0.01\ny: 5\nz: 1")
    assert "already finished" in orch("run").stderr
