"""Whether the cluster profile fits this site, and whether its scheduler works."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from ..backends import is_cluster
from ..backends.base import Backend, Batch
from ..backends.slurm.commands import site_settings, slurm
from ..backends.slurm.layout import Node, expand_names, list_nodes, with_partition
from ..backends.slurm.references import command_line_options
from ..config.resources import Resources, node_names
from ..errors import BackendError, did_you_mean
from ..project.clusters import Profile, has_slurm, slurm_cluster_name
from ..project.paths import data_path
from ..project.project import Project
from ..project.pyproject import read_toml
from ..text import count, some
from .findings import Section
from .site_settings import consequences

COMMANDS = ("sbatch", "srun", "squeue", "sinfo", "scontrol", "scancel")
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


def _check_exists(
    section: Section, check: str, noun: str, named: dict[str, str], known: set[str]
) -> None:
    """`named` maps what the profile says to the name that the cluster must have."""
    missing = {said: name for said, name in named.items() if name not in known}
    for said, name in list(missing.items())[:5]:
        message = f"The profile has {said}, but this cluster has no {noun} {name!r}.{did_you_mean(name, known)}"
        section.problem(check, message, f"{EDIT}. The {noun}s are: {some(sorted(known), 20)}.", 2)
    if named and not missing:
        section.ok(check, some(named))


def check_names(section: Section, profile: Profile, nodes: list[Node]) -> None:
    partitions, aliases = {node.partition for node in nodes}, profile.partitions
    default = profile.partition or profile.slurm.get("partition") or ""
    own = {
        f"partition = {name}": name for name in default.split(",") if name and name not in aliases
    }
    own |= {
        f"{alias} = {name}": name for alias, names in aliases.items() for name in names.split(",")
    }
    _check_exists(section, "partitions", "partition", own, partitions)
    with section.checking("exclude", f"{EDIT}: write nodes as Slurm does, as in node1,node[3-5]."):
        listed = ",".join([*node_names(profile.exclude), *node_names(profile.slurm.get("exclude"))])
        excluded = {f"exclude = {name}": name for name in sorted(expand_names(listed))}
        _check_exists(section, "exclude", "node", excluded, {node.name for node in nodes})


def check_controller(section: Section, backend: Backend) -> list[Node] | None:
    """The cluster's nodes, or None if it can't be asked."""
    if missing := [command for command in COMMANDS if not shutil.which(command)]:
        advice = "Go to a login node or load Slurm's module, or use --backend local."
        section.problem("commands", f"Not on the path: {', '.join(missing)}.", advice)
        return None
    section.ok("commands", f"{', '.join(COMMANDS)} are on the path")
    with section.checking(
        "controller", "Check SLURM_CONF, and ask the cluster's admins. --backend local runs here."
    ):
        name, answer = backend.place(), slurm("scontrol", "ping")
        if not re.search(r"\bUP\b", answer):
            raise BackendError(
                f"The controller of {name} doesn't answer: {answer.strip().splitlines()[0]}"
            )
        nodes = list_nodes()
        section.ok("controller", backend.describe())
        return nodes
    return None


def _check_accounting(section: Section) -> None:
    try:
        slurm("sacct", "--noheader", "--allocations", "--starttime=now", "--format=JobID")
        section.ok("accounting", "sacct answers")
    except BackendError as error:
        section.warning(
            "accounting",
            f"There is none: {str(error).partition('. Load Slurm')[0]}",
            "Nothing: orch works without it. Why a job died may be unknown once Slurm has forgotten the job.",
        )


def _check_nodes(section: Section, partition: str | None) -> None:
    where = f"partition {partition}" if partition else "the cluster"
    options = [
        "--Node",
        "--noheader",
        "--format=%N|%T|%a",
        f"--partition={partition}" if partition else "--all",
    ]
    rows = [line.split("|") for line in slurm("sinfo", *options).split()]
    unusable = re.compile(r"down|drain|fail|maint|future|inval|unk|\*")
    up = {
        name for name, state, available in rows if available == "up" and not unusable.search(state)
    }
    out = {
        name: state if available == "up" else f"partition {available}"
        for name, state, available in rows
    }
    listed = some(f"{name} ({state})" for name, state in out.items() if name not in up)
    message = f"{len(up)} of {count(len(out), 'node')} up in {where}"
    if up and not listed:
        section.ok("nodes", message)
    elif out:  # A partition that doesn't exist is reported with the resources.
        advice = "`sinfo -R` gives the reasons. " + (
            "Jobs use the others." if up else "Choose another partition."
        )
        (section.warning if up else section.problem)(
            "nodes", f"{message}. Not usable: {listed}.", advice
        )


def _check_fit(section: Section, project: Project, backend: Backend, resources: Resources) -> None:
    ranks = backend.ranks(resources)
    summary = f"slurm.gpus={resources.gpus} gives {count(ranks, 'rank')}"
    script = backend.render(
        Batch("0" * 12, "doctor", project.store.submission("0" * 12), project.root, resources, 1)
    )
    if backend.name == "slurm":  # Only Slurm knows its limits on memory, time and accounts.
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", errors="surrogateescape", suffix=".sbatch"
        ) as file:
            file.write(script)
            file.flush()
            try:
                slurm("sbatch", "--test-only", *command_line_options(script), file.name)
            except BackendError as error:
                asked = re.findall(
                    r"^#SBATCH (--(?!chdir|job-name|open-mode|output|signal).*)",
                    script,
                    re.MULTILINE,
                )
                raise BackendError(
                    f"Slurm would refuse a job with {' '.join(asked)}: {error}"
                ) from None
        summary += ", and Slurm would take the job"
    section.ok("resources", summary)


def check_slurm(
    section: Section, backend: Backend, nodes: list[Node], resources: Resources | None
) -> None:
    _check_accounting(section)
    with section.checking("settings", "Check `scontrol show config`."):
        for consequence in consequences(
            site_settings(), slurm("scontrol", "--oneliner", "show", "partition")
        ):
            section.ok("settings", consequence)
    with section.checking("arrays", "Check `scontrol show config`."):
        most = backend.max_batch_size()
        if most > 1:
            section.ok("arrays", f"up to {most:,} jobs each; larger grids are split")
        else:
            section.warning(
                "arrays",
                "Job arrays are off.",
                "Nothing: each XP is submitted as a job of its own.",
            )
    with section.checking("nodes", "Check `sinfo`."):
        default = next((node.partition for node in nodes if node.is_default), None)
        _check_nodes(section, with_partition(resources or Resources()).partition or default)


def check_backend(section: Section, backend: Backend) -> bool:
    check = "cluster" if is_cluster(backend.name) else "machine"
    with section.checking(check, "Correct the variable or the setting, and run this again."):
        section.ok(check, backend.describe())
        return True
    return False


def check_resources(
    section: Section, project: Project, backend: Backend, resources: Resources
) -> None:
    with section.checking(
        "resources", "Change the defaults under `slurm` in the config, or in the cluster profile."
    ):
        _check_fit(section, project, backend, resources)
