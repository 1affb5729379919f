"""The checks of `orch doctor` that only make sense on Slurm."""

import re
import shutil
from collections.abc import Iterator, Mapping

from ...config.resources import Resources, node_names
from ...errors import BackendError, did_you_mean
from ...project.clusters import Profile
from ...text import count, some
from ...util.findings import Section
from ..base import Backend
from .commands import Site, slurm, without_advice
from .container import setting_that_ends_mounts
from .layout import as_sbatch_sees
from .nodes import Node, default_partition, expand_names, list_nodes

COMMANDS = ("sbatch", "srun", "squeue", "sinfo", "scontrol", "scancel")
_EDIT = "Correct the cluster profile"
_UNUSABLE = re.compile(r"down|drain|fail|maint|future|inval|unk|\*")
_ADVICE_BY_CODE = {
    "Held": (
        "Something holds new jobs: look for `hold` in slurm.additional_parameters, "
        "or ask the admins."
    ),
    "Partition|NodeNotAvail|Nodes_required|Nodes required|Down": (
        "Check `sinfo`, or choose another --partition."
    ),
    "QOS|Assoc|Account|Limit": (
        "A limit of your account or QOS applies. Wait for your other jobs, or ask for less."
    ),
}
"""By a pattern for Slurm's codes of why a job waits, such as JobHeldUser. The first fit counts."""


def pending_advice(reason: str) -> str | None:
    """What to do about a job that waits with this code, unless the cluster is merely busy."""
    for codes, advice in _ADVICE_BY_CODE.items():
        if re.search(codes, reason):
            return advice
    return None


def check_site(
    backend: Backend, scheduler: Section, profile: Section, resources: Resources | None
) -> bool:
    """Report on the cluster, and on the names in the profile. False if Slurm can't be asked."""
    nodes = _check_controller(scheduler, backend)
    if nodes is None:
        return False
    _check_profile(profile, backend.profile, nodes)
    _check_accounting(scheduler)
    with scheduler.checking("settings", "Check `scontrol show config`."):
        settings = Site().settings
        partitions = slurm("scontrol", "--oneliner", "show", "partition")
        for consequence in consequences(settings, partitions):
            scheduler.ok("settings", consequence)
    with scheduler.checking("arrays", "Check `scontrol show config`."):
        _check_arrays(scheduler, backend.max_batch_size())
    with scheduler.checking("nodes", "Check `sinfo`."):
        partition = as_sbatch_sees(resources or Resources()).partition
        _check_nodes(scheduler, partition or default_partition(nodes))
    return True


def _check_controller(section: Section, backend: Backend) -> list[Node] | None:
    """The cluster's nodes, or None if it can't be asked."""
    if missing := [command for command in COMMANDS if not shutil.which(command)]:
        advice = "Go to a login node or load Slurm's module, or use --backend local."
        section.problem("commands", f"Not on the path: {', '.join(missing)}.", advice)
        return None
    section.ok("commands", f"{', '.join(COMMANDS)} are on the path")
    advice = "Check SLURM_CONF, and ask the cluster's admins. --backend local runs here."
    with section.checking("controller", advice):
        name = backend.place()
        answer = slurm("scontrol", "ping")
        if not re.search(r"\bUP\b", answer):
            first_line = answer.strip().splitlines()[0]
            raise BackendError(f"The controller of {name} doesn't answer: {first_line}")
        nodes = list_nodes()
        section.ok("controller", backend.describe())
        return nodes
    return None


def _check_profile(section: Section, profile: Profile, nodes: list[Node]) -> None:
    """Check that the partitions and the excluded nodes of the profile exist."""
    default = profile.partition or profile.slurm.get("partition") or ""
    partitions = {
        f"partition = {name}": name
        for name in default.split(",")
        if name and name not in profile.partitions
    }
    for alias, names in profile.partitions.items():
        partitions |= {f"{alias} = {name}": name for name in names.split(",")}
    known = {node.partition for node in nodes}
    _check_exist(section, "partitions", "partition", partitions, known)
    with section.checking("exclude", f"{_EDIT}: write nodes as Slurm does, as in node1,node[3-5]."):
        listed = [*node_names(profile.exclude), *node_names(profile.slurm.get("exclude"))]
        excluded = {f"exclude = {name}": name for name in sorted(expand_names(listed))}
        _check_exist(section, "exclude", "node", excluded, {node.name for node in nodes})


