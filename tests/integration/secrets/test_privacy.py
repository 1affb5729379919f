"""No copy that orch makes is readable by more people than its source. Other users really try to read them."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from in_process import orch
from support import Sandbox, shell, unavailable, wait_for

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.secrets.audience import Audience
from orchestrator.secrets.typed import has_typed_credential
from orchestrator.snapshot.provenance import record_provenance
from orchestrator.snapshot.snapshots import take_snapshot

LAB, TEAM = 61100, 61101
READERS = {"stranger": (61001, []), "colleague": (61002, [LAB]), "teammate": (61003, [LAB, TEAM])}
TYPED = "hf_" + "madeUpTypedToken0123456789abcdefgh"


@pytest.fixture
def site(monkeypatch):
    """A folder that everyone can enter, with a home and an XP folder that a lab writes to and everyone reads."""
    if os.getuid():
        unavailable("needs root, to read as other users")
    top, umask = Path(tempfile.mkdtemp()), os.umask(0o002)
    top.chmod(0o755)
    (top / "xps").mkdir()
    give(top / "xps", 0o2775, LAB)
    monkeypatch.setenv("ORCH_DIR", str(top / "xps"))
    yield top
    os.umask(umask)
    shutil.rmtree(top, ignore_errors=True)


@pytest.fixture
def lab(site, monkeypatch):
    sandbox = Sandbox.with_plain_main(site / "home" / "project")
    monkeypatch.chdir(sandbox.root)
    yield sandbox
    sandbox.close()


def give(path, mode, group=-1):
    os.chown(path, -1, group)
    path.chmod(mode)
    return path


def commit():
    shell(
        "sh",
        "-c",
        "git init -q . && git add -A && git -c user.name=a -c user.email=a@b commit -qm first",
    )


def readers(text, folder=None):
    """Who finds the text in some file of the folder, by default the XP folder. They are told each file's name."""
    files = [path for path in Path(folder or os.environ["ORCH_DIR"]).rglob("*") if path.is_file()]
    found = []
    for name, (uid, groups) in READERS.items():
        done = subprocess.run(
            ["grep", "-qsF", text, os.devnull, *files], user=uid, group=uid, extra_groups=groups
        )
        found += [name] * (done.returncode == 0)
    return found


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
        "import creds, method\n\ndef main(cfg):\n    assert creds.TOKEN[0] + method.IDEA[0] == 'ht'\n",
    )
    lab.write("pyproject.toml", '[tool.orch]\nmain = "job:main"\n')
    status = completed()
    assert "A credential is typed into creds.py" in capsys.readouterr().err
    assert list(Path(os.environ["ORCH_DIR"]).glob("snapshots/*/__pycache__/method*"))
    assert readers(TYPED) == [] and readers("the-idea") == ["teammate"]
    assert readers("completed", status.folder) == list(READERS)


@pytest.mark.parametrize(
    ("text", "is_credential"),
    [
        (f"login({TYPED!r})", True),
        ("WANDB_API_KEY=0123456789abcdef0123456789abcdef01234567 python train.py", True),
        ('os.environ["MY_TOKEN"] = "madeUp0123456789xyz"', True),
        ('{"db": {"password": "hunter2!"}}', True),
        ("api_key: madeUp0123456789xyz", True),
        ("url = 'postgres://me:madeUp42@host/db'", True),
        ("-----BEGIN RSA PRIVATE KEY-----\nmadeUp0123456789", True),
        ('os.environ.setdefault("WANDB_API_KEY", "madeUp0123456789xyz")', True),
        ('parser.add_argument("--api-key", type=str, default="madeUp0123456789xyz")', True),
        ("key: ${oc.env:WANDB_API_KEY,madeUp0123456789xyz}", True),
        (r""""source": ["api_key = \"madeUp0123456789xyz\"\n"]""", True),
        ('API_KEY = (\n    "madeUp0123456789xyz"\n)', True),
        ('headers = {"Authorization": "Bearer madeUp0123456789xyz"}', True),
        ("wandb login madeUp0123456789xyz", True),
        ("hf auth login --token madeUp0123456789xyz", True),
        ("password: madeup42", True),
        ('os.getenv("DB_PASSWORD", "madeup42")', True),
        ('fields = ["password", "username"]', False),
        ('password_field = "user_password"; cache_key = "a1b2c3d4e5f6a7b8"', False),
        ("https://oauth2:TOKEN@host/repo", False),
        ('token = os.environ["HF_TOKEN"]', False),
        ("api_key: ${oc.env:WANDB_API_KEY}", False),
        ('pad_token = "<|endoftext|>"; sort_key = "sequence_length"', False),
        ("key = Conv2dBlock3D", False),
        ("password = args.password", False),
        ("postgres://user:password@host/db", False),
        ("task-specific-fine-tuning-Llama3-8B-instruct-v2", False),
    ],
)
def test_which_texts_have_a_credential_typed_into_them(text, is_credential):
    assert has_typed_credential(text.encode()) == is_credential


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


# Records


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


@pytest.mark.parametrize(
    "way", ["grid", "config file", "typed into the config", "typed as an override", "set-up line"]
)
def test_values_from_anywhere_private_close_the_records_and_the_job_script(lab, slurm, way):
    held = "slurm: {gpus: 0, comment: the-site, additional_parameters: {hold: true}}\n"
    lab.write("config/config.yaml", f"x: {TYPED if way == 'typed into the config' else 0}\n{held}")
    if way == "grid":
        give(lab.grid("g", f"launcher(x={TYPED[3:]!r})"), 0o600)
        orch("grid", "g", "--no-monitoring")
    elif way == "config file":
        orch(
            "launch",
            "--config",
            give(lab.write("../mine.yaml", f"x: {TYPED[3:]}\n"), 0o600),
            "--no-tail",
        )
    elif way == "set-up line":
        orchestrator.launch([], slurm={"setup": [f"export HF_TOKEN={TYPED}"]})
    else:
        orch("launch", *[f"x={TYPED}"] * (way == "typed as an override"), "--no-tail")
    assert lab.states() == ["pending"] and readers(TYPED[3:]) == []
    if way != "typed as an override":
        assert readers("the-site", Path(os.environ["ORCH_DIR"], "submissions")) == []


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
