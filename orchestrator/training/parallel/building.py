"""From `build_model` to the model that a rank trains: whole, or built on "meta" and split."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from ...config.layout import DECLARED_BY, DEGREES
from ...errors import UsageError, raise_all
from ..plugins import Plugin
from ..randomness import seed_all
from ..recomputation import ActivationCheckpointing, recompute
from ..strategies import Strategy, repeated_blocks
from . import styles
from .declaration import Parallelism, blocks_of, find_modules
from .initial import initialize, meta_copy, require_registered
from .stages import OtherStageModule, PipelineStages
from .strategy import MeshStrategy

if TYPE_CHECKING:
    from ..solver import Solver


def build(solver: "Solver") -> tuple[nn.Module, Strategy | None]:
    """The solver's model on its device, and its strategy if the model is split."""
    declared, settings, layout = _declaration(solver), solver.settings, solver.runtime.mesh.layout
    is_sharded = settings.fsdp.use and solver.world_size > 1
    must_split = layout.is_split or (is_sharded and settings.fsdp.stage < 3)
    if must_split:
        raise_all(_obstacles(solver, declared))
    if declared and (must_split or (is_sharded and not _obstacles(solver, declared))):
        return _build_split(solver, declared)
    model = solver.build_model()
    if declared and not declared.as_constructed:
        initialize(model, meta_copy(model), declared, settings.seed, solver.device)
        seed_all(settings.seed, solver.device)
    model = solver.orch_plugins.after_model(solver, model)
    if layout.recompute != "none":
        blocks = list(blocks_of(model, declared)) if declared else repeated_blocks(model)
        recompute(blocks, model, selective=layout.recompute == "selective")
    return model.to(solver.device), None


def _declaration(solver: "Solver") -> Parallelism | None:
    """What `declare_parallelism` returns, unless a subclass of its class builds another model."""
    for solver_class in type(solver).__mro__:
        if "declare_parallelism" in vars(solver_class):
            declared = solver.declare_parallelism()
            if not isinstance(declared, Parallelism | None):
                raise UsageError(
                    f"declare_parallelism() returned a {type(declared).__name__}. "
                    "Return a Parallelism."
                )
            return declared
        if "build_model" in vars(solver_class):
            break
    return None


def _obstacles(solver: "Solver", declared: Parallelism | None) -> list[str]:
    """The reasons why the model can't be split as the config asks."""
    name, layout = type(solver).__name__, solver.runtime.mesh.layout
    asked = layout.product(*DEGREES) or f"fsdp.stage={solver.settings.fsdp.stage}"
    if declared is None:
        return [
            f"{asked} needs to know how the model splits. Add declare_parallelism() to {name}, "
            "beside build_model()."
        ]
    problems = [
        f"{layout.product(degree)} needs `{field}`, which the declare_parallelism() of {name} "
        "leaves out. Add it."
        for degree, field in DECLARED_BY.items()
        if getattr(layout, degree) > 1 and not getattr(declared, field)
    ]
    problems += [
        f"{asked} doesn't work with a {method}() of the solver's own, which {name} has. "
        "Remove one of them."
        for method in ("build_strategy", "fsdp_blocks")
        if solver.overrides(method)
    ]
    problems += [
        f"{asked} builds the model on the meta device, where the plugin {type(plugin).__name__} "
        "can't change it. Make that change in build_model()."
        for plugin in solver.orch_plugins.all
        if type(plugin).after_model not in (Plugin.after_model, ActivationCheckpointing.after_model)
    ]
    if solver.dtype == torch.float16:
        problems.append(f"{asked} doesn't work in float16, which this GPU gets. Set dtype=float32.")
    return problems


def _build_split(solver: "Solver", declared: Parallelism) -> tuple[nn.Module, Strategy]:
    """Build the model without values, split and shard it, and then fill in this rank's part."""
    mesh, settings, device = solver.runtime.mesh, solver.settings, solver.device
    layout = mesh.layout
    mesh.connect(device)
    with torch.device("meta"):
        model = solver.build_model()
    require_registered(model)
    unsplit = meta_copy(model)

    stages = PipelineStages(model, declared, mesh) if layout.pp > 1 else None
    if layout.tp > 1:
        styles.split_tensors(model, declared.tensor, mesh.devices["tp"])
    if layout.cp > 1:
        for module in find_modules(model, declared.attention, "attention").values():
            styles.split_attention(module, mesh.devices.get_group("cp"))
    experts = find_modules(model, declared.experts, "experts") if layout.ep > 1 else {}
    for name, module in experts.items():
        styles.split_experts(module, name, mesh.devices)
    if stages:
        stages.drop_others(unsplit)

    held = {module for module in model.modules() if not isinstance(module, OtherStageModule)}
    blocks = [block for block in blocks_of(model, declared) if block in held]
    if any(isinstance(plugin, ActivationCheckpointing) for plugin in solver.orch_plugins.all):
        recompute(blocks, model, selective=False)
    elif layout.recompute != "none":
        recompute(blocks, model, selective=layout.recompute == "selective")
    strategy = MeshStrategy(model, solver.runtime, settings.fsdp, stages)
    strategy.shard(blocks, [module for module in experts.values() if module in held])

    model.to_empty(device=device)
    initialize(model, unsplit, declared, settings.seed, device)
    if settings.compile:
        for block in blocks:
            block.compile()
    if stages:
        stages.connect(unsplit, device)
    seed_all(settings.seed, device)
    return model, strategy
