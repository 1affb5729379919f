"""The shell that Ray runs on its head node: a job's entry point, and its submission's script."""

import shlex

from .. import tails
from ..base import job_log
from ..job_spec import JobSpec
from ..shell import has_reference, has_secrets, prelude, python_word, shell_line
from .submission import SCRIPT, SHARE_ADVICE, environment_file
from .variables import loading_lines

NOT_SHARED_STATUS = 78
HEAD_NODE = "Ray's head node"
_INDEX = '"$ORCH_JOB_INDEX"'


def entrypoint(spec: JobSpec, index: int) -> str:
    """The command that Ray is given. It makes the checks that a script out of reach couldn't."""
    script = shlex.quote(str(spec.folder / SCRIPT))
    log = shlex.quote(str(job_log(spec.folder, index)))
    variables = environment_file(spec.folder, index)
    store = spec.folder.parent.parent
    not_shared = shlex.quote(
        f" doesn't see the XP folder {store}, or can't write there. {SHARE_ADVICE}"
    )
    other_user = shlex.quote(
        f"can't read the job's environment, {variables}. Submit as that user, "
        "or set the cluster profile's ray_group to a group of only the two of you."
    )
    lines = [
        f"if ! {{ [ -r {script} ] && : >>{log}; }}; then",
        f"""    printf '%s\\n' "{HEAD_NODE} $(uname -n)"{not_shared}; exit {NOT_SHARED_STATUS}""",
        "fi",
        f"if [ ! -r {shlex.quote(str(variables))} ]; then",
        f"""    echo "error: Ray runs jobs as $(id -un), who" {other_user} >>{log}; exit 1""",
        "fi",
        *loading_lines(variables),
        f"ORCH_JOB_INDEX={index} exec bash {script} >>{log} 2>&1",
    ]
    return "exec " + shlex.join(["bash", "-c", "\n".join(lines)])


def render(spec: JobSpec, header: str) -> str:
    """The script that runs the set-up lines, the job's driver and its tail."""
    resources = spec.resources
    lines = ["#!/bin/bash", header, f"cd {shlex.quote(str(spec.project))} || exit"]
    needs_variables = resources.setup or has_reference(resources.python)
    if needs_variables and has_secrets(spec.project):
        lines += prelude(spec.project)
    driver = shlex.join(["-u", "-P", "-m", "orchestrator.backends.ray.driver", str(spec.folder)])
    command = f"{python_word(resources)} {driver} {_INDEX}"
    if spec.has_tail:
        python = python_word(resources) if resources.python else None
        lines += tails.definition(spec.folder, _INDEX, bool(resources.setup), python)
    lines += map(shell_line, resources.setup)
    if spec.has_tail:
        # Ray's request to stop reaches the driver too, and the shell is to wait for that.
        lines += ["status=0 stopped=", "trap stopped=1 TERM", f"{command} || status=$?"]
        # A driver that was still starting dies of it, which the tail would take for a failure.
        lines += ['[ "$stopped:$status" != 1:143 ] || exit $status', tails.CALL, "exit $status"]
    else:
        lines.append(f"exec {command}")
    return "\n".join(lines) + "\n"
