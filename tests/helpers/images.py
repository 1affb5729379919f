"""A real container image, made from this machine's shells and Python, without Slurm or orch."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

TORCH_AND_ITS_NEEDS = (
    "torch torchgen functorch numpy numpy.libs sympy mpmath networkx jinja2 markupsafe filelock"
)
TORCH_MOUNT = f"{Path(find_spec('torch').origin).parents[1]}:/large:ro"
"""With this mount the image has torch, which would take a minute to pack."""


def _copy_with_libraries(programs, root):
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {*map(str, programs), *re.findall(r"(/\S+) \(0x", linked)}:
        (copy := root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def build_image(folder):
    """Build `image.sif`, and the same as the folder `root`, with a package `only_in_image`."""
    root, python, library = (
        folder / "root",
        Path(sys.executable).resolve(),
        Path(sysconfig.get_path("stdlib")),
    )
    unneeded = shutil.ignore_patterns(
        "test", "*-packages", "config-*", "sitecustomize.*", "idlelib", "ensurepip"
    )
    shutil.copytree(library, own := root / library.relative_to("/"), ignore=unneeded)
    of_torch = Path(find_spec("torch").origin).parent / "lib/libtorch_cpu.so"
    linked = subprocess.run(["ldd", of_torch], capture_output=True, text=True).stdout
    of_system = re.findall(r" (/(?:usr/)?lib\S+) \(0x", linked)
    programs = [python, "/bin/sh", "/bin/bash", *of_system, *library.glob("lib-dynload/*.so")]
    _copy_with_libraries(programs, root)
    (root / "bin/python3").symlink_to(python)
    for name in TORCH_AND_ITS_NEEDS.split():
        (own / name).symlink_to(f"/large/{name}")
    (own / "only_in_image.py").touch()
    (own / "only_in_image-1.2.dist-info").mkdir()
    for name in ("etc", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("passwd", "group", "hosts"):
        (root / "etc" / name).touch()
    subprocess.run(
        ["apptainer", "-q", "build", "--mksquashfs-args=-comp lz4", folder / "image.sif", root],
        check=True,
    )
    return folder / "image.sif"
