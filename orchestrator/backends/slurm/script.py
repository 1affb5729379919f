"""The sbatch script of a batch."""

import math
import os
import re
import shlex
from typing import Any

from ...errors import UsageError
from ...experiment.resources import Resources, node_names, seconds_of
from ...experiment.secrecy import revealed
from ...text import printable
from ..base import Batch
from ..shell import has_reference, has_secrets, prelude, python_word, shell_line, shell_word
from .layout import Layout
from .references import option_line

_RESERVED = ("array", "output", "error", "wrap", "wait", "test-only", "clusters")
# Bash ignores the time limit's warning until the worker has a handler for it; the worker also reads the clock.
_GUARD = ["bash", "-c", 'trap "" USR2; exec "$@"', "orch"]


def _header_text(value: Any) -> Any:
    """Text that stays within its own #SBATCH line, where a backslash escapes even between quotes."""
    return printable(value).replace("\\", "\\\\") if isinstance(value, str) else value


def _passed_through(resources: Resources) -> dict[str, Any]:
    options = {}
    for given, value in resources.additional_parameters.items():
        name = given.lstrip("-").replace("_", "-")
        # sbatch takes any unique start of an option for the option.
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or any(reserved.startswith(name) for reserved in _RESERVED):
            raise UsageError(
                f"slurm.additional_parameters has {given!r}, which is not a long sbatch option or is one that orch "
                f"needs for itself ({', '.join(_RESERVED)}). Leave it out."
            )
        if value is not None and value is not False:
            options[name] = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return options


def _options(batch: Batch, layout: Layout) -> dict[str, Any]:
    resources = batch.resources
    gpus_per_task = layout.gpus_per_node // layout.tasks_per_node
    cpus = resources.cpus_per_task or (resources.cpus_per_gpu or 0) * max(1, gpus_per_task)
    megabytes = round((resources.mem_per_gpu or 0) * 1024 * (layout.gpus_per_node or layout.tasks_per_node))
    gres = ":".join(filter(None, ["gpu", resources.gpu_type, str(layout.gpus_per_node)]))
    log = str(batch.folder).replace("%", "%%") + ("/%a.log" if batch.size > 1 else "/0.log")
    limit = f"%{resources.array_parallelism}" if resources.array_parallelism else ""
    options = {
        "nodes": layout.nodes,
        "ntasks-per-node": layout.tasks_per_node,
        "gres": gres if layout.gpus_per_node else None,
        "cpus-per-task": cpus or None,
        "mem": f"{megabytes}M" if megabytes else None,
        "exclude": ",".join(node_names(resources.exclude)),
        "nodelist": ",".join(node_names(resources.nodelist)),
        "array": f"0-{batch.size - 1}{limit}" if batch.size > 1 else None,
        "output": log,
        "chdir": str(batch.project),
        **{key: getattr(resources, key) for key in ("time", "partition", "account", "qos", "constraint", "comment")},
        **_passed_through(resources),
    }
    # The token in the name is how a job is recognised, whatever its id.
    options["job-name"] = f"{options.get('job-name') or batch.name}:{batch.token}"
    return {name: value for name, value in options.items() if value is not None and value != ""}


def render(batch: Batch, layout: Layout, link: int = 0, after: str | None = None) -> str:
    """With `slurm.dependents`, `link` is the job's place in its chain, where it follows the job `after`."""
    from .submitit_internals import render_script

    resources, options = batch.resources, _options(batch, layout)
    setup = [option_line(name, value) for name, value in options.items() if has_reference(value)]
    if "export" in options or "SBATCH_EXPORT" in os.environ:
        setup.append("export SLURM_EXPORT_ENV=ALL")  # Or srun would keep even the script's variables from the ranks.
    needs_variables = resources.setup or has_reference([resources.srun_args, resources.python])
    if needs_variables and has_secrets(batch.project):
        setup += prelude(batch.project)
    setup += [*map(shell_line, resources.setup), *[f"export ORCH_JOB_LINK={link}"] * bool(link)]
    if link < resources.dependents:
        options["no-requeue"] = True
    if after:
        options["dependency"] = f"afternotok:{after}"
    for path in (batch.folder, batch.project):
        if "\\" in str(path) or printable(str(path)) != str(path):
            raise UsageError(f"Slurm can't use the path {str(path)!r}, with a backslash or control character. Move it.")
    srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1"]
    if "cpus-per-task" in options:  # From 22.05, srun doesn't inherit it.
        srun.append(f"--cpus-per-task={options['cpus-per-task']}")
    if resources.container_chdir if resources.force_chdir is None else resources.force_chdir:
        srun += ["--container-workdir", str(batch.project)]
    command = [
        " ".join([shlex.join(srun), *map(shell_word, resources.srun_args), shlex.join(_GUARD)]),
        python_word(resources),
        shlex.join(batch.worker_command()[1:]),
        '"$SLURM_ARRAY_TASK_ID"' if batch.size > 1 else "0",
    ]
    # None drops submitit's own defaults: a 5 minute limit, and a wckey that some sites refuse.
    unset: dict[str, Any] = dict.fromkeys(("job_name", "time", "nodes", "wckey"))
    return render_script(
        command=" ".join(command),
        folder=batch.folder,
        setup=setup or None,
        signal_delay_s=resources.warning_seconds(seconds_of(revealed(options.get("time", "UNLIMITED"))) or math.inf),
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters={
            name: _header_text(value) for name, value in options.items() if not has_reference(value)
        },
        **unset,
    )
