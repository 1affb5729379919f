"""`orch eval`: the solver's `evaluate` stage, with proof that it used the data that was given."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from ..config.nodes import REGISTERING_METHODS
from ..config.overrides import literal
from ..errors import UsageError
from ..training.data import Splits
from ..training.metrics import to_jsonable
from ..training.solver import Solver


class DataWatch:
    """Tells whether `datasource.KEY` was read. Until it is, the key holds an interpolation."""

    def __init__(self, cfg: DictConfig, data: str | list[str], key: str = "evaluate") -> None:
        self.data = data
        self.was_read = False

        def resolve(*, _parent_: DictConfig) -> str | list[str]:
            self.was_read = True
            with read_write(_parent_):  # A loader's worker may get the config, and has no resolver.
                _parent_[key] = literal(data)
            return data

        resolver = f"orch_eval_data_{key}"
        getattr(OmegaConf, REGISTERING_METHODS[0])(resolver, resolve, replace=True)
        with read_write(cfg.datasource):
            cfg.datasource[key] = f"${{{resolver}:}}"


def _ignored(solver: Solver, how: str) -> UsageError:
    return UsageError(
        f"--data sets datasource.evaluate, but {type(solver).__name__} {how}. Have "
        "build_datasets() return an 'evaluate' dataset that is made from "
        "self.cfg.datasource.evaluate, or have evaluate() read that key."
    )


def _as_validation_data(solver: Solver, watch: DataWatch) -> DataWatch:
    """Rebuild the datasets with the data as `datasource.valid`, and evaluate on that split."""
    sources = solver.cfg.get("datasource")
    if not (isinstance(sources, DictConfig) and "valid" in sources and "datasets" in vars(solver)):
        return watch
    watch = DataWatch(solver.cfg, watch.data, "valid")
    solver.needed_splits = {"valid"}
    del solver.datasets
    splits = {"evaluate": solver.datasets["valid"]} if solver.datasets.name_for("valid") else {}
    vars(solver)["datasets"] = Splits(splits)
    return watch


def _run_stage(solver: Solver) -> Any:
    return solver.run_stage("evaluate", solver.without_training("evaluate"))


def _run_stage_on_given_data(solver: Solver, watch: DataWatch) -> Any:
    """Evaluate, and raise if the result is or would be of other data."""
    _ = solver.datasets  # Building them may read the key.
    if not solver.overrides("evaluate"):
        if not watch.was_read:
            watch = _as_validation_data(solver, watch)
        if not watch.was_read:
            how = "reads neither that key nor datasource.valid"
            raise _ignored(solver, f"{how}, so the result would be of other data")
        if not solver.datasets.name_for("evaluate"):
            how = "has no 'evaluate' dataset"
            raise _ignored(solver, f"{how}, so the result would be of the validation data")
    datasets = solver.datasets
    datasets.used = set()
    metrics = _run_stage(solver)
    if not any(solver.runtime.control_group.gather(watch.was_read)):
        raise _ignored(solver, "never read that key, so the result is of other data")
    used_valid = datasets.name_for("valid") in datasets.used
    if used_valid and datasets.name_for("evaluate") not in datasets.used:
        raise _ignored(solver, "evaluated its validation data")
    return metrics


def evaluate(solver: Solver, watch: DataWatch | None) -> dict[str, Any]:
    """The metrics of the solver's `evaluate` stage. `watch` is on the data of `--data`, if any."""
    # flashy would log the metrics as those of an epoch to come.
    vars(solver)["log_metrics"] = lambda *_, **__: None
    name = type(solver).__name__
    if not solver.overrides("evaluate"):  # The solver's own may use any split.
        sources = solver.cfg.get("datasource")
        has_data = watch or (isinstance(sources, Mapping) and sources.get("evaluate"))
        solver.needed_splits = {"evaluate"} if has_data else {"evaluate", "valid"}
    if watch:
        returned = _run_stage_on_given_data(solver, watch)
    elif solver.has_stage("evaluate"):
        returned = _run_stage(solver)
    else:
        raise UsageError(f"{name} has no 'test' or 'valid' dataset. Give one with --data.")
    metrics = to_jsonable(returned or {})
    metrics.pop("duration", None)
    if not metrics:
        raise UsageError(
            f"{name}.evaluate() returned no metrics. Return a dict, such as {{'loss': 1}}."
        )
    return metrics
