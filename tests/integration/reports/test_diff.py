"""`orch diff`: config, code, packages and metrics."""

import json
import math
import shutil
import sys
from html.parser import HTMLParser

import pytest
from in_process import files_under, orch
from made_up import CONFIG, MARKUP, losses
from recorded import amend, commit, doras, git, with_code

import orchestrator
from orchestrator.config.overrides import to_overrides
from orchestrator.experiment.steps import StepWriter
from orchestrator.reports.comparing import patches


def diff(a, b, *flags):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(orch("diff", a.sig, b.sig, "--json", *flags).stdout, parse_constant=refuse)


def contents(root):
    """Without dates, since git renews that of an object which it would otherwise have to write."""
    return {path: state and state[0] for path, state in files_under(root).items()}


def lines(a, b):
    return [" ".join(line.split()) for line in orch("diff", a.sig, b.sig).stdout.splitlines()]


def test_config_has_the_signatures_keys_first_and_tells_types_apart(shelf):
    a = shelf.add("device=cuda", "label=1", "+old=true", "optim.lr=1")
    b = shelf.add(
        "model=big",
        "label='1'",
        "+new=null",
        "optim.lr=1.0",
        "slurm.gpus=8",
        "optim.betas=[0.9,nan]",
    )
    found = diff(a, b)
    assert found["config"] == {
        "model": {"a": "small", "b": "big"},
        "label": {"a": 1, "b": "1"},
        "optim.lr": {"a": 1, "b": 1.0},
        "optim.betas": {"a": [0.9, 0.95], "b": [0.9, None]},
        "model.width": {"a": 32, "b": 128},
        "old": {"a": True},
        "new": {"b": None},
        "device": {"a": "cuda", "b": "cpu"},
        "slurm.gpus": {"a": 0, "b": 8},
    }
    assert list(found["config"])[-2:] == found["excluded"] == ["device", "slurm.gpus"] and found[
        "groups"
    ] == ["model"]
    assert found["written"]["optim.betas"]["b"] == "[0.9, nan]"
    shown = lines(a, b)
    assert {"model (group) small big", 'label 1 "1"', "optim.lr 1 1.0", "new (none) null"} <= set(
        shown
    )
    assert (
        shown.index("old true (none)")
        < shown.index("Config outside the signature")
        < shown.index("slurm.gpus 0 8")
    )
    assert diff(b, b)["config"] == {}


def test_no_secret_shows_and_resources_from_outside_the_config_do(shelf, monkeypatch):
    xps = []
    for gpus, secret in ((2, "hunter2"), (4, "swordfish")):
        monkeypatch.setenv("KEY", secret)
        xp = shelf.add("label=${oc.env:KEY}", "+slurm.comment=${oc.env:KEY}")
        xps.append(
            amend(
                xp,
                backend="local",
                resources={"gpus": gpus, "comment": secret, "setup": [f"K={secret}"]},
            )
        )
    found = diff(*xps)
    assert found["config"] == {"slurm.gpus": {"a": 2, "b": 4}}
    assert "oc.env" in found["notes"]["config"][0] and "hunter2" not in json.dumps(found)


def test_an_xp_shows_what_it_ran_with_not_todays_defaults_or_a_waiting_attempts(shelf):
    old = shelf.add("seed=1")
    shelf.write("config/config.yaml", CONFIG.replace("0.001", "0.5"))
    shelf.project.composer()
    new = shelf.add("seed=2")
    (shelf.add("seed=1", "device=cuda").latest().folder / "pulse.json").unlink()
    assert diff(old, new)["config"] == {
        "seed": {"a": 1, "b": 2},
        "optim.lr": {"a": 0.001, "b": 0.5},
    }


def test_defaults_that_were_accepted_midway_are_told(shelf):
    shelf.add("seed=1", history=losses(2))
    xp = amend(shelf.add("seed=1"), accepted_drift={"optim.lr": {"old": 0.5, "new": 0.001}})
    told = (
        f"{xp.sig} trained with older defaults until attempt 2: optim.lr was 0.5 and is now 0.001."
    )
    assert diff(xp, shelf.add("seed=2"))["notes"]["config"] == [told]
    assert f"caveat    {told}" in orch("info", xp.sig).stdout


