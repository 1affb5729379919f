"""A model's pipeline stages. A stage is the solver's whole `step`, in which the other stages' modules are left out.

So the model's own forward pass stays as it is, and makes its masks and positions on every stage.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ...config.layout import stage_layers
from ...errors import UsageError, raise_all
from ...text import some
from ..mesh import Mesh
from ..metrics import Step
from ..torch_internals import tree_map_only, wrap_call
from .declaration import Parallelism, blocks_of, find


class _StageEnd(BaseException):
    """Leaves `step` with a stage's activations. No `except Exception` of the user's catches it."""


class OtherStageModule(nn.Module):
    """Stands for a module that another rank holds."""

    def __init__(self, rank: int, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.rank, self.forward = rank, forward

    def extra_repr(self) -> str:
        return f"pipeline rank {self.rank}"


def _placeholder(outline: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Nonsense in the shape of the module's result, so that a later stage can't use it unnoticed."""
    args, kwargs = tree_map_only(torch.Tensor, lambda one: one.to("meta"), (args, kwargs))
    with torch.no_grad():
        result = outline(*args, **kwargs)
    return tree_map_only(
        torch.Tensor,
        lambda one: torch.full_like(
            one, torch.nan if one.is_floating_point() else 0, device=device
        ),
        result,
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _check(model: nn.Module, parts: dict[str, int]) -> None:
    """`parts` has each declared module's stage."""
    stages: dict[nn.Parameter, dict[int | None, str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        stage = next((stage for part, stage in parts.items() if name.startswith(f"{part}.")), None)
        stages.setdefault(parameter, {})[stage] = name
    if loose := [found[None] for found in stages.values() if None in found]:
        raise UsageError(
            f"A pipeline must know the stage of {some(loose)}. Put each parameter in a module that "
            "declare_parallelism() names in `before`, `blocks` or `after`."
        )
    if tied := next((found for found in stages.values() if len(found) > 1), None):
        raise UsageError(
            f"{' and '.join(tied.values())} are one parameter, which a pipeline would put on several stages. "
            "Untie them, or set parallel.pp=1."
        )
    trained = {
        stage for parameter, found in stages.items() if parameter.requires_grad for stage in found
    }
    if frozen := [part for part, stage in parts.items() if stage not in trained]:
        raise UsageError(
            f"Each stage of a pipeline needs a weight to train, and {some(frozen)} would make one with none. "
            "Freeze less, or lower parallel.pp."
        )


class Stages:
    """Stage number n is on pipeline rank n % pp.

    Outside of `run`, the model works as a whole: its ranks take turns, and each passes its result to all the others.
    """

    def __init__(self, model: nn.Module, declared: Parallelism, mesh: Mesh) -> None:
        self._model, self._mesh, layout = model, mesh, mesh.layout
        blocks = blocks_of(model, declared)
        raise_all(layout.layer_problems(len(blocks), type(model).__name__))
        self.count = layout.pp * layout.interleave
        self.own = range(mesh.pp_rank, self.count, layout.pp)
        after = find(model, declared.after, "after")
        head = sum(map(_size, after.values())) / max(1, _size(blocks[0]))
        self._starts = [
            0,
            *accumulate(stage_layers(len(blocks), layout.pp, layout.interleave, head)),
        ]
        self._blocks = {
            f"{declared.blocks}.{index}": (stage, index)
            for stage in range(self.count)
            for index in range(*self._starts[stage : stage + 2])
        }
        self._before = list(find(model, declared.before, "before"))
        self._stage_of = dict.fromkeys(self._before, 0) | {
            name: stage for name, (stage, _) in self._blocks.items()
        }
        self._stage_of |= dict.fromkeys(after, self.count - 1)
        _check(model, self._stage_of)
        self._running: int | None = None
        self._shares_first = False
        self._received: torch.Tensor | None = None
        self._on_entry: Callable[[], None] = lambda: None
        self.boundaries: list[torch.Tensor] = []
        """What each stage but the last gave when the model last ran as a whole, on the meta device."""

    def modules(self, stage: int) -> dict[str, nn.Module]:
        return {
            name: self._model.get_submodule(name)
            for name, at in self._stage_of.items()
            if at == stage
        }

    def drop_others(self, outline: nn.Module) -> None:
        for name, stage in self._stage_of.items():
            if stage not in self.own:
                self._mesh.elsewhere |= outline.get_submodule(name).state_dict(prefix=f"{name}.")
                self._model.set_submodule(
                    name, OtherStageModule(stage % self._mesh.layout.pp, lambda *_, **__: None)
                )

    def connect(self, outline: nn.Module, device: torch.device) -> None:
        """Come between the model and its modules. It goes around their hooks, so those must all be there."""
        self._device = device
        for name, stage in self._stage_of.items():
            module = self._model.get_submodule(name)
            if name in self._blocks:
                wrap_call(module, partial(self._block, *self._blocks[name]))
            elif name in self._before:
                wrap_call(module, partial(self._first, outline.get_submodule(name)))
            else:
                wrap_call(module, partial(self._last, stage))

    def _first(
        self, outline: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        is_here = 0 in self.own and not self._running
        result = (
            call(*args, **kwargs)
            if is_here
            else _placeholder(outline, self._device, *args, **kwargs)
        )
        return (
            tree_map_only(torch.Tensor, partial(self._from, 0), result)
            if self._shares_first
            else result
        )

    def require_separable(self, loss: Callable[[], float]) -> None:
        """The loss must not change when the later stages do without the results of the `before` modules."""
        self._shares_first = True
        try:
            wanted, again = loss(), loss()
        finally:
            self._shares_first = False
        found, noise = loss(), 10 * abs(again - wanted) + 1e-5 * abs(wanted)
        if math.isfinite(noise) and not abs(found - wanted) <= noise:
            raise UsageError(
                f"The model uses a result of {some(self._before)} after its first block, and a pipeline passes on "
                "only what the blocks return. Carry it inside their activations, or set parallel.pp=1."
            )

    def _last(self, stage: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        return result if self._running is not None else self._from(stage, result)

    def _block(
        self, stage: int, index: int, call: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._running == stage and index == self._starts[stage]:
            x = self._received if stage else x
            self._on_entry()
        if stage == self._running or (self._running is None and stage in self.own):
            x = call(x, *args, **kwargs)
            if not isinstance(x, torch.Tensor) or isinstance(x, DTensor):
                raise UsageError(
                    f"A block returned a {type(x).__name__}. In a pipeline it must return a plain tensor."
                )
        if index + 1 < self._starts[stage + 1]:
            return x
        if self._running is None:
            x = self._from(stage, x)
            self.boundaries[stage:] = [x.detach().to("meta")]
        elif stage == self._running and stage < self.count - 1:
            raise _StageEnd(x)
        return x

    def _from(self, stage: int, result: Any) -> torch.Tensor:
        """The stage's result, on all ranks of the pipeline."""
        group, source = self._mesh.devices.get_group("pp"), stage % self._mesh.layout.pp
        about: list[Any] = [None]
        if stage in self.own:
            is_split = isinstance(result, DTensor)
            piece = (result.to_local() if is_split else result).detach().contiguous()
            about = [
                (
                    piece.shape,
                    piece.dtype,
                    is_split and (result.placements, result.shape, result.stride()),
                )
            ]
        dist.broadcast_object_list(about, group=group, group_src=source, device=self._device)
        shape, dtype, split = about[0]
        if stage not in self.own:
            piece = torch.empty(shape, dtype=dtype, device=self._device)
        dist.broadcast(piece, group=group, group_src=source)
        return (
            DTensor.from_local(
                piece, self._mesh.devices["tp"], split[0], shape=split[1], stride=split[2]
            )
            if split
            else piece
        )

    def run(
        self,
        stage: int,
        step: Callable[[], Step],
        received: torch.Tensor,
        on_entry: Callable[[], None],
    ) -> Step | torch.Tensor:
        """The last stage gives the step, and the others their activations."""
        entries = 0

        def enter() -> None:
            nonlocal entries
            entries += 1
            on_entry()

        self._running, self._received, self._on_entry = stage, received, enter
        try:
            result = step()
        except _StageEnd as end:
            return end.args[0].contiguous()
        finally:
            self._running = self._received = None
        if entries != 1 or stage < self.count - 1:
            raise UsageError(
                "In a pipeline, step() must run all of the model's blocks once. Change it, or set parallel.pp=1."
            )
        return result
