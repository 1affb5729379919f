"""`orch eval`: the solver's `evaluate` stage, with proof that it used the data that was given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf, read_write

from ..config.overrides import literal
from ..errors import UsageError
from ..training.data import Splits
from ..training.metrics import to_jsonable

if TYPE_CHECKING:
    from ..training.solver import Solver

_RESOLVER = "orch_eval_data"
_ADVICE = (
    "Have build_datasets() return an 'evaluate' dataset that is made from self.cfg.datasource.evaluate, "
    "or have evaluate() read that key."
)


class DataWatch:
    """Tells whether `datasource.KEY` was read. Until it is, the key holds an interpolation."""

    def __init__(self, cfg: DictConfig, data: str | list[str], key: str = "evaluate") -> None:
        self.data, self.was_read = data, False

        def give(*, _parent_: DictConfig) -> str | list[str]:
            self.was_read = True
            with read_write(_parent_):
                _parent_[key] = literal(
                    data
                )  # A loader's worker may get the config, and has no such resolver.
            return data

        OmegaConf.register_new_resolver(f"{_RESOLVER}_{key}", give, replace=True)
        with read_write(cfg.datasource):
            cfg.datasource[key] = f"${{{_RESOLVER}_{key}:}}"


def _ignored(solver: "Solver", how: str) -> UsageError:
    return UsageError(
        f"--data sets datasource.evaluate, but {type(solver).__name__} {how}. {_ADVICE}"
    )


def _as_validation_data(solver: "Solver", watch: DataWatch) -> DataWatch:
    """A solver that has no use for `datasource.evaluate` may well read the same data as `datasource.valid`."""
    sources = solver.cfg.get("datasource")
    if not (isinstance(sources, DictConfig) and "valid" in sources and "datasets" in vars(solver)):
        return watch
    watch, solver.needed_splits = DataWatch(solver.cfg, watch.data, "valid"), {"valid"}
    del solver.datasets
    vars(solver)["datasets"] = Splits(
        {"evaluate": solver.datasets["valid"]} if solver.datasets.name_for("valid") else {}
    )
    return watch


def _on_given_data(solver: "Solver", watch: DataWatch) -> Any:
    _ = solver.datasets
    if not (watch.was_read or solver.overrides("evaluate")):
        watch = _as_validation_data(solver, watch)
    datasets = solver.datasets
    datasets.used = set()
    if not solver.overrides("evaluate"):
        if not watch.was_read:
            raise _ignored(
                solver,
                "reads neither that key nor datasource.valid, so the result would be of other data",
            )
        if not datasets.name_for("evaluate"):
            raise _ignored(
                solver, "has no 'evaluate' dataset, so the result would be of the validation data"
            )
    metrics = solver.run_stage("evaluate", solver.without_training("evaluate"))
    if not any(solver.runtime.control_group.gather(watch.was_read)):
        raise _ignored(solver, "never read that key, so the result is of other data")
    if (
        datasets.name_for("valid") in datasets.used
        and datasets.name_for("evaluate") not in datasets.used
    ):
        raise _ignored(solver, "evaluated its validation data")
    return metrics


def evaluate(solver: "Solver", watch: DataWatch | None) -> dict[str, Any]:
    vars(solver)["log_metrics"] = lambda *_, **__: (
        None
    )  # flashy would tell them as those of an epoch to come.
    sources = solver.cfg.get("datasource")
    has_own = watch is not None or (isinstance(sources, Mapping) and bool(sources.get("evaluate")))
    if not solver.overrides("evaluate"):  # The solver's own may use any split.
        solver.needed_splits = {"evaluate"} if has_own else {"evaluate", "valid"}
    if watch:
        metrics = _on_given_data(solver, watch)
    elif solver.has_stage("evaluate"):
        metrics = solver.run_stage("evaluate", solver.without_training("evaluate"))
    else:
        raise UsageError(
            f"{type(solver).__name__} has no 'test' or 'valid' dataset. Give one with --data."
        )
    if not (
        result := {
            key: value for key, value in to_jsonable(metrics or {}).items() if key != "duration"
        }
    ):
        raise UsageError(
            f"{type(solver).__name__}.evaluate() returned no metrics. Return a dict, such as {{'loss': 1}}."
        )
    return result
