"""No copy that orch makes has more readers than its source. Other users really try to read."""

import json
import os
from pathlib import Path

import pytest
from in_process import orch
from other_readers import LAB, READERS, TEAM, TYPED, give, open_site, readers
from support import Sandbox, shell, wait_for

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.secrets.audience import Audience
from orchestrator.snapshot.provenance import record_provenance
from orchestrator.snapshot.snapshots import take_snapshot

pytestmark = pytest.mark.fresh_composers


@pytest.fixture
def site(monkeypatch):
    yield from open_site(monkeypatch)


@pytest.fixture
def lab(site, monkeypatch):
    sandbox = Sandbox.with_plain_main(site / "home" / "project")
    monkeypatch.chdir(sandbox.root)
    yield sandbox
    sandbox.close()


def commit():
    shell(
        "sh",
        "-c",
        "git init -q . && git add -A && git -c user.name=a -c user.email=a@b commit -qm first",
    )


def stored_code():
    project = find_project()
    return project.store.snapshot(take_snapshot(project)), project.store.provenance(
        record_provenance(project)
    )


def completed(*overrides):
    [status] = orchestrator.launch(overrides)
    wait_for(lambda: not orchestrator.info(status.sig).live)
    status = orchestrator.info(status.sig)
    assert status.state == "completed", status.exit_record
    return status


CLOSINGS = [
    ("file", 0o644, -1, ["stranger", "colleague", "teammate"]),
    ("file", 0o600, -1, []),
    ("file", 0o640, LAB, ["colleague", "teammate"]),
    ("file", 0o640, TEAM, ["teammate"]),
    ("folder", 0o700, -1, []),
    ("folder", 0o750, TEAM, ["teammate"]),
    ("home", 0o700, -1, []),
    ("home", 0o750, LAB, ["colleague", "teammate"]),
]


def close(file, site, what, mode, group):
    give({"file": file, "folder": file.parent, "home": site / "home"}[what], mode, group)


@pytest.mark.parametrize(("what", "mode", "group", "allowed"), CLOSINGS)
def test_a_snapshot_and_a_diff_have_the_readers_of_their_source(
    lab, site, what, mode, group, allowed
):
    commit()
    close(lab.write("notes/plan.txt", "the-plan\n"), site, what, mode, group)
    snapshot, provenance = stored_code()
    assert (
        readers("the-plan", lab.root)
        == readers("the-plan", snapshot)
        == readers("the-plan", provenance)
        == allowed
    )
    assert (
        "the-plan"
        in (snapshot / "notes/plan.txt").read_text() + (provenance / "diff.patch").read_text()
    )


def test_one_private_file_closes_neither_the_rest_of_the_snapshot_nor_the_diff(lab):
    commit()
    give(lab.write("key.json", "the-key\n"), 0o600)
    (lab.root / "link.py").symlink_to(give(lab.write("../elsewhere.py", "'linked-code'\n"), 0o600))
    lab.write("new.py", "'open-code'\n")
    snapshot, provenance = stored_code()
    assert readers("the-key") == readers("linked-code") == []
    assert readers("open-code", snapshot) == readers("open-code", provenance) == list(READERS)
    assert json.loads((provenance / "provenance.json").read_text())["omitted"] == ["key.json"]


def test_a_file_that_was_closed_since_gets_a_snapshot_of_its_own(lab):
    file = lab.write("plan.txt", "the-plan\n")
    first, _ = stored_code()
    give(file, 0o600)
    second, _ = stored_code()
    assert second != first and readers("the-plan", second) == [] and stored_code()[0] == second


def test_a_diff_shows_nothing_of_a_private_history(lab):
    lab.write("old.txt", "withdrawn\n")
    commit()
    give(lab.root / ".git", 0o700)
    (lab.root / "old.txt").unlink()
    assert (
        "withdrawn" in (stored_code()[1] / "diff.patch").read_text() and readers("withdrawn") == []
    )


def test_a_job_runs_with_private_modules_and_their_bytecode_stays_private(lab, monkeypatch, capsys):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    commit()
    lab.write("creds.py", f"TOKEN = {TYPED!r}\n")
    give(lab.write("method.py", "IDEA = 'the-idea'\n"), 0o640, TEAM)
    lab.write(
        "job.py",
        "import creds, method\n\ndef main(cfg):\n"
        "    assert creds.TOKEN[0] + method.IDEA[0] == 'ht'\n",
    )
    lab.write("pyproject.toml", '[tool.orch]\nmain = "job:main"\n')
    status = completed()
    assert "A credential is typed into creds.py" in capsys.readouterr().err
    assert list(Path(os.environ["ORCH_DIR"]).glob("snapshots/*/__pycache__/method*"))
    assert readers(TYPED) == [] and readers("the-idea") == ["teammate"]
    assert readers("completed", status.folder) == list(READERS)


