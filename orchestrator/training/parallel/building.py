"""From `build_model` to the model that a rank trains: whole, or built on the meta device and split."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from ...config.layout import DECLARED_BY, DEGREES
from ...errors import UsageError, raise_all
from ..plugins import Plugin
from ..randomness import seed_all
from ..recomputation import ActivationCheckpointing, recompute
from ..strategies import Strategy, repeated_blocks
from .declaration import Parallelism, blocks_of, find
from .initial import initialize, outline_of, require_registered

if TYPE_CHECKING:
    from ..solver import Solver


def _declaration(solver: "Solver") -> Parallelism | None:
    """One that is inherited says nothing of a model that a subclass builds."""
    for kind in type(solver).__mro__:
        if "declare_parallelism" in vars(kind):
            declared = solver.declare_parallelism()
            if not isinstance(declared, Parallelism | None):
                raise UsageError(
                    f"declare_parallelism() returned a {type(declared).__name__}. Return a Parallelism."
                )
            return declared
        if "build_model" in vars(kind):
            break
    return None


def _obstacles(solver: "Solver", declared: Parallelism | None) -> list[str]:
    """Why the model can't be split as the config asks."""
    name, layout = type(solver).__name__, solver.runtime.mesh.layout
    asked = layout.product(*DEGREES) or f"fsdp.stage={solver.settings.fsdp.stage}"
    if declared is None:
        return [
            f"{asked} needs to know how the model splits. Add declare_parallelism() to {name}, beside build_model()."
        ]
    problems = [
        f"{layout.product(degree)} needs `{field}`, which the declare_parallelism() of {name} leaves out. Add it."
        for degree, field in DECLARED_BY.items()
        if getattr(layout, degree) > 1 and not getattr(declared, field)
    ]
    problems += [
        f"{asked} doesn't work with a {method}() of the solver's own, which {name} has. Remove one of them."
        for method in ("build_strategy", "fsdp_blocks")
        if solver.overrides(method)
    ]
    problems += [
        f"{asked} builds the model on the meta device, where the plugin {type(one).__name__} can't change it. "
        "Make that change in build_model()."
        for one in solver.orch_plugins.all
        if type(one).after_model not in (Plugin.after_model, ActivationCheckpointing.after_model)
    ]
    if solver.dtype == torch.float16:
        problems.append(f"{asked} doesn't work in float16, which this GPU gets. Set dtype=float32.")
    return problems


def _split(solver: "Solver", declared: Parallelism) -> tuple[nn.Module, Strategy]:
    from . import styles
    from .stages import OtherStageModule, Stages
    from .strategy import MeshStrategy

    mesh, settings, device = solver.runtime.mesh, solver.settings, solver.device
    layout = mesh.layout
    mesh.connect(device)
    with torch.device("meta"):
        model = solver.build_model()
    require_registered(model)
    outline = outline_of(model)
    stages = Stages(model, declared, mesh) if layout.pp > 1 else None
    if layout.tp > 1:
        styles.split_tensors(model, declared.tensor, mesh.devices["tp"])
    for module in find(model, declared.attention, "attention").values() if layout.cp > 1 else ():
        styles.split_attention(module, mesh.devices.get_group("cp"))
    experts = find(model, declared.experts, "experts") if layout.ep > 1 else {}
    for name, module in experts.items():
        styles.split_experts(module, name, mesh.devices)
    if stages:
        stages.drop_others(outline)
    blocks = [
        block for block in blocks_of(model, declared) if not isinstance(block, OtherStageModule)
    ]
    has_plugin = any(isinstance(one, ActivationCheckpointing) for one in solver.orch_plugins.all)
    if has_plugin or layout.recompute != "none":
        recompute(blocks, model, selective=not has_plugin and layout.recompute == "selective")
    strategy, held = (
        MeshStrategy(model, solver.runtime, settings.fsdp, stages),
        set(model.modules()),
    )
    strategy.shard(blocks, [module for module in experts.values() if module in held])
    model.to_empty(device=device)
    initialize(model, outline, declared, settings.seed, device)
    for block in blocks if settings.compile else ():
        block.compile()
    if stages:
        stages.connect(outline, device)
    return model, strategy


def build(solver: "Solver") -> tuple[nn.Module, Strategy | None]:
    """The model, and its strategy if it is split."""
    declared, settings = _declaration(solver), solver.settings
    is_sharded = settings.fsdp.use and solver.world_size > 1
    must_split = solver.runtime.mesh.layout.is_split or (is_sharded and settings.fsdp.stage < 3)
    if must_split:
        raise_all(_obstacles(solver, declared))
    if declared and (must_split or (is_sharded and not _obstacles(solver, declared))):
        built = _split(solver, declared)
        seed_all(settings.seed, solver.device)
        return built
    model = solver.build_model()
    if declared and not declared.as_constructed:
        initialize(model, outline_of(model), declared, settings.seed, solver.device)
        seed_all(settings.seed, solver.device)
    model = solver.orch_plugins.finish_model(solver, model)
    if (kind := solver.runtime.mesh.layout.recompute) != "none":
        recompute(
            list(blocks_of(model, declared)) if declared else repeated_blocks(model),
            model,
            kind == "selective",
        )
    return model.to(solver.device), None
