"""Cluster profiles: what differs between sites, kept out of grid files."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.resources import Resources, check_resources, node_names
from ..errors import BackendError, UsageError, did_you_mean
from ..experiment import schema
from ..secrets import with_references
from . import pyproject

_SLURM_CONFS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",  # Where a "configless" node keeps its copy.
)


@dataclass
class Profile:
    """A table `[tool.orch.clusters.NAME]`, with the user's own keys over the project's."""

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
    """The slurm.conf that Slurm's commands would read."""
    if os.environ.get("SLURM_CONF"):
        return Path(os.environ["SLURM_CONF"])
    candidates = [Path(path) for path in _SLURM_CONFS]
    if sbatch := shutil.which("sbatch"):  # Built from source, Slurm looks under its own prefix.
        prefix = Path(sbatch).resolve().parent.parent
        candidates += [prefix / "etc/slurm.conf", prefix / "etc/slurm/slurm.conf"]
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def _finds_a_controller(scontrol: str) -> bool:
    """Whether Slurm knows of a controller. A "configless" login node finds its own in DNS."""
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
    """Whether `sbatch` is on the path and a cluster is configured. It need not answer."""
    if not shutil.which("sbatch"):
        return False
    if os.environ.get("SLURM_CONF_SERVER") or _slurm_conf():
        return True
    scontrol = shutil.which("scontrol")
    return scontrol is not None and _finds_a_controller(scontrol)


def slurm_cluster_name() -> str:
    """The cluster's name in lower case, from slurm.conf or else from the controller."""
    conf = _slurm_conf()
    text = conf.read_text(errors="replace") if conf and os.access(conf, os.R_OK) else ""
    pattern = re.compile(r"^\s*ClusterName\s*=\s*([^\s#]+)", re.IGNORECASE | re.MULTILINE)
    if not pattern.search(text):
        try:
            answer = subprocess.run(
                ["scontrol", "show", "config"], capture_output=True, text=True, timeout=60
            )
            text = answer.stdout + answer.stderr
        except (OSError, subprocess.TimeoutExpired) as error:
            text = str(error)
    if match := pattern.search(text):
        return match[1].lower()
    raise BackendError(
        f"Slurm doesn't answer: {text.strip()[-300:]}\n"
        "Check `scontrol ping`, or use --backend local to run here."
    )


def user_profiles() -> tuple[Path, dict[str, Any]]:
    """The user's own file of profiles, and what it holds if it exists."""
    path = pyproject.user_file("clusters.toml")
    return path, pyproject.read_toml(path) if os.path.isfile(path) else {}


def _profile_name(defined: set[str], user_file: Path) -> str | None:
    """The name that selects a profile: ORCH_CLUSTER, or else that of the Slurm cluster."""
    if name := os.environ.get("ORCH_CLUSTER"):
        if name.lower() not in map(str.lower, defined):
            raise UsageError(
                f"ORCH_CLUSTER is {name!r}, but there is no such cluster profile."
                f"{did_you_mean(name, defined)} Define [tool.orch.clusters.{name}] "
                f"in pyproject.toml, or [{name}] in {user_file}."
            )
        return name.lower()
    if not (defined and has_slurm()):
        return None
    try:
        return slurm_cluster_name()
    except BackendError as error:
        cause = str(error).rpartition("\n")[0]
        raise BackendError(
            f"{cause}\nIts name selects the cluster profile. "
            "Check `scontrol ping`, or set ORCH_CLUSTER."
        ) from None


def select_profile(of_project: dict[str, Any]) -> Profile:
    """The profile that applies here, of the project's and the user's. It is empty if none does."""
    user_file, of_user = user_profiles()
    selected = _profile_name({*of_project, *of_user}, user_file)
    merged: dict[str, Any] = {}
    for name, table in (*of_project.items(), *of_user.items()):
        if name.lower() != selected:
            continue
        schema.load(Profile, table, f"clusters.{name}.", closed=True)
        check_resources(table.get("slurm"), f"clusters.{name}.slurm.")
        for key, value in table.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return Profile(**merged)


def _locate_image(image: str, root: Path) -> str:
    """An image's real path, so that a queued job keeps it when a link like `latest.sif` moves."""
    if "://" in image or "${oc.env:" in image:
        return image
    path = root / os.path.expanduser(os.path.expandvars(image))
    looks_like_path = image.startswith(("/", ".", "~", "$")) or image.endswith((".sif", ".sqsh"))
    return os.path.realpath(path) if looks_like_path or os.path.exists(path) else image


def resolve_resources(
    defaults: Mapping[str, Any], profile: Profile, asked: Mapping[str, Any], root: Path
) -> Resources:
    """The resources of an XP's job, with secrets as `${oc.env:NAME}`, since they are stored.

    Args:
        defaults: The config's `slurm.*` settings.
        profile: Wins over the defaults.
        asked: What the grid or the command asks for this XP, which wins over both.
        root: The project's folder.
    """
    site = {key: getattr(profile, key) for key in ("partition", "account", "qos", "container")}
    site = {key: value for key, value in site.items() if value}
    resources = check_resources({**defaults, **profile.slurm, **site, **asked})
    if resources.gpus and resources.tasks_per_node:
        raise UsageError(
            f"slurm.tasks_per_node={resources.tasks_per_node} is for jobs without GPUs: "
            f"with slurm.gpus={resources.gpus} there is one task per GPU. "
            "Set slurm.gpus=0, or leave tasks_per_node out."
        )
    aliases = (resources.partition or "").split(",")
    values = vars(resources) | {
        "partition": ",".join(profile.partitions.get(name, name) for name in aliases) or None,
        "container": _locate_image(resources.container, root) if resources.container else None,
        "setup": [*profile.setup, *resources.setup],
        "exclude": [*node_names(profile.exclude), *node_names(resources.exclude)] or None,
    }
    storable = {key: with_references(values[key], f"slurm.{key}") for key in values}
    return Resources(**storable)