def test_a_binary_file_with_a_credential_stays_out_of_the_diff(lab):
    commit()
    (lab.root / "state.pkl").write_bytes(b"\0\x80 " + TYPED.encode() + b"\0")
    snapshot, provenance = stored_code()
    assert not (provenance / "diff.patch").exists() and readers(TYPED, snapshot) == []


def test_only_the_modules_can_be_taken_of_a_project_that_takes_no_snapshots(lab):
    lab.write(
        "pyproject.toml",
        '[tool.orch]\nmain = "plain:main"\nsnapshot = {enabled = false, max_files = 1}\n',
    )
    for name in ("pkg/__init__.py", "pkg/table.bin", "data/rows.txt"):
        lab.write(name, "0\n")
    project = find_project()
    record = (
        project.store.snapshot(take_snapshot(project, only_modules=True)) / ".orch-snapshot.json"
    )
    assert list(json.loads(record.read_text())["files"]) == ["pkg/__init__.py", "plain.py"]
    assert take_snapshot(project) is None


def test_a_token_cache_is_for_the_readers_of_its_data(site):
    from types import SimpleNamespace

    from orchestrator.recipes.hf.cache import Tokenizing

    encoder = SimpleNamespace(
        layouts=None, encode=lambda samples: [[7, 8]] * len(samples), fit=lambda item, *_: [item]
    )
    tokenizing = Tokenizing(encoder, lambda _, value: [SimpleNamespace(format="text")], 1)
    (data := site / "rows.jsonl").write_text('{"text": "a"}\n')
    tokenizing.build([data], site / "xps" / "tokens", "datasource.train", Audience(group=TEAM))
    assert readers("\x07") == ["teammate"]


@pytest.mark.parametrize(("what", "mode", "group", "allowed"), CLOSINGS)
def test_an_xps_records_have_the_readers_of_its_config(lab, site, what, mode, group, allowed):
    lab.write(
        "config/config.yaml", "defaults: [{data: own}, _self_]\nx: 0\ngate: null\nfail: false\n"
    )
    close(lab.write("config/data/own.yaml", "cohort: the-cohort\n"), site, what, mode, group)
    said = orch("run").stderr
    assert readers("the-cohort") == readers("completed") == allowed
    assert ("Only you" in said) == (allowed != list(READERS))
    [attempt] = site.glob("xps/xps/*/attempts/1/attempt.json")
    assert "the-cohort" in attempt.read_text()


def test_a_private_config_that_an_xp_does_not_use_leaves_it_open(lab):
    give(lab.write("config/data/own.yaml", "cohort: the-cohort\n"), 0o600)
    orch("run")
    assert readers("completed") == list(READERS)


def test_a_credential_in_the_overrides_is_not_shared(lab, site):
    lab.write(
        "config/config.yaml", f"x: 0\ngate: null\nfail: false\ndora: {{shared: {site}/shared}}\n"
    )
    plain, typed = orchestrator.run(["x=harmless"]), orchestrator.run([f"x={TYPED}"])
    assert readers("harmless", site / "shared") == list(READERS) and readers(TYPED, site) == []
    assert (
        orch("share", plain.sig).stdout
        and "has a credential" in orch("share", typed.sig, status=2).stderr
    )


def test_an_xp_is_closed_when_it_runs_again_with_a_config_that_is_private_now(lab):
    orch("run", "fail=true", status=1)
    give(
        lab.write("config/config.yaml", "x: 0\ngate: null\nfail: false\nadded: the-cohort\n"), 0o600
    )
    orch("run", "fail=true", status=1)
    assert len(lab.statuses()[0].attempts) == 2 and readers("the-cohort") == []


def test_a_private_config_is_not_written_into_another_users_open_xp(lab):
    orch("run", "fail=true", status=1)
    os.chown(lab.statuses()[0].folder, READERS["colleague"][0], -1)
    give(
        lab.write("config/config.yaml", "x: 0\ngate: null\nfail: false\nadded: the-cohort\n"), 0o600
    )
    with pytest.raises(
        UsageError, match="belongs to user 61002, and its readers would see your config"
    ):
        orchestrator.run(["fail=true"])
    assert readers("the-cohort") == []


def test_exports_predictions_and_trackers_of_a_private_xp_are_private(site, monkeypatch):
    sandbox = Sandbox(site / "work")
    monkeypatch.chdir(sandbox.root)
    small = ["optim.epochs=1", "optim.updates_per_epoch=1"]
    status = orchestrator.run(small, recipe="lm", config="tiny")
    (site / "out").mkdir()
    prompts = give(sandbox.write("prompts.jsonl", '"the prompt"\n'), 0o640, TEAM)
    orch("predict", status.sig, "--input", prompts, "--output", site / "out/answers.jsonl")
    assert readers("the prompt", site / "out") == ["teammate"]
    give(status.folder, 0o700)
    orch("export", status.sig, site / "out/model")
    orch("sync", "--to", "tensorboard")
    assert (site / "out/model/config.yaml").exists() and list(
        site.glob("xps/trackers/tensorboard/**/events*")
    )
    assert readers("updates_per_epoch", site) == []
