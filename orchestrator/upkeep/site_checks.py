"""Whether the cluster profile fits this site, and whether its scheduler works."""

import os
from pathlib import Path

from ..backends.base import Backend
from ..backends.job_spec import JobSpec
from ..config.resources import Resources
from ..project.clusters import has_slurm, slurm_cluster_name
from ..project.paths import data_path
from ..project.project import Project
from ..project.pyproject import read_toml
from ..text import count, some
from ..util.findings import Section

EDIT = "Correct the cluster profile"


def check_choice(section: Section, project: Project) -> None:
    user_file = Path(
        os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "orch", "clusters.toml"
    )
    sources = {project.root / "pyproject.toml": project.clusters}
    sources[user_file] = read_toml(user_file) if os.path.isfile(user_file) else {}
    known = sorted({name for profiles in sources.values() for name in profiles})
    if not known:
        section.ok("profile", "none is defined, and none is needed")
        return
    name, why = os.environ.get("ORCH_CLUSTER"), "ORCH_CLUSTER names it"
    if not name and has_slurm():
        name, why = slurm_cluster_name(), "that is the name of this Slurm cluster"
    if not name:
        section.ok(
            "profile",
            f"none of {some(known)} applies: there is no Slurm here, and ORCH_CLUSTER is not set",
        )
    elif files := [
        str(file) for file, profiles in sources.items() if name.lower() in map(str.lower, profiles)
    ]:
        section.ok("profile", f"{name}, since {why}; from {' and '.join(files)}")
    else:
        section.warning(
            "profile",
            f"This cluster is named {name!r}, so none of these profiles applies: {some(known)}.",
            f"Define [tool.orch.clusters.{name}], or set ORCH_CLUSTER to the one that you mean.",
        )


def check_paths(section: Section, project: Project) -> None:
    """Only warnings: the nodes may have what this machine doesn't."""
    profile, advice = (
        project.profile,
        f"{EDIT}, unless only the nodes have it. `orch doctor --job` looks there.",
    )
    for prefix in profile.paths:
        if os.path.exists(path := data_path(prefix, project.root, profile.paths)):
            section.ok("paths", f"{prefix} is {path}")
        else:
            section.warning(
                "paths",
                f"{prefix} is mapped to {path}, which doesn't exist on this machine.",
                advice,
            )
    if profile.scratch:
        scratch = os.path.expandvars(profile.scratch)
        if "$" in scratch:
            section.ok(
                "scratch",
                f"{profile.scratch} has a variable of the job's, so only --job can check it",
            )
        elif os.path.isdir(path := project.root / scratch) and os.access(path, os.W_OK):
            section.ok("scratch", scratch)
        else:
            section.warning(
                "scratch", f"{scratch} is not a writable folder on this machine.", advice
            )


def check_resources(
    section: Section, project: Project, backend: Backend, resources: Resources
) -> None:
    with section.checking(
        "resources", "Change the defaults under `slurm` in the config, or in the cluster profile."
    ):
        summary = f"slurm.gpus={resources.gpus} gives {count(backend.ranks(resources), 'rank')}"
        token = "0" * 12
        spec = JobSpec(token, "doctor", project.store.submission(token), project.root, resources, 1)
        if backend.try_request(backend.render(spec)):
            summary += f", and {backend.name.capitalize()} would take the job"
        section.ok("resources", summary)
