"""Running a job's ranks in the image that `slurm.container` names, under Apptainer or Pyxis."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import UsageError
from ...secrets import revealed
from ..job_spec import JobSpec
from ..shell import shell_word
from .commands import Site
from .mounts import FIRST, LAST, lent_packages, mounts_for, require_bindable

_STARTUP = f"{FIRST}/orchestrator/worker/startup"
"""Its sitecustomize adds LAST to the path of every Python of the job."""
_SET_PATH = f'export PYTHONPATH="{_STARTUP}:{FIRST}${{PYTHONPATH:+:$PYTHONPATH}}"'
_ENTER = shlex.join(["sh", "-c", f'trap "" USR2; {_SET_PATH}; exec "$@"', "orch"])
"""Runs in the image, which may set PYTHONPATH itself. No runtime keeps a signal ignored."""


@dataclass
class Container:
    """What a job's script needs to run its ranks in an image."""

    lines: list[str]
    """To run before srun."""
    srun_options: list[str]
    command: list[str]
    """What srun starts, up to the job's Python."""


def container_for(spec: JobSpec, site: Site) -> Container | None:
    """How to run the job's image, if it has one. Raises UsageError if this site can't."""
    image = spec.resources.container
    if not image:
        return None
    lines = [
        *_mount_lines(spec),
        f"export ORCH_JOB_LENT={LAST}",
        # Or the packages in ~/.local would hide the image's.
        '[ -n "${PYTHONUSERBASE-}" ] || export PYTHONNOUSERSITE=1',
    ]
    _require_runnable(revealed(image), site)
    if _is_for_apptainer(revealed(image)) or not site.has_pyxis:
        return _with_apptainer(spec, image, lines, site)
    return _with_pyxis(spec, image, lines)


def setting_that_ends_mounts(settings: Mapping[str, str]) -> str | None:
    """The setting, if any, by which Slurm's SIGTERM also ends the helper that mounts an image.

    The image would then be gone before a rank has saved.
    """
    harmful = {"ProctrackType": "proctrack/linuxproc", "SignalChildrenProcesses": "yes"}
    for name, value in harmful.items():
        if settings.get(name) == value:
            return f"{name}={value}"
    return None


def _is_for_apptainer(image: str) -> bool:
    """Whether the image is a folder or a SIF file, which Pyxis can't run."""
    return os.path.isdir(image) or (image.endswith(".sif") and os.path.exists(image))


def _require_runnable(image: str, site: Site) -> None:
    """Refuse a path that doesn't exist, and a name in a registry where nothing can fetch it."""
    if os.path.isabs(image):
        if not os.path.exists(image):
            raise UsageError(
                f"The image {image} doesn't exist. Build it, or name another as slurm.container. "
                "`orch eval`, `predict` and `export` take the image that the XP trained in, "
                "unless the command has slurm.container=IMAGE."
            )
    elif not _is_for_apptainer(image) and not site.has_pyxis:
        source = image if "://" in image else f"docker://{image.replace('#', '/')}"
        raise UsageError(
            f"slurm.container is {image!r}, which is no path in the project, and this site has no "
            "Pyxis to fetch an image. Correct the path, or run "
            f"`apptainer pull image.sif {shlex.quote(source)}` and name that file."
        )


def _with_apptainer(spec: JobSpec, image: str, lines: list[str], site: Site) -> Container:
    command = ["apptainer --quiet exec"]
    if spec.resources.gpus:
        command.append("--nv")
    if not os.path.isdir(revealed(image)) and setting_that_ends_mounts(site.settings):
        command.append("--unsquash")
    command += ['--bind "$mounts"', f"--pwd {shlex.quote(str(spec.project))}"]
    return Container(lines, [], [*command, shell_word(image), _ENTER])


def _with_pyxis(spec: JobSpec, image: str, lines: list[str]) -> Container:
    if spec.resources.gpus:  # Enroot gives GPUs only where these are set, as in NVIDIA's images.
        lines = [
            *lines,
            'export NVIDIA_VISIBLE_DEVICES="${NVIDIA_VISIBLE_DEVICES:-all}"',
            'export NVIDIA_DRIVER_CAPABILITIES="${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}"',
        ]
    options = [
        f"--container-image={shell_word(image)}",
        '--container-mounts="$mounts"',
        "--container-readonly",  # Or what a job writes to a path that isn't bound would vanish.
        f"--container-workdir={shlex.quote(str(spec.project))}",
        "--no-container-remap-root",
    ]
    return Container(lines, options, [_ENTER])


def _expanding_word(text: str) -> str:
    """A shell word in which only variables mean anything. They expand on the node."""
    words = []
    for position, part in enumerate(re.split(r"(\$\{\w+\}|\$\w+)", text)):
        is_variable = position % 2 == 1
        if part:
            words.append(f'"${{{part.strip("${}")}-}}"' if is_variable else shlex.quote(part))
    return "".join(words)


def _mount_lines(spec: JobSpec) -> list[str]:
    """Lines that set the shell variable `mounts`."""
    lines = ["mounts=", 'share() { [ ! -e "$1" ] || mounts+="$1:$1,"; }']
    for target, source, mode in mounts_for(spec):
        if mode:
            lines.append("mounts+=" + shlex.quote(f"{source}:{target}:{mode},"))
        else:
            lines.append(f"share {shlex.quote(str(source))}")
    for scratch in filter(None, (spec.scratch, "$SLURM_TMPDIR")):
        lines.append(f"share {_expanding_word(scratch)}")
    for folder, paths in lent_packages().items():
        words = shlex.join(str(require_bindable(path)) for path in paths)
        lines.append(f'for path in {words}; do mounts+="$path:{folder}/${{path##*/}}:ro,"; done')
    return [*lines, "mounts=${mounts%,}"]
