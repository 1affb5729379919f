"""Cluster profiles: which applies, what it changes, and telling that Slurm is there."""

import os

import pytest
from in_process import orch

import orchestrator
from orchestrator.backends.registry import choose_backend
from orchestrator.errors import BackendError
from orchestrator.project.clusters import resolve_resources
from orchestrator.project.discovery import find_project
from orchestrator.project.paths import data_path, locate_sources

PROFILES = """
    [tool.orch]
    main = "plain:main"

    [tool.orch.clusters.sandbox]
    dir = "$TEST_SCRATCH/xps"
    partition = "quick"
    partitions = { quick = "dev", cheap = "scavenge" }
    account = "lab"
    setup = ["module load site"]
    exclude = "node1"
    paths = { "/data" = "/mnt/data", "/data/big" = "$TEST_SCRATCH/big" }
    slurm = { time = 7 }

    [tool.orch.clusters.other]
    dir = "elsewhere"
    account = "guest"
    backend = "local"
"""


@pytest.fixture
def profiles(plain, monkeypatch, tmp_path):
    plain.write("pyproject.toml", PROFILES)
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path / "scratch"))
    return plain


def test_orch_cluster_selects_a_profile_and_orch_dir_wins(profiles, monkeypatch, tmp_path):
    monkeypatch.delenv("ORCH_BACKEND")
    monkeypatch.setenv("ORCH_CLUSTER", "other")
    project = find_project()
    assert (project.store.folder, choose_backend(project)[0]) == (
        profiles.root / "elsewhere",
        "local",
    )
    assert (
        resolve_resources({"account": "default"}, project.profile, {}, project.root).account
        == "guest"
    )
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "mine"))
    assert find_project().store.folder == tmp_path / "mine"
    monkeypatch.setenv("ORCH_CLUSTER", "othre")
    assert "Did you mean 'other'" in orch("launch", "--dry-run", status=2).stderr


def test_the_users_file_adds_to_the_projects_profile(profiles, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_CLUSTER", "sandbox")
    file = tmp_path / "user-config/orch/clusters.toml"
    file.parent.mkdir(parents=True)
    file.write_text('[Sandbox]\naccount = "me"\npartitions = { quick = "urgent" }\n')
    profile = find_project().profile
    assert (profile.account, profile.setup) == ("me", ["module load site"])
    assert profile.partitions == {"quick": "urgent", "cheap": "scavenge"}
    for text, words in [
        ("acount = 'me'", "Did you mean 'account'"),
        ("slurm.tme = 1", "clusters.sandbox.slurm.tme"),
    ]:
        file.write_text(f"[sandbox]\n{text}\n")
        assert words in orch("status", status=2).stderr


def test_data_paths_are_mapped_for_the_site(profiles, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_CLUSTER", "sandbox")
    root, paths = profiles.root, find_project().profile.paths
    assert data_path("/data/big/a", root, paths) == tmp_path / "scratch/big/a"
    sources = {
        "train": ["/data/a", "/database/a", "config/a"],
        "valid": "s3://data/a",
        "name": "wikitext",
    }
    assert locate_sources(sources, root, paths) == sources | {
        "train": ["/mnt/data/a", "/database/a", f"{root}/config/a"]
    }


@pytest.mark.parametrize("conf", ["ClusterName=down\n", ""])
@pytest.mark.parametrize("with_profiles", [False, True])
def test_a_cluster_that_does_not_answer_is_an_error(
    plain, monkeypatch, tmp_path, conf, with_profiles
):
    if with_profiles:
        plain.write("pyproject.toml", PROFILES)
    for name in ("sbatch", "sinfo", "scontrol", "squeue", "sacct"):
        plain.write(
            f"bin/{name}", "#!/bin/sh\necho Unable to contact slurm controller >&2\nexit 1\n"
        ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{plain.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", str(plain.write("slurm.conf", conf)))
    monkeypatch.delenv("ORCH_BACKEND")
    with pytest.raises(BackendError, match="scontrol ping"):
        orchestrator.launch(["x=1"])
    assert "Unable to contact" in orch("launch", "x=1", status=1).stderr
    assert not (plain.root / "outputs").exists()


@pytest.mark.parametrize(
    ("answer", "chosen"),
    [("Slurmctld(primary) at c is UP", "slurm"), ("DNS SRV lookup failed", "local")],
)
def test_a_login_node_without_a_slurm_conf_asks_slurm(plain, monkeypatch, answer, chosen):
    for name in ("sbatch", "scontrol"):
        plain.write(f"bin/{name}", f"#!/bin/sh\necho '{answer}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(plain.root / "bin"))
    monkeypatch.setattr("orchestrator.project.clusters._SLURM_CONFS", ())
    for name in ("ORCH_BACKEND", "SLURM_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert choose_backend(find_project())[0] == chosen