def test_long_values_are_cut_where_they_differ(shelf):
    a, b = (shelf.add(f"label={'x' * 200}{word}{'y' * 200}") for word in ("one", "two"))
    [row] = [line for line in lines(a, b) if line.startswith("label")]
    assert "xoney" in row and "xtwoy" in row and len(row) < 130


def test_metrics_are_compared_last_best_and_at_the_same_epoch(shelf):
    a = shelf.add("seed=1", history=losses(4.0, 3.0), step=20, epochs=2, total_steps=20)
    b = shelf.add("seed=2", history=losses(5.0, 3.5, 1.0, 2.0), step=4, epochs=4, total_steps=4)
    loss = diff(a, b)["metrics"]["valid.loss"]
    assert (loss["a"], loss["b"], loss["difference"]) == (3.0, 2.0, -1.0)
    assert loss["best"] == {
        "a": 3.0,
        "b": 1.0,
        "difference": -2.0,
        "at": {"a": 2, "b": 3},
        "mode": "min",
    }
    assert loss["level"] == {"a": 3.0, "b": 3.5, "difference": 0.5, "at": {"a": 2, "b": 2}}
    assert {"valid.loss last 3 (epoch 2) 2 (epoch 4) -1", "epoch 2 3 3.5 +0.5"} <= set(lines(a, b))
    assert "An epoch is 10 steps in A and 1 in B." in lines(a, b)


def test_odd_metrics_and_the_xps_own_idea_of_best(shelf):
    history = [
        {"valid": {"loss": value, "odd": "fine", "more": {"x": 1}}}
        for value in (1.0, 3.0, math.inf, math.nan)
    ]
    a = shelf.add("seed=1", history=history, step=4, best={"metric": "valid.loss", "mode": "max"})
    b = shelf.add("seed=2", history=[{"valid": {"loss": math.nan, "odd": [1]}, "flat": 2}])
    found = diff(a, b)["metrics"]
    assert found["valid.loss"]["best"] == {
        "a": 3.0,
        "difference": None,
        "at": {"a": 2},
        "mode": "max",
    }
    assert (found["valid.odd"]["b"], found["valid.odd"]["best"], found["flat"]["b"]) == (
        [1],
        None,
        2,
    )
    assert "b" not in found[
        "valid.more.x"
    ] and "valid.loss last nan (epoch 4) nan (epoch 1)" in lines(a, b)
    assert f"{(empty := shelf.add('seed=3')).sig} has no metrics yet." in lines(a, empty)


def test_step_metrics_stand_in_before_the_first_epoch(shelf):
    a, b = shelf.add("seed=1"), shelf.add("seed=2")
    for xp, steps in ((a, 3), (b, 5)):
        writer = StepWriter(xp.latest().folder, 0)
        for step in range(1, steps + 1):
            writer.write(step, {"loss": steps * 10.0 - step})
        writer.close()
    assert {"step.loss last 27 (step 3) 45 (step 5) +18", "step 3 27 47 +20"} <= {
        line.replace(", best", "") for line in lines(a, b)
    }


@pytest.mark.parametrize("source", ["snapshots", "git"])
def test_the_patch_turns_the_code_of_one_into_the_others(shelf, source, tmp_path):
    for name, text in {
        "train.py": "a = 1\nb = 2\n",
        "gone.py": "x\n",
        "run.sh": "ls\n",
        ".env": "K=hunter2",
    }.items():
        shelf.write(name, text)
    commit(shelf.root.parent)  # The project is a folder of its repository.
    shelf.write("train.py", "a = 1\nb = 3\n")
    a = with_code(shelf, shelf.add("seed=1"), snapshot=source == "snapshots")
    before = shutil.copytree(shelf.root, tmp_path.parent / f"{tmp_path.name}-before")
    (shelf.root / "gone.py").unlink()
    (shelf.root / "run.sh").chmod(0o755)
    shelf.write(".env", "K=swordfish")
    commit(shelf.root.parent)
    for name, text in {
        "train.py": "a = 1\nb = 4",
        "é.py": "same\n",
        "twin.py": "same\n",
        "w.bin": "\0\1",
    }.items():
        shelf.write(name, text)
    b = with_code(shelf, shelf.add("seed=2"), snapshot=True)
    shelf.write("train.py", "edited since")
    untouched = contents(tmp_path)
    code = diff(a, b)["code"]
    assert contents(tmp_path) == untouched
    assert (code["source"], code["same"], code["is_cut"]) == (source, False, False)
    assert {
        file["name"]: file["why_not_shown"] or (file["added"], file["removed"])
        for file in code["files"]
    } == {
        "gone.py": (0, 1),
        "run.sh": (0, 0),
        "train.py": (1, 1),
        "twin.py": (1, 0),
        "é.py": (1, 0),
        **{"w.bin": "binary"} | ({".env": "it may hold secrets"} if source == "git" else {}),
    }
    assert "hunter2" not in json.dumps(code)
    (before / "patch").write_text(code["patch"])
    git(before, "apply", "patch")
    assert (before / "train.py").read_text() == "a = 1\nb = 4" and (
        before / "é.py"
    ).read_text() == "same\n"
    assert not (before / "gone.py").exists() and (before / "run.sh").stat().st_mode & 0o100


