"""A model's pipeline stages. Each is the solver's whole `step`, without other stages' modules.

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
from .declaration import Parallelism, blocks_of, find_modules


class _StageEnd(BaseException):
    """Leaves `step` with a stage's activations. No `except Exception` of the user's catches it."""


class OtherStageModule(nn.Module):
    """Stands for a module that another pipeline rank holds."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """Return nothing: the result comes from that rank."""

    def extra_repr(self) -> str:
        return f"pipeline rank {self.rank}"


def _placeholder(meta_module: nn.Module, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Nonsense in the shape of a module's result, so that a later stage can't use it unnoticed."""

    def nonsense(like: torch.Tensor) -> torch.Tensor:
        return torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)

    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    with torch.no_grad():
        return tree_map_only(torch.Tensor, nonsense, meta_module(*args, **kwargs))


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _check_parameters(model: nn.Module, stage_of: dict[str, int]) -> None:
    """Require that each parameter is on just one stage, and that each stage has one to train."""
    places: dict[nn.Parameter, dict[int | None, str]] = {}  # Each one's name on each stage.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        stages = (stage for module, stage in stage_of.items() if name.startswith(f"{module}."))
        places.setdefault(parameter, {})[next(stages, None)] = name
    if loose := [names[None] for names in places.values() if None in names]:
        raise UsageError(
            f"A pipeline must know the stage of {some(loose)}. Put each parameter in a module that "
            "declare_parallelism() names in `before`, `blocks` or `after`."
        )
    if tied := next((names for names in places.values() if len(names) > 1), None):
        raise UsageError(
            f"{' and '.join(tied.values())} are one parameter, which a pipeline would put on "
            "several stages. Untie them, or set parallel.pp=1."
        )
    trained = set().union(
        *(names for parameter, names in places.items() if parameter.requires_grad)
    )
    if frozen := [module for module, stage in stage_of.items() if stage not in trained]:
        raise UsageError(
            f"Each stage of a pipeline needs a weight to train, and {some(frozen)} would make one "
            "with none. Freeze less, or lower parallel.pp."
        )


