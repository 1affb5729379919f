"""The sbatch script of a batch.

submitit's executors pickle a function and move the pickle into place after `sbatch` returns, which a killed launcher
leaves half done. So orch writes its own script, and keeps what the job needs in JSON beforehand.
"""

import math
import os
import re
import shlex
from typing import Any

from ...config.resources import Resources, node_names, seconds_of
from ...errors import UsageError
from ...secrets.secrecy import revealed
from ...text import printable
from ..job_spec import JobSpec
from ..log_causes import SETUP_FAILED
from ..shell import has_reference, has_secrets, prelude, python_word, shell_line, shell_word
from . import relay
from .container import Container
from .layout import Layout
from .references import option_line

_COMMAND = "# command"
_RESERVED = ("array", "output", "error", "wrap", "wait", "test-only", "clusters")
# Bash ignores the time limit's warning until the worker has a handler for it; the worker also reads the clock.
_GUARD = ["bash", "-c", 'trap "" USR2; exec "$@"', "orch"]


def _header_line(name: str, value: Any) -> str:
    """Its text stays within the line, where a backslash escapes even between quotes."""
    if value is True:
        return f"#SBATCH --{name}"
    return f"#SBATCH --{name}=" + shlex.quote(printable(str(value)).replace("\\", "\\\\"))


def _passed_through(resources: Resources) -> dict[str, Any]:
    """`slurm.additional_parameters` by sbatch's names. None leaves a line out, also one of orch's own."""
    options = {}
    for given, value in resources.additional_parameters.items():
        name, is_dropped = given.lstrip("-").replace("_", "-"), value is None or value is False
        # sbatch takes any unique start of an option for the option.
        is_reserved = not is_dropped and any(reserved.startswith(name) for reserved in _RESERVED)
        if is_reserved or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UsageError(
                f"slurm.additional_parameters has {given!r}, which is not a long sbatch option or is one that orch "
                f"needs for itself ({', '.join(_RESERVED)}). Leave it out."
            )
        joined = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        options[name] = None if is_dropped else joined
    return options


def _options(spec: JobSpec, layout: Layout) -> dict[str, Any]:
    resources = spec.resources
    gpus_per_task = layout.gpus_per_node // layout.tasks_per_node
    cpus = resources.cpus_per_task or (resources.cpus_per_gpu or 0) * max(1, gpus_per_task)
    megabytes = round(
        (resources.mem_per_gpu or 0) * 1024 * (layout.gpus_per_node or layout.tasks_per_node)
    )
    gres = ":".join(filter(None, ["gpu", resources.gpu_type, str(layout.gpus_per_node)]))
    log = str(spec.folder).replace("%", "%%") + ("/%a.log" if spec.size > 1 else "/0.log")
    limit = f"%{resources.array_parallelism}" if resources.array_parallelism else ""
    options = {
        "nodes": layout.nodes,
        "ntasks-per-node": layout.tasks_per_node,
        "gres": gres if layout.gpus_per_node else None,
        "cpus-per-task": cpus or None,
        "mem": f"{megabytes}M" if megabytes else None,
        "exclude": ",".join(node_names(resources.exclude)),
        "nodelist": ",".join(node_names(resources.nodelist)),
        "array": f"0-{spec.size - 1}{limit}" if spec.size > 1 else None,
        "output": log,
        "chdir": str(spec.project),
        "job-name": os.environ.get("SBATCH_JOB_NAME") or spec.name,
        "open-mode": None if "SBATCH_OPEN_MODE" in os.environ else "append",
        **{
            key: getattr(resources, key)
            for key in ("time", "partition", "account", "qos", "constraint", "comment")
        },
    }
    given = _passed_through(resources)
    seconds = seconds_of(revealed(given.get("time", resources.time) or "UNLIMITED")) or math.inf
    options["signal"] = (
        None if "SBATCH_SIGNAL" in os.environ else f"USR2@{resources.warning_seconds(seconds)}"
    )
    # With JobRequeue=0, only a job that asks for it can be requeued.
    options["requeue"] = (
        None if given.get("no-requeue") or "SBATCH_NO_REQUEUE" in os.environ else True
    )
    options |= given
    if options["job-name"]:  # The token in the name is how a job is recognised, whatever its id.
        options["job-name"] = f"{options['job-name']}:{spec.token}"
    return {name: value for name, value in options.items() if value is not None and value != ""}


