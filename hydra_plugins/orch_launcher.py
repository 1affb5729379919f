"""Hydra's `hydra/launcher=orch`, which runs a multirun's jobs as XPs of orch.

Every Hydra app in the environment imports this module as it starts. So it imports only what Hydra
has loaded by then, and the work is in `orchestrator.integrations.hydra_launcher`.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

OPTIONS = {
    "name": None,
    "backend": None,
    "retry": True,  # Hydra's own launcher would run a failed job again too.
    "replace_done": False,
    "on_stale": None,
    "on_drift": None,
    "code": None,
    "snapshot": True,
    "interval": None,
}
"""The keywords of `orchestrator.sweep` that `hydra.launcher.*` takes."""

SLURM_SETTINGS = """
    gpus gpu_type nodes tasks_per_node one_task_per_node cpus_per_gpu cpus_per_task mem_per_gpu
    time signal_delay_s max_num_timeout partition account qos constraint comment exclude nodelist
    array_parallelism xps_per_job xps_at_once share_gpus dependents container container_mounts
    container_chdir force_chdir setup python srun_args additional_parameters ray_resources
    ray_run_name
""".split()  # noqa: SIM905
"""The fields of orch's `Resources`. Hydra wants a plus before any key that is not listed."""


class OrchLauncher(Launcher):
    """Submits the jobs that are missing, waits for them, and returns their results."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from orchestrator.integrations.hydra_launcher import launcher_for

        self._launcher = launcher_for(self._settings)
        self._launcher.setup(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._launcher.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="orch",
    provider="orch",
    node={
        "_target_": f"{__name__}.OrchLauncher",
        "_convert_": "all",
        **OPTIONS,
        **dict.fromkeys(SLURM_SETTINGS),
    },
)