class PipelineStages:
    """Assigns a model's modules to stages, and runs one stage. Stage n is on pipeline rank n % pp.

    Outside of `run`, the model works as a whole: its ranks take turns, and each passes its result
    to all the others.
    """

    def __init__(self, model: nn.Module, declared: Parallelism, mesh: Mesh) -> None:
        layout, blocks = mesh.layout, blocks_of(model, declared)
        raise_all(layout.layer_problems(len(blocks), type(model).__name__))
        self._model = model
        self._mesh = mesh
        self.count = layout.pp * layout.interleave
        self.held = range(mesh.pp_rank, self.count, layout.pp)
        """The stages of this rank."""
        after = find_modules(model, declared.after, "after")
        head_size = sum(map(_parameter_count, after.values())) / max(1, _parameter_count(blocks[0]))
        sizes = stage_layers(len(blocks), layout.pp, layout.interleave, head_size)
        self._first_blocks = [0, *accumulate(sizes)]
        """The index of each stage's first block, and then the number of blocks."""
        self._before = list(find_modules(model, declared.before, "before"))
        self._stage_of = dict.fromkeys(self._before, 0)
        self._block_indices = {}
        for stage in range(self.count):
            for index in range(self._first_blocks[stage], self._first_blocks[stage + 1]):
                self._stage_of[f"{declared.blocks}.{index}"] = stage
                self._block_indices[f"{declared.blocks}.{index}"] = index
        self._stage_of |= dict.fromkeys(after, self.count - 1)
        _check_parameters(model, self._stage_of)
        self._running: int | None = None
        self._received: torch.Tensor | None = None
        self._on_entry: Callable[[], None] = lambda: None
        self._entries = 0
        self._broadcasts_before = False
        self.boundaries: list[torch.Tensor] = []
        """What each stage's last block gave when the model last ran as a whole, without values."""

    def modules(self, stage: int) -> list[nn.Module]:
        names = [name for name in self._stage_of if self._stage_of[name] == stage]
        return [self._model.get_submodule(name) for name in names]

    def drop_others(self, unsplit: nn.Module) -> None:
        """Replace the modules that other ranks hold. `unsplit` is a meta copy of the model."""
        for name, stage in self._stage_of.items():
            if stage not in self.held:
                self._mesh.elsewhere |= unsplit.get_submodule(name).state_dict(prefix=f"{name}.")
                self._model.set_submodule(name, OtherStageModule(stage % self._mesh.layout.pp))

    def connect(self, unsplit: nn.Module, device: torch.device) -> None:
        """Intercept each call of a declared module. All their hooks must be in place by then."""
        self._device = device
        for name, stage in self._stage_of.items():
            module = self._model.get_submodule(name)
            if name in self._block_indices:
                wrap_call(module, partial(self._call_block, stage, self._block_indices[name]))
            elif name in self._before:
                wrap_call(module, partial(self._call_before, unsplit.get_submodule(name)))
            else:
                wrap_call(module, partial(self._call_after, stage))

    def run(
        self,
        stage: int,
        step: Callable[[], Step],
        received: torch.Tensor,
        on_entry: Callable[[], None],
    ) -> Step | torch.Tensor:
        """Run one stage. The last returns the `Step`, and the others their activations.

        Args:
            stage: One of this rank's stages.
            step: Calls the solver's `step` on a micro-batch.
            received: The activations that the stage before has sent.
            on_entry: Called before the stage's first block.
        """
        self._running, self._received, self._on_entry, self._entries = stage, received, on_entry, 0
        try:
            result = step()
        except _StageEnd as end:
            return end.args[0].contiguous()
        finally:
            self._running = self._received = None
        if self._entries != 1 or stage < self.count - 1:
            raise UsageError(
                "In a pipeline, step() must run all of the model's blocks once. Change it, or set "
                "parallel.pp=1."
            )
        return result

    def require_separable(self, compute_loss: Callable[[], float]) -> None:
        """Refuse a model whose loss changes when later stages lack the results of `before`."""
        self._broadcasts_before = True
        try:
            expected, repeated = compute_loss(), compute_loss()
        finally:
            self._broadcasts_before = False
        error = abs(compute_loss() - expected)
        noise = 10 * abs(repeated - expected) + 1e-5 * abs(expected)
        if math.isfinite(noise) and (math.isnan(error) or error > noise):
            raise UsageError(
                f"The model uses a result of {some(self._before)} after its first block, and a "
                "pipeline passes on only what the blocks return. Carry it inside their "
                "activations, or set parallel.pp=1."
            )

    def _call_before(
        self, meta_module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if 0 in self.held and self._running in (None, 0):
            result = call(*args, **kwargs)
        else:
            result = _placeholder(meta_module, self._device, args, kwargs)
        if self._broadcasts_before:
            return tree_map_only(torch.Tensor, partial(self._broadcast, 0), result)
        return result

    def _call_block(
        self, stage: int, index: int, call: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a block of the running stage. Any other passes its activations `x` on unchanged."""
        runs_whole = self._running is None
        if stage == self._running and index == self._first_blocks[stage]:
            x = self._received if stage else x
            self._entries += 1
            self._on_entry()
        if stage == self._running or (runs_whole and stage in self.held):
            x = call(x, *args, **kwargs)
            if not isinstance(x, torch.Tensor) or isinstance(x, DTensor):
                raise UsageError(
                    f"A block returned a {type(x).__name__}. In a pipeline it must return a plain "
                    "tensor."
                )
        ends_stage = index + 1 == self._first_blocks[stage + 1]
        if ends_stage and runs_whole:
            x = self._broadcast(stage, x)
            self.boundaries[stage:] = [x.detach().to("meta")]
        elif ends_stage and stage == self._running and stage < self.count - 1:
            raise _StageEnd(x)
        return x

    def _call_after(
        self, stage: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = call(*args, **kwargs)
        return self._broadcast(stage, result) if self._running is None else result

    def _broadcast(self, stage: int, result: Any) -> torch.Tensor:
        """Send a stage's result, which tp may have split, to all ranks of the pipeline."""
        group, source = self._mesh.devices.get_group("pp"), stage % self._mesh.layout.pp
        header: list[Any] = [None] * 3
        if stage in self.held:
            is_split = isinstance(result, DTensor)
            piece = (result.to_local() if is_split else result).detach().contiguous()
            sharding = (result.placements, result.shape, result.stride()) if is_split else None
            header = [piece.shape, piece.dtype, sharding]
        dist.broadcast_object_list(header, group=group, group_src=source, device=self._device)
        shape, dtype, sharding = header
        if stage not in self.held:
            piece = torch.empty(shape, dtype=dtype, device=self._device)
        dist.broadcast(piece, group=group, group_src=source)
        if sharding is None:
            return piece
        placements, shape, stride = sharding
        tp_mesh = self._mesh.devices["tp"]
        return DTensor.from_local(piece, tp_mesh, placements, shape=shape, stride=stride)