def _setup(spec: JobSpec) -> list[str]:
    """The user's lines. The first that fails ends the job, as under `set -e`, but not a failure in what they source."""
    resources, lines = spec.resources, []
    needs_variables = resources.setup or has_reference([resources.srun_args, resources.python])
    if needs_variables and has_secrets(spec.project):
        lines += prelude(spec.project)
    if resources.setup:
        report = f'echo "{SETUP_FAILED} $status: $(sed -n "${{LINENO}}p" "$0")" >&2'
        lines.append(
            f"trap 'status=$?; [ ${{#BASH_SOURCE[@]}} -gt 1 ] || {{ {report}; exit $status; }}' ERR"
        )
        lines += [*map(shell_line, resources.setup), "trap - ERR"]
    return lines


def _command(spec: JobSpec, options: dict[str, Any], container: Container | None) -> list[str]:
    """The lines that start the ranks."""
    resources = spec.resources
    srun = [
        "srun",
        "--unbuffered",
        "--kill-on-bad-exit=1",
        "--wait=0",
    ]  # Or WaitTime would kill the last rank.
    if "cpus-per-task" in options:  # From 22.05, srun doesn't inherit it.
        srun.append(f"--cpus-per-task={options['cpus-per-task']}")
    own = list(map(shell_word, resources.srun_args))
    worker = [
        shlex.join(spec.worker_command()[1:]),
        '"$SLURM_ARRAY_TASK_ID"' if spec.size > 1 else "0",
    ]
    if container:
        python = python_word(resources) if resources.python else "python3"
        words = [
            shlex.join(srun),
            *container.srun_options,
            *own,
            *container.command,
            python,
            *worker,
        ]
        return [*container.lines, *relay.SERVE, " ".join([*words, "|| status=$?"]), *relay.CLOSE]
    if resources.container_chdir if resources.force_chdir is None else resources.force_chdir:
        srun += ["--container-workdir", str(spec.project)]
    return [" ".join([shlex.join(srun), *own, shlex.join(_GUARD), python_word(resources), *worker])]


def render(
    spec: JobSpec,
    layout: Layout,
    container: Container | None = None,
    link: int = 0,
    after: str | None = None,
) -> str:
    """With `slurm.dependents`, `link` is the job's place in its chain, where it follows the job `after`."""
    resources, options = spec.resources, _options(spec, layout)
    setup = [option_line(name, value) for name, value in options.items() if has_reference(value)]
    if "export" in options or "SBATCH_EXPORT" in os.environ:
        setup.append(
            "export SLURM_EXPORT_ENV=ALL"
        )  # Or srun would keep even the script's variables from the ranks.
    setup += [*_setup(spec), *[f"export ORCH_JOB_LINK={link}"] * bool(link)]
    if link < resources.dependents:
        options.pop("requeue", None)
        options["no-requeue"] = True
    if after:
        options["dependency"] = f"afternotok:{after}"
    for path in (spec.folder, spec.project):
        if "\\" in str(path) or printable(str(path)) != str(path):
            raise UsageError(
                f"Slurm can't use the path {str(path)!r}, with a backslash or control character. Move it."
            )
    header = [
        _header_line(name, value)
        for name, value in sorted(options.items())
        if not has_reference(value)
    ]
    lines = [
        "#!/bin/bash",
        "",
        "# Parameters",
        *header,
        *(["", "# setup", *setup] if setup else []),
    ]
    return "\n".join(
        [
            *lines,
            "",
            _COMMAND,
            "export SUBMITIT_EXECUTOR=slurm",
            *_command(spec, options, container),
            "",
        ]
    )


def render_successor(script: str, options: dict[str, str], starts: int) -> str:
    """The script again, for a job that takes over after `starts` starts. `options` win over the script's own."""
    header = "".join(f"{_header_line(name, value)}\n" for name, value in options.items())
    end = re.search(r"(?:^#SBATCH .*\n)+", script, re.MULTILINE)
    assert end
    before, _, command = script[end.end() :].rpartition(f"\n{_COMMAND}\n")
    return f"{script[: end.end()]}{header}{before}\n{_COMMAND}\nexport ORCH_JOB_STARTS={starts}\n{command}"