def test_code_is_never_called_the_same_when_that_is_not_known(shelf):
    a, b = (with_code(shelf, shelf.add(f"seed={seed}")) for seed in (1, 2))
    assert diff(a, b)["code"]["same"] is None
    assert {
        "Code: not known",
        f"Of {a.sig}: it has no snapshot, and no commit was recorded.",
    } <= set(lines(a, b))
    shelf.write(".env", "K=1")
    commit(shelf.root)
    with_code(shelf, a), with_code(shelf, b)
    assert "Code: the same, by their commits and diffs" in lines(a, b)
    code = diff(a, amend(with_code(shelf, shelf.add("seed=3")), backend="local"))["code"]
    assert code["same"] is None and "as it was when the job started" in code["note"]
    shelf.write(".env", "K=2")
    code = diff(a, with_code(shelf, b))["code"]
    assert (
        code["same"] is None
        and f"The changes that {b.sig} had in .env were not recorded." == code["note"]
    )
    shelf.write("new.py", "x")
    lost = commit(shelf.root)
    with_code(shelf, b)
    shutil.rmtree(shelf.root / ".git")
    code = diff(a, b)["code"]
    assert (code["same"], code["patch"]) == (
        None,
        None,
    ) and f"{lost[:10]} is not in the project's" in code["note"]


def test_git_stands_in_for_a_deleted_snapshot_and_a_damaged_one_is_not_believed(shelf):
    commit(shelf.root)
    shelf.write("train.py", "one\n")
    a = with_code(shelf, shelf.add("seed=1"), snapshot=True)
    shelf.write("train.py", "two\n")
    b = with_code(shelf, shelf.add("seed=2"), snapshot=True)
    snapshot = shelf.project.store.snapshot(b.latest().spec.snapshot)
    (snapshot / "train.py").unlink()
    (snapshot / "train.py").write_text("six\n")
    assert "changed train.py its stored copy is damaged" in lines(a, b)
    shutil.rmtree(snapshot)
    assert {"-one", "+two", "Code: 1 file changed, +1 -1, by their commits and diffs"} <= set(
        lines(a, b)
    )


def test_a_long_patch_is_cut_unless_all_is_asked_for(shelf, monkeypatch):
    monkeypatch.setattr(patches, "MAX_FILES", 3)
    a = with_code(shelf, shelf.add("seed=1"), snapshot=True)
    files = {
        "a.txt": "x" * 9000 + "\n" + "line\n" * 999,
        "b.txt": "line\n" * 6000,
        "c.txt": "x" * 300_000,
    }
    for name, text in (files | {"d.txt": "d\n", "e.txt": "e\n"}).items():
        shelf.write(name, text)
    b = with_code(shelf, shelf.add("seed=2"), snapshot=True)
    cut, full = diff(a, b)["code"], diff(a, b, "--full")["code"]
    assert [file["why_not_shown"] for file in cut["files"]] == [
        None,
        "large",
        "large",
        None,
        "not read",
    ]
    assert "b.txt (large)" in cut["note"] and "--full" in cut["note"] and full["note"] is None
    assert cut["is_cut"] and cut["patch"].count("\n") == 400 and len(cut["patch"]) < 5000
    assert not full["is_cut"] and [file["added"] for file in full["files"]] == [1000, 6000, 1, 1, 1]
    assert any("--full" in line for line in lines(a, b))


