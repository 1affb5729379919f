"""The config keys that `Solver` reads, with their types and their values where a config has none.

They live apart from the solver so that the launcher can check them without importing torch. Each
class is one section of the config. `project/template/config/orch_defaults.yaml` explains each key.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from ..errors import UsageError, raise_all
from ..experiment import schema
from ..experiment.config import resolved
from ..experiment.schema import Amount, Fraction, Natural, Positive
from ..text import count
from .layout import DEGREES, Parallel
from .plugin_names import entries_of, target_of
from .trackers import check_solver_trackers

SPLITS = ("train", "valid", "evaluate", "generate")
Seed = Annotated[int, "a whole number from 0 to 4294967295", lambda value: 0 <= value < 2**32]
Stage = Annotated[str, "the name of a stage, such as evaluate", lambda value: value.isidentifier()]
ZeroStage = Annotated[int, "1, 2 or 3", lambda value: 1 <= value <= 3]
LogLevel = Annotated[
    str,
    "DEBUG, INFO, WARNING or ERROR",
    lambda value: value.upper() in ("DEBUG", "INFO", "WARNING", "ERROR"),
]
Trackers = Annotated[list[str], "a list, such as [tensorboard,mlflow]", lambda value: True]


@dataclass
class Split:
    """`dataset.train` and its like, whose values win over those of `dataset`."""

    batch_size: Positive | None = None
    num_samples: Positive | None = None


@dataclass
class Dataset:
    """The sizes of datasets and batches, and how they are read."""

    batch_size: Positive = 32
    num_workers: Natural = 0
    num_samples: Positive | None = None
    shuffle: bool = True
    stream_workers: Positive = 1
    """Among how many workers of a rank a stream divides itself, which sets its order."""
    exact_resume: bool = True
    """Whether a stream whose state doesn't hold its place is read up to there again."""
    train: Split = field(default_factory=Split)
    valid: Split = field(default_factory=Split)
    evaluate: Split = field(default_factory=Split)
    generate: Split = field(default_factory=Split)

    def batch_size_of(self, split: str) -> int:
        return getattr(self, split, Split()).batch_size or self.batch_size

    def num_samples_of(self, split: str) -> int | None:
        return getattr(self, split, Split()).num_samples or self.num_samples


@dataclass
class Ema:
    """`optim.ema`: the exponential moving average of the weights."""

    use: bool = False
    decay: Fraction = 0.99
    updates: Positive = 1
    device: str = "auto"


@dataclass
class Optim:
    """The length of training, and the optimizer."""

    epochs: Positive = 1
    updates_per_epoch: Positive | None = None
    optimizer: str = "adamw"
    lr: Amount = 1e-3
    betas: list[Fraction] = field(default_factory=lambda: [0.9, 0.999])
    momentum: Fraction = 0.9
    weight_decay: Amount = 0.0
    max_norm: Amount | None = None
    grad_accumulation: Positive = 1
    ema: Ema = field(default_factory=Ema)


@dataclass
class Schedule:
    """The learning rate's schedule."""

    name: Literal["constant", "cosine", "linear", "inverse_sqrt"] = "constant"
    warmup: Natural = 0
    min_ratio: Amount = 0.0


@dataclass
class Period:
    """When `evaluate` or `generate` runs."""

    every: Natural | None = None
    """Every so many epochs, and after the last. None: after the last only. 0: never."""


@dataclass
class EachEpoch(Period):
    """When `valid` runs."""

    every: Natural | None = 1


@dataclass
class Best:
    """Which epoch counts as the best, and early stopping."""

    metric: str = "loss"
    mode: Literal["min", "max"] | None = None
    """Only the loss may leave it out."""
    patience: Positive | None = None
    """The run ends after so many validations in a row that are not the best."""

    @property
    def name(self) -> str:
        """The metric's name among those of validation."""
        return self.metric.removeprefix("valid.")

    @property
    def direction(self) -> Literal["min", "max"]:
        return self.mode or "min"

    def require_direction(self) -> None:
        """Raise UsageError unless it is known whether higher or lower is better."""
        if self.mode is None and self.name != "loss":
            raise UsageError(
                f"best.metric is {self.name!r}, and best.mode doesn't say which way is better. "
                "Add best.mode=max if higher is better, or best.mode=min if lower is."
            )


@dataclass
class Checkpoint:
    """When checkpoints are saved, which are kept, and where they are mirrored."""

    use: bool = True
    every_steps: Natural | None = None
    every_minutes: Amount | None = 30
    keep_last: Positive = 2
    save_every: Natural | None = None
    remote: str | None = None


@dataclass
class Fsdp:
    """Sharding the training state over the ranks."""

    use: bool = False
    stage: ZeroStage = 3


@dataclass
class WatchdogLimits:
    """When a run that hangs or diverges is ended."""

    hang_minutes: Amount | None = 30
    non_finite_steps: Positive = 20
    max_skipped: Amount = 0.1
    """The share of updates that may be skipped for a loss or gradient that isn't finite."""


@dataclass
class Profiler:
    """Which steps PyTorch's profiler records."""

    enabled: bool = False
    skip_steps: Natural = 2
    steps: Positive = 3


@dataclass
class Logging:
    """What is logged, and to which trackers."""

    level: LogLevel = "INFO"
    log_updates: Natural = 5
    trackers: Trackers = field(default_factory=list)


