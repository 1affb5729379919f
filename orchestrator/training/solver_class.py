"""Finding the solver's class by the name that a checkpoint has for it."""

from ..errors import UsageError
from ..text import shorten
from ..worker.loading import load_object
from .solver import Solver


def load_solver_class(name: str, named_by: str) -> type[Solver]:
    """Import a subclass of `Solver`. Anything else is refused: the name may be another user's."""
    solver_class = load_object(name, named_by)
    if not (isinstance(solver_class, type) and issubclass(solver_class, Solver)):
        raise UsageError(
            f"{named_by} is {shorten(name)!r}, which is not a subclass of orchestrator.Solver. "
            "If the class has moved, give its name as solver._target_."
        )
    return solver_class
