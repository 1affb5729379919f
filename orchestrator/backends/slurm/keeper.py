"""A launch's keeper: a small job without GPUs, which is pending until another job has ended.

The tail of that job normally does the work, and has the keeper wait for the others. So the keeper
runs only if a tail was lost, or couldn't submit since its own job counted against the site's limit.
"""

import hashlib
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.resources import Resources
from ...errors import BackendError
from ...experiment.state import State
from ...experiment.store import Store
from ...util import records
from .. import tails
from ..base import Job, Keeper, NoAnswer, SubmitLimit
from ..shell import has_reference, shell_word
from . import sbatch, script
from .commands import slurm
from .queue import by_key, cancel_ids, list_queue

MAX_DEPENDENCIES = 100
SPARES = 3
"""How many keepers in a row may die before one has got through its work."""
_OWN = "ORCH_JOB_KEEPER"
"""In a keeper, its job's id."""


class SlurmKeeper(Keeper):
    """The keeper of the launch that has this folder."""

    def __init__(self, store: Store, launch_folder: Path) -> None:
        self._store = store
        self._name = launch_folder.name
        self._folder = launch_folder / "keeper"
        self._spares = self._folder / "spares"
        self._token = hashlib.sha1(os.fsencode(launch_folder)).hexdigest()[:12]

    def is_wanted(self) -> bool:
        return records.exists(self._spares)

    def arm(self, resources: Resources, job_ids: Sequence[str] | None, seconds: float) -> None:
        if job_ids is not None or not self.is_wanted():
            self._folder.mkdir(0o700, exist_ok=True)
            records.write_text(self._spares, f"{SPARES}\n")
        # With `?`, the end of any one of the jobs will do.
        dependency = "?".join(f"afterany:{job}" for job in (job_ids or [])[:MAX_DEPENDENCIES])
        begin = f"now+{round(seconds)}"
        pending = [job.job_id for job in self._jobs() if job.state is State.PENDING and job.job_id]
        cancel_ids(pending[1:])
        if pending and (job_ids is None or self._retime(pending[0], dependency, begin)):
            return
        try:
            self._submit(resources, {"dependency": dependency, "begin": begin})
        except SubmitLimit:
            if _OWN not in os.environ or job_ids is None:
                raise
            self._requeue_itself(dependency, begin)

    def dismiss(self) -> None:
        if self.is_wanted():
            self._spares.unlink(missing_ok=True)
            others = [job.job_id for job in self._jobs() if job.job_id != os.environ.get(_OWN)]
            cancel_ids(list(filter(None, others)))

    def _jobs(self) -> list[Job]:
        jobs = by_key(list_queue([os.getuid()])).get((self._token, 0), [])
        return [job for job in jobs if job.is_live]

    def _retime(self, job_id: str, dependency: str, begin: str) -> bool:
        """Change when a pending keeper starts. False if it has started or ended meanwhile."""
        try:
            changes = [f"Dependency={dependency}", f"StartTime={begin}"]
            slurm("scontrol", "update", f"JobId={job_id}", *changes)
        except NoAnswer:
            raise
        except BackendError:
            return any(job.job_id == job_id and job.state is State.PENDING for job in self._jobs())
        return True

    def _requeue_itself(self, dependency: str, begin: str) -> None:
        """Go on as the next keeper, which takes no more room. Slurm ends this start of it."""
        slurm("scontrol", "requeue", os.environ[_OWN])
        with suppress(BackendError):
            self._retime(os.environ[_OWN], dependency, begin)

    def _submit(self, resources: Resources, timing: dict[str, str]) -> None:
        """Send it where the XPs go, or else, as that may be for GPUs alone, where any job goes."""
        site = script.site_options(resources)
        anywhere = {name: site[name] for name in site if name in ("account", "wckey", "comment")}
        try:
            sbatch.send(self._folder, self._render(site, timing), 1)
        except (SubmitLimit, NoAnswer):
            raise
        except BackendError:
            if anywhere == site:
                raise
            sbatch.send(self._folder, self._render(anywhere, timing), 1)

    def _render(self, site: dict[str, Any], timing: dict[str, str]) -> str:
        folder = str(self._folder)
        options = site | timing
        options |= {
            "job-name": f"{self._name}-keeper:{self._token}",
            "chdir": folder,
            "output": f"{folder.replace('%', '%%')}/log",
            "open-mode": "append",
            "nodes": 1,
            "ntasks": 1,
            "gres": "none",
            "mem": "4G",  # Composing for a Dora project imports torch.
            "time": 10,
            "requeue": True,
        }
        header, secret_options = script.option_lines({k: v for k, v in options.items() if v})
        secret_words = [
            shell_word(f"--{name}={value}") for name, value in site.items() if has_reference(value)
        ]
        spare = ["sbatch", "--dependency=afterany:$SLURM_JOB_ID", "--begin=now+5", *secret_words]
        arguments = shlex.join(["--keeper", str(self._store.folder), self._name])
        lines = [
            "#!/bin/bash",
            *header,
            *secret_options,
            f"cd {shlex.quote(folder)} && read -r spares <spares || exit 0  # Dismissed.",
            "# First of all, since it may be killed: queue another to take its place.",
            'if [ "$spares" -gt 0 ]; then',
            "    echo $((spares - 1)) >spares",
            f'    timeout 2 {" ".join(spare)} "$0"',
            "fi",
            f"export {_OWN}=$SLURM_JOB_ID",
            *tails.python_lines(self._store, arguments),
        ]
        return "\n".join(lines) + "\n"
