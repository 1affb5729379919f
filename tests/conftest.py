import os
import signal
import socket
import subprocess
import sys

import compositions
import process_state
import pytest
import ray_cluster
from clusters import Cluster
from fake_backend import FakeScheduler
from hypothesis import settings
from labs import Lab
from made_up import Shelf
from pacing import pytest_collection_finish, pytest_collection_modifyitems  # noqa: F401
from support import REPOSITORY, Sandbox, unavailable

import orchestrator
from orchestrator.backends import registry
from orchestrator.config import stored
from orchestrator.config.compose import Composer
from orchestrator.config.hydra_loader import HydraSession
from orchestrator.project.project import Project
from orchestrator.worker.watchdog import Watchdog

settings.register_profile("orch", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("orch")
# A shell's background jobs ignore Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The C library keeps the RES_OPTIONS of its first look-up. Those of `isolated` would cut this
# process off from the hub.
socket.getaddrinfo("localhost", None)


def pytest_itemcollected(item):
    """Mark the tests that use Slurm or Ray, and keep those of any cluster in their own folder."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    chosen = [parameters.get(name) for name in ("backend", "any_slurm", "anywhere")]
    services = {*item.fixturenames, *chosen}
    if {"slurm", "no_accounting"} & services:
        item.add_marker("slurm")
    if "ray" in services:
        item.add_marker("ray")
    is_in_place = item.path.is_relative_to(REPOSITORY / "tests/cluster")
    if {"slurm", "no_accounting", "ray"} & services and not is_in_place:
        raise pytest.UsageError(f"{item.nodeid} needs a cluster. Move it to tests/cluster.")


@pytest.fixture(autouse=True)
def _restored(tmp_path):
    """Undo what the test does to this process. By its name, it encloses the other fixtures."""
    with process_state.restored(tmp_path):
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Hide the developer's own settings, GPUs and Slurm."""
    for name in [name for name in os.environ if name.startswith(("ORCH_", "DORA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ORCH_BACKEND", "local")
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Without a slurm.conf, Slurm's commands would ask DNS for one.
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user-config"))
    # Each test books cores and GPUs by itself.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user-state"))
    monkeypatch.chdir(tmp_path)
    with process_state.ending_threads():  # While they still have the test's variables.
        yield


@pytest.fixture(autouse=True)
def no_sentinel(monkeypatch):
    """Spare runs in this process the start of a sentinel, which could only kill pytest."""
    monkeypatch.setattr(Watchdog, "renew_sentinel", lambda self, grace_seconds: None)


@pytest.fixture(autouse=True)
def kept_composers(monkeypatch, request):
    """Hand a project's composer on to the test's next command, which saves the start of Hydra.

    A composer notices changed files by itself. Tests that aren't about configs also share what
    Hydra has composed.
    """
    if request.node.get_closest_marker("fresh_composers"):
        return
    if request.path.parent.name != "config":
        monkeypatch.setattr(HydraSession, "compose", compositions.compose)
    composers = {}

    def composer_of(project):
        key = repr(project)
        if key not in composers:
            composers[key] = Composer(project)
        composers[key].location = project
        return composers[key]

    monkeypatch.setattr(Project, "_new_composer", composer_of)
    monkeypatch.setattr(stored, "Composer", composer_of)


@pytest.fixture
def slurm(monkeypatch, isolated):
    """The sandbox cluster as the default back end. A real cluster is never used."""
    try:
        config = subprocess.run(
            ["scontrol", "show", "config"], capture_output=True, text=True, timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        config = ""
    if "ClusterName=sandbox" not in config.replace(" ", ""):
        unavailable('needs Slurm: scripts/slurm-sandbox up && eval "$(scripts/slurm-sandbox env)"')
    monkeypatch.delenv("ORCH_BACKEND")


@pytest.fixture
def ray(monkeypatch, isolated, request):
    """The sandbox's Ray cluster as the default back end. Name it before the project."""
    if not ray_cluster.is_up():
        unavailable("needs Ray: scripts/ray-sandbox up, as root")
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    for name, value in ray_cluster.VARIABLES.items():
        monkeypatch.setenv(name, value)
    with ray_cluster.entered(alone=request.node.get_closest_marker("alone_on_ray") is not None):
        yield


def _backend_parameters():
    """Tests of Ray may have to wait for one that has the cluster to itself."""
    marks = {"ray": pytest.mark.timeout(ray_cluster.TIMEOUT)}
    return [pytest.param(name, marks=marks.get(name, ())) for name in registry.backend_names()]


@pytest.fixture(params=_backend_parameters())
def backend(request, monkeypatch, isolated):
    """Each registered back end as the default. If it needs a service, a fixture has its name."""
    if request.param in globals():
        request.getfixturevalue(request.param)
    else:
        monkeypatch.setenv("ORCH_BACKEND", request.param)
    return request.param


@pytest.fixture
def attended(monkeypatch, isolated):
    """Jobs carry nothing on, so a killed one stays failed until a command submits it again."""
    monkeypatch.setenv("ORCH_UNATTENDED", "0")


@pytest.fixture
def fake_backend(monkeypatch, isolated):
    """A scheduler in memory as the default back end, `fake`. Name it before the project."""
    scheduler = FakeScheduler()
    registry.register(scheduler.backend_class)
    monkeypatch.setenv("ORCH_BACKEND", "fake")
    yield scheduler
    registry.unregister("fake")


@pytest.fixture(scope="session")
def _spare_clusters():
    started = []
    yield started
    for cluster in started:
        cluster.close()


@pytest.fixture
def no_accounting(slurm, _spare_clusters, monkeypatch):
    """A cluster without `sacct` as the default back end. It is shared, like the first."""
    if not _spare_clusters:
        _spare_clusters.append(Cluster("--no-accounting"))
    monkeypatch.setenv("SLURM_CONF", str(_spare_clusters[0].conf))


@pytest.fixture(params=["slurm", "no_accounting"])
def any_slurm(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=["local", "slurm", "no_accounting"])
def anywhere(request):
    """Each back end, and Slurm without accounting too. Gives the back end's name."""
    if request.param == "local":
        return "local"
    request.getfixturevalue(request.param)
    return "slurm"


@pytest.fixture
def held(anywhere, plain, monkeypatch):
    """The `plain` project, whose jobs stay pending."""
    if anywhere == "slurm":
        plain.write(
            "config/config.yaml", "x: 0\nslurm: {gpus: 0, additional_parameters: {hold: true}}\n"
        )
        yield plain
        return
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    orchestrator.launch(["x=-1", "gate=never"])  # It takes the only core.
    yield plain


@pytest.fixture
def own_cluster(slurm, monkeypatch):
    """Start a cluster with these arguments of `slurm-sandbox up`. Name it before the project."""
    started = []

    def start(*arguments):
        started.append(cluster := Cluster(*arguments))
        monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
        return cluster

    yield start
    for cluster in started:
        cluster.close()


@pytest.fixture
def lone_slurm(own_cluster):
    """A cluster for a test of preemption. On the shared one, other tests would preempt its job."""
    own_cluster("--no-accounting")


def _sandbox(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.root)
    yield sandbox
    sandbox.close()
    # These may have come from another folder, as from a fixture of the test's module.
    for name in ("plain", "probe", "feeding", "habits"):
        sys.modules.pop(name, None)


@pytest.fixture
def builtin(tmp_path, monkeypatch):
    """An empty folder, where orch uses its built-in project."""
    yield from _sandbox(Sandbox(tmp_path / "work"), monkeypatch)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project that trains fixtures/probe.py."""
    yield from _sandbox(Sandbox.with_probe(tmp_path / "work"), monkeypatch)


@pytest.fixture
def plain(tmp_path, monkeypatch):
    """A project whose entry point is a plain function, fixtures/plain.py."""
    yield from _sandbox(Sandbox.with_plain_main(tmp_path / "work"), monkeypatch)


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """A project to fill with made-up XPs."""
    monkeypatch.chdir((made := Shelf(tmp_path / "work")).root)
    return made


@pytest.fixture
def custom(project, request):
    """Write a subclass of Probe, and return the override that selects it."""
    module = f"custom_{request.node.originalname}"

    def write(body):
        sys.modules.pop(module, None)
        project.write(f"{module}.py", f"from probe import *\n\nclass Custom(Probe):\n{body}")
        return f"solver._target_={module}.Custom"

    return write


@pytest.fixture
def counting(tmp_path, monkeypatch):
    """A project whose history tells what made it."""
    yield from _sandbox(Lab(tmp_path / "work"), monkeypatch)
