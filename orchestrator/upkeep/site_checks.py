"""The checks of `orch doctor` on the cluster profile and on the default resources.

Those that depend on the scheduler are in its back end's `check_site`.
"""

import os

from ..backends.base import Backend
from ..backends.job_spec import JobSpec
from ..config.resources import Resources
from ..project.clusters import has_slurm, slurm_cluster_name, user_profiles
from ..project.paths import data_path
from ..project.project import Project
from ..text import count, some
from ..util.findings import Section

EDIT = "Correct the cluster profile"


def check_choice(section: Section, project: Project) -> None:
    """Report which profile applies, and why."""
    user_file, of_user = user_profiles()
    by_file = {project.root / "pyproject.toml": project.clusters, user_file: of_user}
    defined = sorted({*project.clusters, *of_user})
    if not defined:
        section.ok("profile", "none is defined, and none is needed")
        return
    if name := os.environ.get("ORCH_CLUSTER"):
        why = "ORCH_CLUSTER names it"
    elif has_slurm():
        name, why = slurm_cluster_name(), "that is the name of this Slurm cluster"
    else:
        why = "there is no Slurm here, and ORCH_CLUSTER is not set"
        section.ok("profile", f"none of {some(defined)} applies: {why}")
        return
    files = [str(file) for file in by_file if name.lower() in map(str.lower, by_file[file])]
    if files:
        section.ok("profile", f"{name}, since {why}; from {' and '.join(files)}")
    else:
        section.warning(
            "profile",
            f"This cluster is named {name!r}, so none of these profiles applies: {some(defined)}.",
            f"Define [tool.orch.clusters.{name}], or set ORCH_CLUSTER to the one that you mean.",
        )


def check_paths(section: Section, project: Project) -> None:
    """Warn of the profile's paths that this machine lacks. The nodes may still have them."""
    profile = project.profile
    advice = f"{EDIT}, unless only the nodes have it. `orch doctor --job` looks there."
    for prefix in profile.paths:
        path = data_path(prefix, project.root, profile.paths)
        if os.path.exists(path):
            section.ok("paths", f"{prefix} is {path}")
        else:
            message = f"{prefix} is mapped to {path}, which doesn't exist on this machine."
            section.warning("paths", message, advice)
    if not profile.scratch:
        return
    scratch = os.path.expandvars(profile.scratch)
    if "$" in scratch:
        message = f"{profile.scratch} has a variable of the job's, so only --job can check it"
        section.ok("scratch", message)
    elif os.path.isdir(project.root / scratch) and os.access(project.root / scratch, os.W_OK):
        section.ok("scratch", scratch)
    else:
        section.warning("scratch", f"{scratch} is not a writable folder on this machine.", advice)


def check_resources(
    section: Section, project: Project, backend: Backend, resources: Resources
) -> None:
    """Check that the back end would take a job with these resources."""
    advice = "Change the defaults under `slurm` in the config, or in the cluster profile."
    with section.checking("resources", advice):
        summary = f"slurm.gpus={resources.gpus} gives {count(backend.ranks(resources), 'rank')}"
        token = "0" * 12
        spec = JobSpec(token, "doctor", project.store.submission(token), project.root, resources, 1)
        if backend.try_request(backend.render(spec)):
            summary += f", and {backend.name.capitalize()} would take the job"
        section.ok("resources", summary)
