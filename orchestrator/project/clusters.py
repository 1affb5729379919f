"""Cluster profiles: what differs between sites, kept out of grid files."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.resources import check_resources
from ..errors import BackendError, UsageError, did_you_mean
from ..experiment import schema
from .pyproject import read_toml

_SLURM_CONFS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",  # Where a "configless" node keeps its copy.
)


@dataclass
class Profile:
    backend: str | None = None
    dir: str | None = None
    partition: str | None = None
    partitions: dict[str, str] = field(default_factory=dict)
    account: str | None = None
    qos: str | None = None
    container: str | None = None
    setup: list[str] = field(default_factory=list)
    exclude: list[str] | str | None = None
    scratch: str | None = None
    paths: dict[str, str] = field(default_factory=dict)
    slurm: dict[str, Any] = field(default_factory=dict)
    ray_address: str | None = None
    ray_max_jobs: schema.Positive | None = None
    ray_group: str | None = None


def _slurm_conf() -> Path | None:
    if os.environ.get("SLURM_CONF"):
        return Path(os.environ["SLURM_CONF"])
    candidates = [Path(path) for path in _SLURM_CONFS]
    if sbatch := shutil.which("sbatch"):  # Built from source, Slurm looks under its own prefix.
        prefix = Path(sbatch).resolve().parent.parent
        candidates += [prefix / "etc/slurm.conf", prefix / "etc/slurm/slurm.conf"]
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def _finds_a_controller(scontrol: str) -> bool:
    """A "configless" login node has no slurm.conf, and finds its controller in DNS. So only Slurm can tell."""
    try:
        answer = subprocess.run(
            [scontrol, "ping"], capture_output=True, text=True, errors="replace", timeout=60
        )
    except subprocess.TimeoutExpired:
        return True  # Without a cluster to wait for, it would have ended at once.
    except OSError:
        return False
    return bool(re.search(r"Slurmctld\(|Unable to contact", answer.stdout + answer.stderr))


def has_slurm() -> bool:
    """Whether `sbatch` is on the path and a cluster is configured, whether or not that answers."""
    if not shutil.which("sbatch"):
        return False
    if os.environ.get("SLURM_CONF_SERVER") or _slurm_conf():
        return True
    scontrol = shutil.which("scontrol")
    return scontrol is not None and _finds_a_controller(scontrol)


def slurm_cluster_name() -> str:
    conf = _slurm_conf()
    text = conf.read_text(errors="replace") if conf and os.access(conf, os.R_OK) else ""
    pattern = re.compile(r"^\s*ClusterName\s*=\s*([^\s#]+)", re.IGNORECASE | re.MULTILINE)
    if not pattern.search(text):
        try:
            done = subprocess.run(
                ["scontrol", "show", "config"], capture_output=True, text=True, timeout=60
            )
            text = done.stdout + done.stderr
        except (OSError, subprocess.TimeoutExpired) as error:
            text = str(error)
    if match := pattern.search(text):
        return match[1].lower()
    raise BackendError(
        f"Slurm doesn't answer: {text.strip()[-300:]}\nCheck `scontrol ping`, or use --backend local to run here."
    )


def select_profile(of_project: dict[str, Any]) -> Profile:
    """The profile that ORCH_CLUSTER or Slurm's cluster name selects. The user's own keys win over the project's."""
    user_file = Path(
        os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "orch", "clusters.toml"
    )
    sources = [of_project, read_toml(user_file) if os.path.isfile(user_file) else {}]
    known = {name for source in sources for name in source}
    name = os.environ.get("ORCH_CLUSTER")
    if name and name.lower() not in map(str.lower, known):
        raise UsageError(
            f"ORCH_CLUSTER is {name!r}, but there is no such cluster profile.{did_you_mean(name, known)} "
            f"Define [tool.orch.clusters.{name}] in pyproject.toml, or [{name}] in {user_file}."
        )
    if not name and known and has_slurm():
        try:
            name = slurm_cluster_name()
        except BackendError as error:
            cause = str(error).rpartition("\n")[0]
            raise BackendError(
                f"{cause}\nIts name selects the cluster profile. Check `scontrol ping`, or set ORCH_CLUSTER."
            ) from None
    merged: dict[str, Any] = {}
    for source in sources:
        for own, table in source.items():
            if name and own.lower() == name.lower():
                schema.load(Profile, table, f"clusters.{own}.", closed=True)
                check_resources(table.get("slurm"), f"clusters.{own}.slurm.")
                for key, value in table.items():
                    merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return Profile(**merged)