def test_attempts_that_ran_other_code_and_package_versions(shelf, monkeypatch):
    shelf.write("../old/left_pad-1.0.dist-info/METADATA", "")
    shelf.write("../new/left_pad-2.0.dist-info/METADATA", "")
    shelf.write("../new/extra-3.dist-info/METADATA", "")
    monkeypatch.syspath_prepend(shelf.root.parent / "old")
    a = with_code(shelf, shelf.add("seed=1"), snapshot=True)
    shelf.write("train.py", "mended")
    with_code(shelf, shelf.add("seed=1"), snapshot=True)
    monkeypatch.syspath_prepend(shelf.root.parent / "new")
    found = diff(a, with_code(shelf, shelf.add("seed=2"), snapshot=True))
    assert found["packages"] == {"extra": {"b": "3"}, "left-pad": {"a": "1.0", "b": "2.0"}}
    assert (
        found["code"]["same"]
        and f"Attempt 1 of {a.sig} ran other code than attempt 2" in found["code"]["note"]
    )


def test_xps_that_dora_made(shelf):
    a = doras(shelf, "aaaa0000", ["--lr=0.1", "--batch-size", "4"], losses(2.0))
    b = doras(shelf, "bbbb0000", ["--lr=0.2"], losses(1.0))
    found = diff(a, b)
    assert found["config"] == {"lr": {"a": 0.1, "b": 0.2}, "batch_size": {"a": 4}}
    assert found["metrics"]["valid.loss"]["difference"] == -1
    assert {"Packages: not known", "Code: not known"} <= set(lines(a, b))
    for xp, value in ((a, 1), (b, 2)):
        text = f"workers: {value}\nday: 2024-01-0{value}\ndora: {{exclude: [workers]}}"
        shelf.write(f"outputs/xps/{xp.sig}/.hydra/config.yaml", text)
    found = diff(a, b)
    assert found["config"]["day"] == {"a": "2024-01-01", "b": "2024-01-02"} and found[
        "excluded"
    ] == ["workers"]


def test_damaged_files_leave_the_rest_of_the_comparison(shelf):
    commit(shelf.root)
    shelf.write("train.py", "one\n")
    a, b = (
        with_code(shelf, shelf.add(f"seed={seed}", history=losses(1.0)), snapshot=True)
        for seed in (1, 2)
    )
    for path in [path for path in a.folder.rglob("*.*") if path.is_file()]:
        whole = path.read_text()
        path.write_text(whole[: len(whole) // 2] + ": [")
        found = diff(a, b)
        assert found["config"]["seed"]["b"] == 2 and found["metrics"]["valid.loss"]["b"] == 1.0, (
            path
        )
        assert lines(a, b)[1].startswith(f"B {b.sig} completed") and orch("info", a.sig).stdout
        path.write_text(whole)


def test_users_text_stays_text_and_colour_is_for_a_terminal(shelf, capsys, monkeypatch):
    a = with_code(shelf, shelf.add(history=[{"valid": {MARKUP: MARKUP}}]), snapshot=True)
    shelf.write(f"{MARKUP}.py", f"{MARKUP}</pre><script>\n")
    b = with_code(shelf, shelf.add(*to_overrides({"label": MARKUP}, ())), snapshot=True)
    assert "\x1b" not in (text := orch("diff", a.sig, b.sig).stdout) and "+<img src=x" in text
    difference, tags, parser = orchestrator.diff(a.sig, b.sig), set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(difference._repr_html_())
    assert (
        tags == {"div", "h4", "table", "tr", "th", "td", "p", "pre", "span"}
        and f"{difference}\n" == text
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    orchestrator.cli.commands.diff.diff(a.sig, b.sig)
    assert "\x1b[32m+<img" in capsys.readouterr().out


def test_xps_are_named_by_a_start_or_a_job_id(shelf):
    a, b = shelf.add("seed=1"), amend(shelf.add("seed=2"), job_id="41_3")
    assert json.loads(orch("diff", a.sig[:6], "41_3", "--json").stdout)["b"] == b.sig
    assert "No XP has the signature 'nope'" in orch("diff", a.sig, "nope", status=2).stderr
