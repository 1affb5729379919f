"""orch as users install it, used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from manual import Reader
from support import REPOSITORY, shell


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_orch_follows_the_readme_and_the_tutorial(source, tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(
        REPOSITORY,
        copy,
        ignore=shutil.ignore_patterns(".*", "outputs", "dist", "__pycache__", "tests"),
    )
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", copy)
        [target] = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--message=test"]):
            shell(*git, *command)
        target = f"git+file://{copy}"

    # The dependencies are borrowed from this environment. Its .pth files are not read, so its own
    # orch stays unseen.
    prefix = tmp_path / "venv"
    venv.create(prefix)
    packages = shell(
        prefix / "bin/python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
    )
    with open(os.path.join(packages, "borrowed.pth"), "w") as file:
        file.write(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    shell(prefix / "bin/python", "-m", "pip", "install", *options, target)
    shutil.rmtree(copy)
    imported = shell(prefix / "bin/python", "-c", "import orchestrator as o; print(o.__file__)")
    assert imported.startswith(packages)
    assert Path(packages, "hydra_plugins/orch_launcher.py").exists()
    assert not Path(packages, "hydra_plugins/__init__.py").exists()  # It would hide other plugins.

    def dashboard_files(root):
        files = (path for path in Path(root, "orchestrator/dashboard").rglob("*") if path.is_file())
        return {path.relative_to(root) for path in files if path.suffix != ".pyc"}

    assert dashboard_files(packages) == dashboard_files(REPOSITORY)
    assert os.access(f"{packages}/orchestrator/integrations/commands/bin/srun", os.X_OK)

    def orch(*arguments, cwd):
        return subprocess.run(
            [prefix / "bin/orch", *arguments], cwd=cwd, capture_output=True, text=True, check=True
        )

    built_in = orch("grid", "my_grid", "--dry-run", "--json", cwd=tmp_path)
    assert "built-in" in built_in.stderr
    assert len(json.loads(built_in.stdout)) == 4

    if source == "wheel":
        reader = Reader(tmp_path, prefix / "bin")
        assert reader.follow(REPOSITORY / "README.md") > 3
        assert reader.follow(REPOSITORY / "docs/tutorial.md") > 10
