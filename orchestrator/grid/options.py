"""The keywords of `run_grid` and `run`, as objects that check their own values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..scheduling.options import Rules, SubmitOptions


@dataclass(kw_only=True)
class GridOptions(SubmitOptions):
    """The flags of `orch grid`: those of `orch launch`, and how to choose, watch and show XPs."""

    patterns: Sequence[str] = ()
    """Handle only the XPs that match all of these."""
    init: bool = False
    """Make the XPs' folders even in a dry run."""
    monitor: bool = True
    """Watch the XPs until they end."""
    interval: float | None = None
    """Minutes between updates. By default, a pause that grows with time."""
    trim: int | None = None
    """Show all XPs at the epoch of the one in this row."""
    trim_last: bool = False
    """Show all XPs at the epoch of the slowest."""
    all_rows: bool = False
    """Show every row of a large table."""
    table: bool = True
    """Print the table on stdout."""
    silent: bool = False
    """Print no table, and no message on stderr either."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.patterns, str):
            self.patterns = [self.patterns]
        self.table = self.table and not self.silent
        self.monitor = self.monitor and not (self.dry_run or self.cancel)


@dataclass(kw_only=True)
class RunOptions:
    """The flags of `orch run`. Those without a description are as in `SubmitOptions`."""

    distributed: bool = False
    """Start a rank for each GPU, or 2 CPU ranks without one."""
    torchrun: Sequence[str] = ()
    """Options of torchrun. Any of them implies `distributed`."""
    snapshot: bool = False
    clear: bool = False
    yes: bool = True
    on_drift: str | None = None
    on_stale: str | None = None
    code: str | None = None
    rules: Rules = field(init=False)

    def __post_init__(self) -> None:
        # To run a failed XP is to retry it.
        self.rules = Rules(
            retry=True, on_drift=self.on_drift, on_stale=self.on_stale, code=self.code
        )
