"""The sbatch script of a `JobSpec`.

submitit's executors pickle a function and move the pickle into place after `sbatch` returns, which
a killed launcher leaves half done. So orch writes its own script, and keeps what the job needs in
JSON beforehand.
"""

import math
import os
import re
import shlex
import sys
from typing import Any

from ...config.resources import Resources, node_names, seconds_of
from ...errors import UsageError
from ...secrets import revealed
from ...text import printable
from .. import tails
from ..job_spec import JobSpec
from ..log_causes import SETUP_FAILED
from ..running import RANKS
from ..shell import has_reference, has_secrets, prelude, python_word, shell_line, shell_word
from . import relay
from .container import Container
from .layout import NodeLayout, PackLayout

LINK = "ORCH_JOB_LINK"
"""With `slurm.dependents`, the job's place in its chain."""
STARTS = "ORCH_JOB_STARTS"
"""In a successor, how often the jobs that it takes over from had started."""

_COMMAND = "# command"
_STEPS = "orchestrator.backends.slurm.steps"
_SECRET_OPTION = "# On sbatch's command line: "
"""Marks an option that names a secret. An #SBATCH line can't refer to a variable."""
_RESERVED = ("array", "output", "error", "wrap", "wait", "test-only", "clusters")
_SITE_OPTIONS = ("partition", "account", "qos", "reservation", "wckey", "comment")
_IGNORE_USR2 = ["bash", "-c", 'trap "" USR2; exec "$@"', "orch"]
"""The time limit's warning mustn't kill a worker that has no handler yet. It has a clock too."""


def render(
    spec: JobSpec,
    layout: NodeLayout,
    container: Container | None = None,
    link: int = 0,
    after: str | None = None,
) -> str:
    """The script that `sbatch` is given.

    Args:
        link: With `slurm.dependents`, the job's place in its chain.
        after: The id of the job before it in that chain.
    """
    options = _options(spec, layout)
    if link < spec.resources.dependents:
        options.pop("requeue", None)
        options["no-requeue"] = True
    if after:
        options["dependency"] = f"afternotok:{after}"
    for path in map(str, (spec.folder, spec.project)):
        if "\\" in path or printable(path) != path:
            raise UsageError(
                f"Slurm can't use the path {path!r}, with a backslash or control character. "
                "Move it."
            )
    header, setup = option_lines(options)
    if "export" in options or "SBATCH_EXPORT" in os.environ:
        # Or srun would keep even the script's variables from the ranks.
        setup.append("export SLURM_EXPORT_ENV=ALL")
    # One of slurm.dependents takes over from a job that fails, which is no end.
    tail = tails.CALL if link == spec.resources.dependents else f"[ $status != 0 ] || {tails.CALL}"
    setup += _setup_lines(spec, tail)
    if link:
        setup.append(f"export {LINK}={link}")
    lines = ["#!/bin/bash", "", "# Parameters", *header]
    if setup:
        lines += ["", "# setup", *setup]
    lines += ["", _COMMAND, "export SUBMITIT_EXECUTOR=slurm"]
    lines += _srun_lines(spec, layout, options.get("cpus-per-task"), container)
    if spec.has_tail:
        if container:
            lines.pop()  # Its `exit`.
        else:
            lines[-1] += " && status=0 || status=$?"
        lines += [tail, "exit $status"]
    return "\n".join(lines) + "\n"


def option_lines(options: dict[str, Any]) -> tuple[list[str], list[str]]:
    """A script's #SBATCH lines, and the lines that stand for the options that name secrets."""
    header = [
        _header_line(name, value)
        for name, value in sorted(options.items())
        if not has_reference(value)
    ]
    with_secrets = [
        f"{_SECRET_OPTION}--{name}={printable(value)}"
        for name, value in options.items()
        if has_reference(value)
    ]
    return header, with_secrets


def site_options(resources: Resources) -> dict[str, Any]:
    """The options that say where a job may run and who pays, and not what it gets."""
    options = vars(resources) | _passed_through(resources)
    return {name: options[name] for name in _SITE_OPTIONS if options.get(name)}


def render_successor(script: str, options: dict[str, str], starts: int) -> str:
    """The script of a job that takes over after `starts` starts. `options` win over its own."""
    header = re.search(r"(?:^#SBATCH .*\n)+", script, re.MULTILINE)
    assert header
    added = "".join(f"{_header_line(name, value)}\n" for name, value in options.items())
    setup, _, command = script[header.end() :].rpartition(f"\n{_COMMAND}\n")
    command = f"export {STARTS}={starts}\n{command}"
    return f"{script[: header.end()]}{added}{setup}\n{_COMMAND}\n{command}"


