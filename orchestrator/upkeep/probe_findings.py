"""The findings of `orch doctor --job`, from what the test job's ranks said and what they didn't."""

import re
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..backends.base import Backend, Job
from ..config.resources import Resources
from ..experiment.state import State
from ..text import count, shorten, some
from ..util.findings import Section
from .folder_checks import MOVE

_SHARE = f"{MOVE} a file system that all nodes mount at the same path."
_INSTALL = (
    "Put the Python environment where all nodes see it, "
    "or set slurm.python or slurm.setup to start another."
)
_IN_IMAGE = (
    "The image needs sh, Python 3.11 or later, torch and your packages. "
    "slurm.python names its Python."
)
_WAIT_OR_SHRINK = (
    "If the cluster is busy, give a longer --wait. "
    "If it is too small, add nodes, or ask for less with --gpus 0 or --partition."
)
_NO_MODULE = re.compile(r"No module named|Error while finding module")
_NO_PYTHON = re.compile(
    r"^orch: .*(not found|No such file|cannot execute|Permission denied)", re.MULTILINE
)

RankReport = dict[str, Any]
"""All that a rank has printed, as worker/probe.py names it."""


@dataclass
class ProbeResult:
    """What is known of the test job."""

    folder: Path
    resources: Resources
    backend: Backend
    ranks: int
    wait: float
    job_id: str | None = None
    job: Job | None = None
    """As last seen."""
    backend_error: str | None = None
    """Why the scheduler couldn't be asked, the last time."""
    has_ended: bool = False
    interrupted: bool = False
    reports: dict[int, RankReport] = field(default_factory=dict)
    log: list[str] | None = None
    """The job's other output. None if it has no log."""

    @property
    def image(self) -> str | None:
        return self.resources.container if self.backend.capabilities.runs_containers else None

    def _all_have(self, key: str) -> bool:
        reports = self.reports.values()
        return len(reports) >= self.ranks and all(key in report for report in reports)

    @property
    def all_done(self) -> bool:
        return self._all_have("collective")

    @property
    def is_complete(self) -> bool:
        """Whether there is no more to learn. The others wait in vain for a rank without torch."""
        lacks_torch = not all(report.get("torch") for report in self.reports.values())
        return self.all_done or (self._all_have("torch") and lacks_torch)

    @property
    def name(self) -> str:
        return f"Job {self.job_id or 'of unknown id'}"

    @property
    def state_text(self) -> str:
        if self.job is None:
            return "not in the queue"
        return f"{self.job.state} ({self.job.reason})" if self.job.reason else str(self.job.state)

    @property
    def silent_ranks(self) -> list[str]:
        return [str(rank) for rank in range(self.ranks) if rank not in self.reports]

    @property
    def missing_text(self) -> str:
        silent = self.silent_ranks
        return f"no word from rank {some(silent)}" if silent else "the ranks hadn't finished"

    @property
    def output_text(self) -> str:
        """The end of the log, to append to a message."""
        lines = "".join(f"\n  {shorten(line, 300)}" for line in (self.log or [])[-8:])
        return f" Its output ends:{lines}" if lines else ""


def report_findings(section: Section, result: ProbeResult) -> None:
    """Report on the job as a whole, and on each rank."""
    reports = [result.reports[rank] for rank in sorted(result.reports)]
    section.report.ranks = reports
    hosts = list(dict.fromkeys(str(report.get("host")) for report in reports))
    summary = f"{result.job_id} ran {count(result.ranks, 'rank')} on {some(hosts)}"
    if result.is_complete and result.backend.capabilities.is_cluster and len(hosts) == 1:
        section.warning(
            "job",
            f"{summary} alone, since two nodes can't be had for it.",
            "To test the network, use a --partition with two nodes "
            "and a --gpus that divides between them.",
        )
    elif result.is_complete:
        section.ok("job", summary)
    elif result.interrupted:
        state = result.state_text if result.job else "being queued"
        message = f"Interrupted while the job was {state}, so it is cancelled."
        section.warning("job", message, "Run this again. --partition can choose a shorter queue.")
    else:
        section.problem(*(_problem_in_queue(result) or _problem_on_node(result)))
    for report in reports:
        _report_rank(section, result, report)
    _report_collective(section, result)


def _problem_in_queue(result: ProbeResult) -> tuple[str, str, str] | None:
    """Why the job didn't finish, if the scheduler tells: the check, a message and advice."""
    job, name, state = result.job, result.name, result.state_text
    details = f"with {result.missing_text}.{result.output_text}"
    if result.backend_error:
        message = f"{name} can't be asked about: {result.backend_error}"
        return "job", message, "Check `scontrol ping`."
    if job and job.state == State.PENDING:
        message = f"{name} was still {state} after {result.wait:g} s, so it is cancelled."
        return "job", message, result.backend.pending_advice(job) or _WAIT_OR_SHRINK
    if not result.has_ended and (result.log is not None or not job):
        advice = "Give a longer --wait. If that doesn't help, see whether slurm.setup hangs."
        return "job", f"{name} was still running after {result.wait:g} s, {details}", advice
    if job and job.message:
        return "job", f"{name} ended as {state}. {job.message}", "Mend that, and run this again."
    if job and (job.state == State.CANCELLED or job.reason):
        return "job", f"{name} ended as {state}, {details}", "Run this again."
    return None


