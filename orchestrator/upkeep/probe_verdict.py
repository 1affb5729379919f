"""From what the test job's ranks said, and what they didn't, to findings."""

import re
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..backends.base import Capabilities, Job
from ..config.resources import Resources
from ..experiment.state import State
from ..text import count, shorten, some
from ..util.findings import Section
from .folder_checks import MOVE

SHARE = f"{MOVE} a file system that all nodes mount at the same path."
INSTALL = "Put the Python environment where all nodes see it, or set slurm.python or slurm.setup to start another."
IN_IMAGE = "The image needs sh, Python 3.11 or later, torch and your packages. slurm.python names its Python."

_PENDING_ADVICE = {
    "can't meet": "Ask for less, as with --gpus 0, or add nodes to the cluster.",
    "Held": "Something holds new jobs: look for `hold` in slurm.additional_parameters, or ask the admins.",
    "Partition|NodeNotAvail|Nodes_required|Nodes required|Down": "Check `sinfo`, or choose another --partition.",
    "QOS|Assoc|Account|Limit": "A limit of your account or QOS applies. Wait for your other jobs, or ask for less.",
}


@dataclass
class Outcome:
    folder: Path
    resources: Resources
    capabilities: Capabilities
    ranks: int
    wait: float
    job_id: str | None = None
    job: Job | None = None
    """As last seen."""
    silence: str | None = None
    """Why the scheduler couldn't be asked, the last time."""
    has_ended: bool = False
    interrupted: bool = False
    reports: dict[int, dict[str, Any]] = field(default_factory=dict)
    log: list[str] | None = None
    """The job's other output. None if it has no log."""

    @property
    def image(self) -> str | None:
        return self.resources.container if self.capabilities.runs_containers else None

    def _all_have(self, key: str) -> bool:
        return len(self.reports) >= self.ranks and all(
            key in report for report in self.reports.values()
        )

    @property
    def all_done(self) -> bool:
        return self._all_have("collective")

    @property
    def is_complete(self) -> bool:
        """The others would wait in vain for a rank without torch."""
        return self.all_done or (
            self._all_have("torch") and not all(r["torch"] for r in self.reports.values())
        )


def _output(outcome: Outcome) -> str:
    lines = "".join(f"\n  {shorten(line, 300)}" for line in (outcome.log or [])[-8:])
    return f" Its output ends:{lines}" if lines else ""


def _judge_unfinished(section: Section, outcome: Outcome) -> None:
    job, name = outcome.job, f"Job {outcome.job_id or 'of unknown id'}"
    state = f"{job.state}{f' ({job.reason})' if job.reason else ''}" if job else "not in the queue"
    silent = [str(rank) for rank in range(outcome.ranks) if rank not in outcome.reports]
    missing = f"no word from rank {some(silent)}" if silent else "the ranks hadn't finished"
    python, log = outcome.resources.python, "\n".join(outcome.log or [])
    if outcome.interrupted:
        message = (
            f"Interrupted while the job was {state if job else 'being queued'}, so it is cancelled."
        )
        section.warning("job", message, "Run this again. --partition can choose a shorter queue.")
    elif outcome.silence:
        section.problem(
            "job", f"{name} can't be asked about: {outcome.silence}", "Check `scontrol ping`."
        )
    elif job and job.state == State.PENDING:
        advice = next(
            (text for words, text in _PENDING_ADVICE.items() if re.search(words, job.reason or "")),
            None,
        )
        advice = (
            advice
            or "The queue is busy. Give a longer --wait, or ask for less with --gpus 0 or --partition."
        )
        section.problem(
            "job", f"{name} was still {state} after {outcome.wait:g} s, so it is cancelled.", advice
        )
    elif not outcome.has_ended and (outcome.log is not None or not job):
        message = (
            f"{name} was still running after {outcome.wait:g} s, with {missing}.{_output(outcome)}"
        )
        section.problem(
            "job",
            message,
            "Give a longer --wait. If that doesn't help, see whether slurm.setup hangs.",
        )
    elif job and job.message:
        section.problem(
            "job", f"{name} ended as {state}. {job.message}", "Mend that, and run this again."
        )
    elif job and (job.state == State.CANCELLED or job.reason):
        section.problem(
            "job", f"{name} ended as {state}, with {missing}.{_output(outcome)}", "Run this again."
        )
    elif outcome.log is None and outcome.capabilities.starts_ranks:
        message = f"{name} started and left no log, so its first node doesn't see {outcome.folder} or can't write there."
        section.problem("folder", message, SHARE)
    elif silent and outcome.image:
        message = f"{name} couldn't start its ranks in {outcome.image}.{_output(outcome)}"
        section.problem(
            "container",
            message,
            f"Nodes need Apptainer, which slurm.setup can load, or Pyxis. {IN_IMAGE}",
        )
    elif silent and re.search(r"No module named|Error while finding module", log):
        section.problem(
            "interpreter",
            f"The job's Python lacks orch or what it needs.{_output(outcome)}",
            INSTALL,
        )
    elif silent and re.search(
        r"^orch: .*(not found|No such file|cannot execute|Permission denied)", log, re.M
    ):
        which = f"slurm.python is {python!r}, which" if python else "This command's Python"
        section.problem(
            "interpreter", f"{which} can't be started on the node.{_output(outcome)}", INSTALL
        )
    else:
        message = f"{name} ended with {missing}.{_output(outcome)}"
        section.problem(
            "job",
            message,
            "Check slurm.setup, the profile's setup, slurm.python and slurm.srun_args.",
        )