def command_line_options(script: str) -> list[str]:
    """The options of a script that name secrets, with their values, for sbatch's command line."""
    return revealed(re.findall(rf"^{re.escape(_SECRET_OPTION)}(.*)", script, re.MULTILINE))


def _header_line(name: str, value: Any) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    # The text must stay within the line, where a backslash escapes even between quotes.
    return f"#SBATCH --{name}=" + shlex.quote(printable(str(value)).replace("\\", "\\\\"))


def _passed_through(resources: Resources) -> dict[str, Any]:
    """`slurm.additional_parameters` by sbatch's names. None drops an option, also one of orch's."""
    options: dict[str, Any] = {}
    for key, value in resources.additional_parameters.items():
        name = key.lstrip("-").replace("_", "-")
        is_dropped = value is None or value is False
        # sbatch takes any unique start of an option for the option.
        is_reserved = any(reserved.startswith(name) for reserved in _RESERVED)
        if (is_reserved and not is_dropped) or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UsageError(
                f"slurm.additional_parameters has {key!r}, which is not a long sbatch option or "
                f"is one that orch needs for itself ({', '.join(_RESERVED)}). Leave it out."
            )
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        options[name] = None if is_dropped else value
    return options


def _gres(resources: Resources, gpus: int) -> str | None:
    return ":".join(filter(None, ["gpu", resources.gpu_type, str(gpus)])) if gpus else None


def _needs(resources: Resources, layout: NodeLayout) -> tuple[int, int]:
    """The cores of each task, and the megabytes on each node. 0 leaves that to the site."""
    gpus_per_task = layout.gpus_per_node // layout.tasks_per_node
    cpus = resources.cpus_per_task or (resources.cpus_per_gpu or 0) * max(1, gpus_per_task)
    shares = layout.gpus_per_node or layout.tasks_per_node
    return cpus, round((resources.mem_per_gpu or 0) * 1024 * shares)


def _pack_options(spec: JobSpec, layout: PackLayout) -> dict[str, Any]:
    """The options in which a pack's job differs from that of one XP. Each slot is one task."""
    cpus, megabytes = _needs(spec.resources, layout)
    sharers = spec.packing.sharers(0)
    ranks = layout.tasks_per_node * sharers
    cpus, megabytes = max(1, cpus) * ranks if cpus or ranks > 1 else 0, megabytes * sharers
    options: dict[str, Any] = {"nodes": layout.slot_nodes, "cpus-per-task": cpus or None}
    if layout.slot_nodes is None:
        per_cpu = f"{math.ceil(megabytes / max(1, cpus))}M" if megabytes else None
        anywhere = {"ntasks": layout.slots, "ntasks-per-node": None, "mem": None}
        return options | anywhere | {"mem-per-cpu": per_cpu}
    slots = layout.slots // layout.slot_nodes
    return options | {
        "ntasks-per-node": slots,
        "gres": _gres(spec.resources, layout.gpus_per_node * slots),
        "mem": f"{megabytes * slots}M" if megabytes else None,
    }


def _resource_options(resources: Resources, layout: NodeLayout) -> dict[str, Any]:
    """The options that say what each job gets."""
    cpus, megabytes = _needs(resources, layout)
    same_name = ("time", "partition", "account", "qos", "constraint", "comment")
    return {
        "nodes": layout.nodes,
        "ntasks-per-node": layout.tasks_per_node,
        "gres": _gres(resources, layout.gpus_per_node),
        "cpus-per-task": cpus or None,
        "mem": f"{megabytes}M" if megabytes else None,
        "exclude": ",".join(node_names(resources.exclude)),
        "nodelist": ",".join(node_names(resources.nodelist)),
        **{key: getattr(resources, key) for key in same_name},
    }


def _options(spec: JobSpec, layout: NodeLayout) -> dict[str, Any]:
    """All of the job's sbatch options, by their long names."""
    resources = spec.resources
    passed_through = _passed_through(resources)
    log_folder = str(spec.folder).replace("%", "%%")
    options = _resource_options(resources, layout) | {
        "output": f"{log_folder}/0.log",
        "chdir": str(spec.project),
        "job-name": os.environ.get("SBATCH_JOB_NAME") or spec.name,
    }
    if isinstance(layout, PackLayout):
        options |= _pack_options(spec, layout)
    if spec.packing.jobs > 1:
        throttle = f"%{resources.array_parallelism}" if resources.array_parallelism else ""
        options["array"] = f"0-{spec.packing.jobs - 1}{throttle}"
        options["output"] = f"{log_folder}/%a.log"
    if "SBATCH_OPEN_MODE" not in os.environ:
        options["open-mode"] = "append"
    limit = revealed(passed_through.get("time", resources.time) or "UNLIMITED")
    warning_seconds = resources.warning_seconds(seconds_of(limit) or math.inf)
    if "SBATCH_SIGNAL" not in os.environ:
        options["signal"] = f"USR2@{warning_seconds}"
    if not passed_through.get("no-requeue") and "SBATCH_NO_REQUEUE" not in os.environ:
        options["requeue"] = True  # With JobRequeue=0, only a job that asks can be requeued.
    options |= passed_through
    if options["job-name"]:  # The token in the name is how a job is recognised, whatever its id.
        options["job-name"] = f"{options['job-name']}:{spec.token}"
    return {name: value for name, value in options.items() if value is not None and value != ""}


