"""Running a job's ranks in the image that `slurm.container` names, under Apptainer or Pyxis."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ...errors import UsageError
from ...secrets.secrecy import revealed
from ..job_spec import JobSpec
from ..shell import shell_word
from .commands import site_settings, slurm
from .mounts import FIRST, LAST, lent_packages, mounts_for, require_bindable

_STARTUP = f"{FIRST}/orchestrator/worker/startup"
"""Its sitecustomize adds LAST to the path of every Python of the job."""
# The image may set PYTHONPATH itself, and neither runtime passes on that a signal is ignored.
_ENTER = (
    f'trap "" USR2; export PYTHONPATH="{_STARTUP}:{FIRST}${{PYTHONPATH:+:$PYTHONPATH}}"; exec "$@"'
)


@dataclass
class Container:
    """What a job's script needs for it."""

    lines: list[str]
    """To run before srun."""
    srun_options: list[str]
    command: list[str]
    """What srun starts, up to the job's Python."""


def setting_that_ends_mounts(settings: Mapping[str, str]) -> str | None:
    """The one by which Slurm's SIGTERM also ends the helper that mounts an image, before a rank has saved."""
    known = {"ProctrackType": "proctrack/linuxproc", "SignalChildrenProcesses": "yes"}
    return next(
        (f"{name}={value}" for name, value in known.items() if settings.get(name) == value), None
    )


class Site:
    """What a cluster offers. Slurm is asked once, and only for what a job needs."""

    @cached_property
    def settings(self) -> dict[str, str]:
        return site_settings()

    @cached_property
    def has_pyxis(self) -> bool:
        return "--container-image" in slurm("srun", "--help")


def _uses_pyxis(image: str, site: Site) -> bool:
    """Raises UsageError if this site has no way to run the image."""
    if os.path.isdir(image) or (image.endswith(".sif") and os.path.exists(image)):
        return False
    if os.path.isabs(image) and not os.path.exists(image):
        raise UsageError(
            f"The image {image} doesn't exist. Build it, or name another as slurm.container. `orch eval`, `predict` "
            "and `export` take the image that the XP trained in, unless the command has slurm.container=IMAGE."
        )
    if not site.has_pyxis and not os.path.isabs(image):
        source = image if "://" in image else f"docker://{image.replace('#', '/')}"
        raise UsageError(
            f"slurm.container is {image!r}, which is no path in the project, and this site has no Pyxis to fetch an "
            f"image. Correct the path, or run `apptainer pull image.sif {shlex.quote(source)}` and name that file."
        )
    return site.has_pyxis


def _expanding(text: str) -> str:
    """A shell word in which only variables mean anything. They expand on the node."""
    parts = re.split(r"(\$\{\w+\}|\$\w+)", text)
    words = [
        f'"${{{part.strip("${}")}-}}"' if at % 2 else shlex.quote(part)
        for at, part in enumerate(parts)
        if part
    ]
    return "".join(words)


def _mount_lines(spec: JobSpec) -> list[str]:
    """Lines that set the variable `mounts`."""
    lines = ["mounts=", 'share() { [ ! -e "$1" ] || mounts+="$1:$1,"; }']
    for target, source, mode in mounts_for(spec):
        lines.append(
            f"mounts+={shlex.quote(f'{source}:{target}:{mode},')}"
            if mode
            else f"share {shlex.quote(str(source))}"
        )
    lines += [f"share {_expanding(folder)}" for folder in (spec.scratch, "$SLURM_TMPDIR") if folder]
    for folder, paths in lent_packages().items():
        words = shlex.join(str(require_bindable(path)) for path in paths)
        lines.append(f'for path in {words}; do mounts+="$path:{folder}/${{path##*/}}:ro,"; done')
    return [*lines, "mounts=${mounts%,}"]


def container_for(spec: JobSpec, site: Site) -> Container | None:
    image, has_gpus = spec.resources.container, bool(spec.resources.gpus)
    if not image:
        return None
    lines = [*_mount_lines(spec), f"export ORCH_JOB_LENT={LAST}"]
    lines.append(
        '[ -n "${PYTHONUSERBASE-}" ] || export PYTHONNOUSERSITE=1'
    )  # Or ~/.local would hide the image's.
    enter, project = shlex.join(["sh", "-c", _ENTER, "orch"]), shlex.quote(str(spec.project))
    if _uses_pyxis(revealed(image), site):
        if (
            has_gpus
        ):  # Enroot gives GPUs only where these are set, as NVIDIA's own images have them.
            lines.append('export NVIDIA_VISIBLE_DEVICES="${NVIDIA_VISIBLE_DEVICES:-all}"')
            lines.append(
                'export NVIDIA_DRIVER_CAPABILITIES="${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}"'
            )
        # Read-only, or what a job writes to a path that isn't bound would vanish with it.
        options = [
            f"--container-image={shell_word(image)}",
            '--container-mounts="$mounts"',
            "--container-readonly",
        ]
        return Container(
            lines,
            [*options, f"--container-workdir={project}", "--no-container-remap-root"],
            [enter],
        )
    unpacks = not os.path.isdir(revealed(image)) and bool(setting_that_ends_mounts(site.settings))
    options = (
        ["--nv"] * has_gpus + ["--unsquash"] * unpacks + ['--bind "$mounts"', f"--pwd {project}"]
    )
    return Container(lines, [], ["apptainer --quiet exec", *options, shell_word(image), enter])
