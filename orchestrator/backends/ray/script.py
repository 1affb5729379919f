"""The shell that Ray runs on its head node: a job's entry point, and the script of its batch."""

import shlex

from ..base import job_log
from ..job_spec import JobSpec
from ..shell import has_reference, has_secrets, prelude, python_word, shell_line
from .submission import SCRIPT, SHARE, environment_file
from .variables import loading_lines

NOT_SHARED_STATUS = 78
HEAD_NODE = "Ray's head node"
_OTHER_USER = (
    "Submit as that user, or set the cluster profile's ray_group to a group of only the two of you."
)


def entrypoint(spec: JobSpec, index: int) -> str:
    """It can't be in the script, which the head may not see."""
    script, log = (
        shlex.quote(str(spec.folder / SCRIPT)),
        shlex.quote(str(job_log(spec.folder, index))),
    )
    blind = shlex.quote(
        f" doesn't see the XP folder {spec.folder.parent.parent}, or can't write there. {SHARE}"
    )
    variables = environment_file(spec.folder, index)
    closed = shlex.quote(f"can't read the job's environment, {variables}. {_OTHER_USER}")
    lines = [
        f"if ! {{ [ -r {script} ] && : >>{log}; }}; then",
        f"""    printf '%s\\n' "{HEAD_NODE} $(uname -n)"{blind}; exit {NOT_SHARED_STATUS}""",
        "fi",
        f"if [ ! -r {shlex.quote(str(variables))} ]; then",
        f"""    echo "error: Ray runs jobs as $(id -un), who" {closed} >>{log}; exit 1""",
        "fi",
        *loading_lines(variables),
        f"ORCH_JOB_INDEX={index} exec bash {script} >>{log} 2>&1",
    ]
    return "exec " + shlex.join(["bash", "-c", "\n".join(lines)])


def render(spec: JobSpec, header: str) -> str:
    resources = spec.resources
    is_masked = (resources.setup or has_reference(resources.python)) and has_secrets(spec.project)
    driver = shlex.join(["-u", "-P", "-m", "orchestrator.backends.ray.driver", str(spec.folder)])
    lines = [
        "#!/bin/bash",
        header,
        f"cd {shlex.quote(str(spec.project))} || exit",
        *(prelude(spec.project) if is_masked else []),
        *map(shell_line, resources.setup),
        f'exec {python_word(resources)} {driver} "$ORCH_JOB_INDEX"',
    ]
    return "\n".join(lines) + "\n"