def _indices(spec: JobSpec) -> str:
    """The shell words for the indices of the job's attempts."""
    job, size = "$SLURM_ARRAY_TASK_ID" if spec.packing.jobs > 1 else "0", spec.resources.pack_size
    return job if size == 1 else f"$(seq $(({job} * {size})) $(({job} * {size} + {size - 1})))"


def _setup_lines(spec: JobSpec, tail: str) -> list[str]:
    """The user's lines. The first that fails ends the job, unless it is in a sourced file."""
    resources = spec.resources
    lines = []
    needs_variables = resources.setup or has_reference([resources.srun_args, resources.python])
    if needs_variables and has_secrets(spec.project):
        lines += prelude(spec.project)
    if spec.has_tail:
        has_python = resources.python and not resources.container
        python = python_word(resources) if has_python else None
        changes_environment = bool(resources.setup or resources.container)
        lines += tails.definition(spec.folder, _indices(spec), changes_environment, python)
    if resources.setup:
        report = f'echo "{SETUP_FAILED} $status: $(sed -n "${{LINENO}}p" "$0")" >&2'
        if spec.has_tail:
            report += f"; {tail}"
        on_error = f"status=$?; [ ${{#BASH_SOURCE[@]}} -gt 1 ] || {{ {report}; exit $status; }}"
        lines += [f"trap '{on_error}' ERR", *map(shell_line, resources.setup), "trap - ERR"]
    return lines


def _as_steps(spec: JobSpec, layout: PackLayout, index: str, srun: str) -> tuple[list[str], str]:
    """The lines that prepare for a pack's job steps, and `srun` as the command that runs them."""
    lines = [relay.OUTLIVE_SIGTERM]
    if layout.tasks_per_node > 1:
        lines.append(f"export {RANKS}={layout.tasks_per_node}")
    if layout.slots > 1:
        srun += " --exact --nodes=1 --ntasks=1 --ntasks-per-node=1"
        if gres := _gres(spec.resources, layout.gpus_per_node):
            srun += f" --gres={shell_word(gres)}"
    # With the launcher's Python, since the job's may be in an image that has no srun.
    python = shlex.quote(sys.executable)
    if spec.resources.python and not spec.resources.container:
        choice = f'if [ -x {python} ]; then {python} "$@"; else {python_word(spec.resources)} "$@"'
        lines.append(f"orch_python() {{ {choice}; fi; }}")
        python = "orch_python"
    steps = shlex.join(["-P", "-m", _STEPS, str(spec.folder)])
    return lines, f"{python} {steps} {index} {layout.slots} {srun}"


def _srun_lines(
    spec: JobSpec, layout: NodeLayout, cpus_per_task: Any, container: Container | None
) -> list[str]:
    """The lines that start the ranks."""
    resources = spec.resources
    # Without --wait=0, the site's WaitTime would kill the last rank.
    srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1", "--wait=0"]
    if cpus_per_task is not None:  # From Slurm 22.05, srun doesn't inherit it.
        srun.append(f"--cpus-per-task={cpus_per_task}")
    srun_args = list(map(shell_word, resources.srun_args))
    index = '"$SLURM_ARRAY_TASK_ID"' if spec.packing.jobs > 1 else "0"
    changes_folder = (
        resources.container_chdir if resources.force_chdir is None else resources.force_chdir
    )
    if changes_folder and not container:
        srun += ["--container-workdir", str(spec.project)]
    lines: list[str] = []
    start, worker = shlex.join(srun), shlex.join(spec.worker_command()[1:])
    if isinstance(layout, PackLayout):
        lines, start = _as_steps(spec, layout, index, start)
    else:
        worker += f" {index}"
    if container:
        python = python_word(resources) if resources.python else "python3"
        words = [start, *container.srun_options, *srun_args, *container.command]
        command = " ".join([*words, python, worker, "|| status=$?"])
        return [*container.lines, *relay.SERVE, *lines, command, *relay.CLOSE]
    words = [start, *srun_args, shlex.join(_IGNORE_USR2)]
    return [*lines, " ".join([*words, python_word(resources), worker])]