def _problem_on_node(result: ProbeResult) -> tuple[str, str, str]:
    """Why the job didn't finish, going by its output: the check, a message and advice."""
    name, output = result.name, result.output_text
    log = "\n".join(result.log or [])
    if result.log is None and result.backend.capabilities.starts_ranks:
        cause = f"its first node doesn't see {result.folder} or can't write there"
        return "folder", f"{name} started and left no log, so {cause}.", _SHARE
    if result.silent_ranks and result.image:
        advice = f"Nodes need Apptainer, which slurm.setup can load, or Pyxis. {_IN_IMAGE}"
        return "container", f"{name} couldn't start its ranks in {result.image}.{output}", advice
    if result.silent_ranks and _NO_MODULE.search(log):
        return "interpreter", f"The job's Python lacks orch or what it needs.{output}", _INSTALL
    if result.silent_ranks and _NO_PYTHON.search(log):
        python = result.resources.python
        subject = f"slurm.python is {python!r}, which" if python else "This command's Python"
        return "interpreter", f"{subject} can't be started on the node.{output}", _INSTALL
    advice = "Check slurm.setup, the profile's setup, slurm.python and slurm.srun_args."
    return "job", f"{name} ended with {result.missing_text}.{output}", advice


def _report_rank(section: Section, result: ProbeResult, report: RankReport) -> None:
    """Report on as much as this rank got to say."""
    who = f"rank {report['rank']} on {report.get('host')}"
    if "sees_folder" in report:
        _report_folders(section, result, report, who)
    if "torch" in report:
        _report_interpreter(section, result, report, who)
    if error := report.get("slurm_error"):
        section.problem(
            "requeue",
            f"{who} can't reach Slurm, so a stopped job would not go on: {error}",
            "Put Slurm's commands on the job's path. "
            "If it runs in a container, name that in slurm.container.",
        )
    if "gpus_seen" in report:
        _report_gpus(section, result, report, who)


def _report_folders(section: Section, result: ProbeResult, report: RankReport, who: str) -> None:
    if not report.get("sees_folder"):
        section.problem("folder", f"{who} doesn't see {result.folder}.", _SHARE)
    elif not report.get("writes_folder"):
        message = f"{who} sees {result.folder}, but can't write there: {report.get('write_error')}."
        advice = "Check the folder's permissions, and that it is not mounted read-only."
        section.problem("folder", message, advice)
    else:
        section.ok("folder", f"{who} sees it and can write there")
    if report.get("sees_project") is False:
        message = f"{who} doesn't see the project's folder."
        section.problem("project", message, "Move it to a shared file system.")
    if paths := report.get("missing_paths"):
        message = f"{who} doesn't see {some(paths)}."
        section.problem("paths", message, "Correct `paths` in the cluster profile.")
    if scratch := report.get("bad_scratch"):
        message = f"{who} can't write in {scratch}, so jobs use another temporary folder."
        section.warning("scratch", message, "Correct `scratch` in the cluster profile.")


def _report_interpreter(
    section: Section, result: ProbeResult, report: RankReport, who: str
) -> None:
    python = f"{report.get('python')} in {result.image}" if result.image else report.get("python")
    facts = f"{who} runs {python}: Python {report.get('python_version')}, orch {report.get('orch')}"
    if not report["torch"]:
        message = f"{facts}, and can't import torch: {report.get('torch_error')}"
        section.problem("interpreter", message, _IN_IMAGE if result.image else _INSTALL)
    elif report.get("orch") != version("orch"):
        message = f"{facts}, but this is orch {version('orch')}."
        section.warning("interpreter", message, "Install the same release for both.")
    else:
        section.ok("interpreter", f"{facts}, torch {report['torch']}")


def _report_gpus(section: Section, result: ProbeResult, report: RankReport, who: str) -> None:
    granted, seen = report.get("gpus_granted", 0), report["gpus_seen"]
    facts = f"{who}: {count(granted, 'GPU')} granted, {seen} seen by torch"
    if seen < granted:
        remedy = "Install a CUDA torch"
        if report.get("cuda"):
            remedy = "Check the driver with `nvidia-smi` on that node"
        effect = "" if seen else " With device=auto, jobs would train on the CPU."
        section.warning("GPUs", f"{facts}.{effect}", f"{remedy}, or set slurm.gpus=0.")
    elif seen > granted:
        message = f"{facts}, so jobs can take each other's."
        section.warning("GPUs", message, "Ask the admins to confine GPUs to jobs.")
    elif result.resources.gpus and not granted and result.backend.capabilities.grants_exact_gpus:
        message = f"{facts}, though it asked for some."
        section.warning("GPUs", message, "Check slurm.srun_args and slurm.setup.")
    else:
        section.ok("GPUs", facts)


def _report_collective(section: Section, result: ProbeResult) -> None:
    reports = [report for report in result.reports.values() if "collective" in report]
    errors = [
        f"Rank {report['rank']} on {report['host']}: {report.get('collective_error')}"
        for report in reports
        if not report["collective"]
    ]
    if errors:
        section.problem(
            "collective",
            "\n".join(errors[:4]),
            "The nodes must reach each other by name, on TCP ports from 20000. Check the firewall, "
            "or set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME in the profile's setup.",
        )
    elif result.all_done:
        ranks, libraries = count(result.ranks, "rank"), " and ".join(reports[0]["collective"])
        section.ok("collective", f"an all-reduce among {ranks} over {libraries} gave the right sum")