def _check_exist(
    section: Section, check: str, noun: str, names: dict[str, str], known: set[str]
) -> None:
    """Check that the cluster has `names`, which are given by the setting that names each."""
    missing = [(setting, name) for setting, name in names.items() if name not in known]
    for setting, name in missing[:5]:
        section.problem(
            check,
            f"The profile has {setting}, but this cluster has no {noun} {name!r}."
            f"{did_you_mean(name, known)}",
            f"{_EDIT}. The {noun}s are: {some(sorted(known), 20)}.",
            exit_status=2,
        )
    if names and not missing:
        section.ok(check, some(names))


def _check_accounting(section: Section) -> None:
    try:
        slurm("sacct", "--noheader", "--allocations", "--starttime=now", "--format=JobID")
        section.ok("accounting", "sacct answers")
    except BackendError as error:
        section.warning(
            "accounting",
            f"There is none: {without_advice(error)}",
            "Nothing: orch works without it. "
            "Why a job died may be unknown once Slurm has forgotten the job.",
        )


def _check_arrays(section: Section, max_size: int) -> None:
    if max_size > 1:
        section.ok("arrays", f"up to {max_size:,} jobs each; larger grids are split")
    else:
        advice = "Nothing: each XP is submitted as a job of its own."
        section.warning("arrays", "Job arrays are off.", advice)


def _check_nodes(section: Section, partition: str | None) -> None:
    """Report how many nodes are up, in the partition or else in the whole cluster."""
    scope = f"--partition={partition}" if partition else "--all"
    states, up = {}, set()
    for line in slurm("sinfo", "--Node", "--noheader", "--format=%N|%T|%a", scope).split():
        name, state, availability = line.split("|")
        states[name] = state if availability == "up" else f"partition {availability}"
        if availability == "up" and not _UNUSABLE.search(state):
            up.add(name)
    if not states:
        return  # A partition that doesn't exist is reported with the resources.
    where = f"partition {partition}" if partition else "the cluster"
    summary = f"{len(up)} of {count(len(states), 'node')} up in {where}"
    unusable = some(f"{name} ({state})" for name, state in states.items() if name not in up)
    message = f"{summary}. Not usable: {unusable}."
    if not unusable:
        section.ok("nodes", summary)
    elif up:
        section.warning("nodes", message, "`sinfo -R` gives the reasons. Jobs use the others.")
    else:
        section.problem("nodes", message, "`sinfo -R` gives the reasons. Choose another partition.")


def consequences(settings: Mapping[str, str], partitions: str) -> Iterator[str]:
    """A line for each setting of the site that changes what orch does, or can promise.

    Args:
        partitions: What `scontrol --oneliner show partition` prints.
    """
    yield from _consequences_of_preemption(settings, partitions)
    if settings.get("JobRequeue") == "0":
        yield "JobRequeue=0: jobs ask for --requeue, and go on as new jobs where that is refused"
    if "jobs" in settings.get("PrivateData", "").split(","):
        yield (
            "PrivateData=jobs: a colleague's XP is `unknown` while its job waits, "
            "and after it dies without a record"
        )
    if (wait := settings.get("WaitTime", "0").split()[0]) != "0":
        yield f"WaitTime={wait}: orch's srun turns that off, so that rank 0 can finish"
    if (plugins := settings.get("JobSubmitPlugins", "(null)")) != "(null)":
        yield (
            f"JobSubmitPlugins={plugins}: the site may change a job's partition, time "
            "or right to be requeued"
        )
    if "rl_enable" in settings.get("SlurmctldParameters", ""):
        yield "rl_enable: calls to the controller are limited, and only rank 0 of a job makes any"
    if setting := setting_that_ends_mounts(settings):
        yield (
            f"{setting}: each rank unpacks a slurm.container that is a file, "
            "so name a folder if the image is large"
        )


def _consequences_of_preemption(settings: Mapping[str, str], partitions: str) -> Iterator[str]:
    kill_wait = settings.get("KillWait", "30 sec").split()[0]
    for line in partitions.splitlines():
        fields = dict(re.findall(r"\b(PartitionName|PreemptMode|GraceTime)=(\S+)", line))
        mode = fields.get("PreemptMode", "OFF")
        setting = f"PreemptMode={mode} in {fields.get('PartitionName')}"
        if "SUSPEND" in mode:
            yield f"{setting}: a preempted job pauses, which the watchdog doesn't count"
        elif mode not in ("OFF", "GANG"):
            grace = int(fields.get("GraceTime", 0))
            limit = f"GraceTime={grace}" if grace else f"KillWait={kill_wait}"
            yield f"{setting}: a preempted job goes on, and loses no step if it saves in {limit} s"