def _judge_folder(section: Section, outcome: Outcome, report: dict[str, Any], who: str) -> None:
    if not report.get("sees_folder"):
        section.problem("folder", f"{who} doesn't see {outcome.folder}.", SHARE)
    elif not report.get("writes_folder"):
        message = (
            f"{who} sees {outcome.folder}, but can't write there: {report.get('write_error')}."
        )
        section.problem(
            "folder",
            message,
            "Check the folder's permissions, and that it is not mounted read-only.",
        )
    else:
        section.ok("folder", f"{who} sees it and can write there")
    if report.get("sees_project") is False:
        section.problem(
            "project",
            f"{who} doesn't see the project's folder.",
            "Move it to a shared file system.",
        )
    if paths := report.get("missing_paths"):
        section.problem(
            "paths", f"{who} doesn't see {some(paths)}.", "Correct `paths` in the cluster profile."
        )
    if scratch := report.get("bad_scratch"):
        message = f"{who} can't write in {scratch}, so jobs use another temporary folder."
        section.warning("scratch", message, "Correct `scratch` in the cluster profile.")


def _judge_interpreter(
    section: Section, outcome: Outcome, report: dict[str, Any], who: str
) -> None:
    python = f"{report.get('python')} in {outcome.image}" if outcome.image else report.get("python")
    what = f"{who} runs {python}: Python {report.get('python_version')}, orch {report.get('orch')}"
    if not report["torch"]:
        advice = IN_IMAGE if outcome.image else INSTALL
        section.problem(
            "interpreter", f"{what}, and can't import torch: {report.get('torch_error')}", advice
        )
    elif report.get("orch") != (own := version("orch")):
        section.warning(
            "interpreter", f"{what}, but this is orch {own}.", "Install the same release for both."
        )
    else:
        section.ok("interpreter", f"{what}, torch {report['torch']}")


def _judge_gpus(section: Section, outcome: Outcome, report: dict[str, Any], who: str) -> None:
    granted, seen = report.get("gpus_granted", 0), report["gpus_seen"]
    message = f"{who}: {count(granted, 'GPU')} granted, {seen} seen by torch"
    if seen < granted:
        cause = (
            "Check the driver with `nvidia-smi` on that node"
            if report.get("cuda")
            else "Install a CUDA torch"
        )
        effect = "" if seen else " With device=auto, jobs would train on the CPU."
        section.warning("GPUs", f"{message}.{effect}", f"{cause}, or set slurm.gpus=0.")
    elif seen > granted:
        section.warning(
            "GPUs",
            f"{message}, so jobs can take each other's.",
            "Ask the admins to confine GPUs to jobs.",
        )
    elif outcome.resources.gpus and not granted and outcome.capabilities.grants_exact_gpus:
        section.warning(
            "GPUs",
            f"{message}, though it asked for some.",
            "Check slurm.srun_args and slurm.setup.",
        )
    else:
        section.ok("GPUs", message)


def _judge_collective(section: Section, outcome: Outcome) -> None:
    reports = [report for report in outcome.reports.values() if "collective" in report]
    if failed := [report for report in reports if not report["collective"]]:
        section.problem(
            "collective",
            "\n".join(
                f"Rank {one['rank']} on {one['host']}: {one.get('collective_error')}"
                for one in failed[:4]
            ),
            "The nodes must reach each other by name, on TCP ports from 20000. Check the firewall, or set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME in the profile's setup.",
        )
    elif outcome.all_done:
        over = " and ".join(reports[0]["collective"])
        section.ok(
            "collective",
            f"an all-reduce among {count(outcome.ranks, 'rank')} over {over} gave the right sum",
        )


def judge(section: Section, outcome: Outcome) -> None:
    section.report.ranks = reports = [outcome.reports[rank] for rank in sorted(outcome.reports)]
    hosts = list(dict.fromkeys(str(report.get("host")) for report in reports))
    summary = f"{outcome.job_id} ran {count(outcome.ranks, 'rank')} on {some(hosts)}"
    if not outcome.is_complete:
        _judge_unfinished(section, outcome)
    elif outcome.capabilities.is_cluster and len(hosts) == 1:
        advice = "To test the network, use a --partition with two nodes and a --gpus that divides between them."
        section.warning("job", f"{summary} alone, since two nodes can't be had for it.", advice)
    else:
        section.ok("job", summary)
    for report in reports:
        who = f"rank {report['rank']} on {report.get('host')}"
        if "sees_folder" in report:
            _judge_folder(section, outcome, report, who)
        if "torch" in report:
            _judge_interpreter(section, outcome, report, who)
        if error := report.get("slurm_error"):
            advice = "Put Slurm's commands on the job's path. If it runs in a container, name that in slurm.container."
            section.problem(
                "requeue",
                f"{who} can't reach Slurm, so a stopped job would not go on: {error}",
                advice,
            )
        if "gpus_seen" in report:
            _judge_gpus(section, outcome, report, who)
    _judge_collective(section, outcome)