@dataclass
class Settings:
    """All the settings of a solver."""

    seed: Seed = 0
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    num_threads: Positive | None = None
    mp_start_method: Literal["fork", "forkserver", "spawn"] | None = None
    efficient_attention_backend: Literal[
        "auto", "math", "flash", "memory_efficient", "memory-efficient", "cudnn", "xformers"
    ] = "auto"
    compile: bool = False
    show: bool = False
    execute_only: Stage | None = None
    execute_inplace: bool = False
    continue_from: str | None = None
    resume_from: str | None = None
    plugins: Any = None
    dataset: Dataset = field(default_factory=Dataset)
    optim: Optim = field(default_factory=Optim)
    schedule: Schedule = field(default_factory=Schedule)
    valid: EachEpoch = field(default_factory=EachEpoch)
    evaluate: Period = field(default_factory=Period)
    generate: Period = field(default_factory=Period)
    best: Best = field(default_factory=Best)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    fsdp: Fsdp = field(default_factory=Fsdp)
    parallel: Parallel = field(default_factory=Parallel)
    watchdog: WatchdogLimits = field(default_factory=WatchdogLimits)
    profiler: Profiler = field(default_factory=Profiler)
    logging: Logging = field(default_factory=Logging)

    def micro_batches(self, data_ranks: int) -> int:
        """How many parts a rank's share of a training batch has."""
        micro_batch, parts = self.parallel.micro_batch, self.optim.grad_accumulation
        if micro_batch is None and (parts > 1 or self.parallel.pp == 1):
            return parts
        return self.dataset.batch_size_of("train") // data_ranks // (micro_batch or 1)

    def check_ranks(self, ranks: int) -> None:
        """Raise UsageError unless the layout takes `ranks`, and every batch divides among them."""
        parallel, accumulation = self.parallel, self.optim.grad_accumulation
        raise_all(parallel.rank_problems(ranks))
        problems = [self._batch_problem(split, ranks) for split in SPLITS]
        raise_all(list(dict.fromkeys(filter(None, problems))))
        parts = self.micro_batches(ranks // parallel.replica_ranks)
        if parallel.micro_batch and accumulation not in (1, parts):
            raise UsageError(
                f"parallel.micro_batch={parallel.micro_batch} makes {parts} parts of a rank's "
                f"{parallel.micro_batch * parts} samples, and optim.grad_accumulation="
                f"{accumulation} asks for {accumulation}. Set only one of them."
            )
        raise_all(parallel.schedule_problems(parts))

    def _batch_problem(self, split: str, ranks: int) -> str | None:
        """Why a split's global batch doesn't divide among the ranks and their micro-batches."""
        has_own_size = bool(getattr(self.dataset, split).batch_size)
        if split != "train" and not has_own_size and not self.dataset.train.batch_size:
            return None  # It has the size of the training batch.
        key, factor = "optim.grad_accumulation", self.optim.grad_accumulation
        if self.parallel.micro_batch:
            key, factor = "parallel.micro_batch", self.parallel.micro_batch
        if split != "train":
            factor = 1
        size, data_ranks = self.dataset.batch_size_of(split), ranks // self.parallel.replica_ranks
        if size % (data_ranks * factor) == 0:
            return None
        among = count(data_ranks, "rank" if data_ranks == ranks else "data-parallel rank")
        if factor > 1:
            among += f" x {key}={factor}"
        section = f"dataset.{split}" if has_own_size else "dataset"
        return (
            f"{section}.batch_size={size} is global and doesn't divide among {among}. "
            f"Use a multiple of {data_ranks * factor}."
        )


def load_settings(config: Any) -> Settings:
    """The solver's settings from a DictConfig. Keys that only the user reads stay unresolved."""
    return _load({key: resolved(config, key) for key in config if key in Settings.__annotations__})


def settings_from(values: dict[str, Any], shared: bool = False) -> Settings:
    """The settings for resolved values, checked as before a launch.

    If `shared`, equal sections are one object, which nobody may change.
    """
    settings = _load(values, shared)
    check_solver_trackers(settings.logging.trackers)
    for entry in entries_of(settings.plugins):
        target_of(entry)
    return settings


def _load(values: dict[str, Any], shared: bool = False) -> Settings:
    """The settings, with their types checked and those combinations refused that never work."""
    if not isinstance(values.get("parallel", {}), dict):
        values = values | {"parallel": None}  # A flag or a number of that name is the user's own.
    settings = schema.load(Settings, values, shared=shared)
    if settings.dtype == "float16" and settings.parallel.is_split:
        raise UsageError(
            f"dtype=float16 doesn't work with {settings.parallel.product(*DEGREES)}. Use bfloat16."
        )
    if settings.continue_from and settings.resume_from:
        raise UsageError(
            "continue_from and resume_from are both set. Keep one: continue_from takes the best "
            "weights, resume_from the whole training state."
        )
    if settings.execute_only == "train":
        raise UsageError(
            "execute_only=train is not a stage that runs alone. Leave execute_only out to train."
        )
    if settings.execute_only and not (settings.continue_from or settings.execute_inplace):
        raise UsageError(
            f"execute_only={settings.execute_only} needs weights to run on. Add continue_from=SIG "
            "to take another XP's, or execute_inplace=true to use this XP's own."
        )
    return settings
