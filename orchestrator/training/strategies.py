"""Strategies own the backward pass and the update: on one process, with DDP, or with FSDP2."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..errors import UsageError
from .control_group import StopRequests, StopVote
from .metrics import Scalar, Step, StepFunction, as_step, detached
from .optimizers import parameters_of
from .runtime import Runtime
from .weights import local_shard

NO_WEIGHT = 1e-12
"""Added to a divisor, for a batch in which nothing counts."""


class StepModule(nn.Module):
    """Makes a whole step one forward pass, which DDP and FSDP see whatever modules it calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class UpdateResult(NamedTuple):
    """An update's totals over all ranks. Values on a GPU have not been waited for."""

    loss: Scalar
    weight: Scalar
    grad_norm: torch.Tensor | None
    has_overflowed: Any = False
    """Whether float16's scale was too high. That update is skipped as a matter of course."""


def scale_gradients(parameters: Iterable[nn.Parameter], factor: Any) -> None:
    """Multiply this rank's part of each gradient in place."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients:
        torch._foreach_mul_([local_shard(gradient) for gradient in gradients], factor)


def _dense_values(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout == torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def _grad_norm(parameters: list[nn.Parameter]) -> torch.Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm([_dense_values(gradient) for gradient in gradients])
    # A DTensor is this rank's part so far, and clipping would gather it anyway.
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


class Strategy:
    """Training on one process, and the base of the distributed strategies.

    The prefix orch_ keeps the attributes of a user's subclass from replacing orch's.
    """

    orch_outcome: UpdateResult | None = None
    """The result of the last update, for the step metrics."""
    orch_runs_together = False
    """Whether all ranks must call the model equally often."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self.model = model
        self.runtime = runtime
        self.orch_stop_vote = StopVote(runtime.control_group, StopRequests)
        """The trainer puts its own here, so that the votes travel during the backward pass."""
        is_float16 = runtime.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=is_float16)

    def call(self, work: Callable[[], Any]) -> Any:
        """Run code that uses the model but doesn't train it."""
        return work()

    def synchronize(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every rank rank 0's values of tensors that aren't sharded."""
        if self.runtime.control_group.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def orch_follow_layers(self) -> None:
        """Take in that parameters were frozen or unfrozen."""

    def update(
        self,
        optimizer: Optimizer,
        function: StepFunction,
        batches: Sequence[Any],
        samples: int,
        max_norm: float | None,
    ) -> tuple[list[Step], Any]:
        """Make one update, with the gradient of the mean loss over all micro-batches and ranks.

        Args:
            optimizer: The optimizer to step.
            function: Returns the `Step` of a batch.
            batches: This rank's micro-batches.
            samples: About how many samples they have, which keeps the gradients in range.
            max_norm: The norm to clip the gradient to, or None.

        Returns:
            Each micro-batch's `Step`, and whether the update was made. That may be a GPU tensor.
        """
        ranks = self.runtime.control_group.size
        is_one_batch = ranks == 1 and len(batches) == 1
        steps: list[Step] = []

        def compute_loss(batch: Any) -> torch.Tensor:
            with self.runtime.autocast():
                step = as_step(function(batch))
            steps.append(detached(step))
            return step.loss

        optimizer.zero_grad()
        for number, batch in enumerate(batches, 1):
            is_last = number == len(batches)
            with nullcontext() if is_last else self._accumulating():
                loss = self._forward(partial(compute_loss, batch))
                if is_last:
                    wait_for_totals = self._start_totals(steps)
                # The true divisor is known only once every part has run, so it is put right below.
                divisor = steps[0].weight + NO_WEIGHT if is_one_batch else samples
                self.scaler.scale(loss / divisor).backward()
        weight, total_loss = wait_for_totals()

        parameters = parameters_of(optimizer)
        self._reduce(parameters)
        self.scaler.unscale_(optimizer)
        if not is_one_batch:
            factor = samples * ranks / (weight + NO_WEIGHT)
            if isinstance(factor, torch.Tensor) or factor != 1:
                scale_gradients(parameters, factor)
        norm = _grad_norm(parameters)
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return steps, self._step_if_finite(optimizer, total_loss, weight, norm)

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return work()

    def _accumulating(self) -> AbstractContextManager[Any]:
        """The context of each micro-batch but the last."""
        return nullcontext()

    def _reduce(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients over ranks, unless the backward pass has."""

    def _start_totals(self, steps: list[Step]) -> Callable[[], Sequence[Any]]:
        """Start the stop vote, and the sum over ranks of the weight and the loss.

        Returns a function that gives those two, to be called after the backward pass.
        """
        weight = sum(step.weight for step in steps)
        loss = sum(step.loss for step in steps)
        if self.runtime.control_group.size == 1:
            return lambda: (weight, loss)
        if self.runtime.device.type == "cpu":  # A second message would take CPU time from the step.
            return self.orch_stop_vote.start(float(weight), float(loss))
        self.orch_stop_vote.start()
        totals = torch.empty(2, device=self.runtime.device)
        totals[0].fill_(weight)
        totals[1].fill_(loss)
        work: Any = dist.all_reduce(totals, async_op=True)

        def wait() -> tuple[Any, Any]:
            work.wait()
            return totals[0], totals[1]

        return wait

    def _step_if_finite(
        self, optimizer: Optimizer, loss: Scalar, weight: Scalar, norm: torch.Tensor
    ) -> Any:
        """Step the optimizer unless the loss or the gradient isn't finite. Returns whether it did.

        Only a fused optimizer can skip an update without the host waiting for the GPU.
        """
        if norm.is_cpu:
            is_finite: Any = math.isfinite(loss) and math.isfinite(norm)
        else:
            is_finite = (loss * 0 + norm).isfinite()
        has_overflowed: Any = False
        if self.scaler.is_enabled():
            can_shrink = self.scaler.scale(torch.ones_like(norm)) > 1
            has_overflowed = torch.as_tensor(loss).isfinite() & ~norm.isfinite() & can_shrink
            has_overflowed = bool(has_overflowed) if norm.is_cpu else has_overflowed
        if optimizer.defaults.get("fused") and not norm.is_cpu:
            vars(optimizer)["found_inf"] = (~is_finite).float()  # As GradScaler tells it to skip.
            optimizer.step()
            del vars(optimizer)["found_inf"]
        else:
            is_finite = bool(is_finite)
            if is_finite:
                optimizer.step()
        self.scaler.update()
        self.orch_outcome = UpdateResult(loss, weight, norm, has_overflowed)
        return is_finite


def _average_in_rank_order(
    state: None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook that averages a bucket in an order that doesn't depend on the buckets' layout.

    A ring sums each number in an order that depends on its place in a bucket, and DDP lays its
    buckets out anew after a process's first step. With three ranks or more, a resumed run would
    then differ in the last bit. Here each rank sums one slice of the bucket over the ranks in
    their order, and all collect the slices. That moves as many bytes as a ring does.
    """
    buffer, ranks = bucket.buffer(), dist.get_world_size()
    if buffer.is_sparse:  # It is a bucket of its own, whatever the layout.
        summed = dist.all_reduce(buffer.div_(ranks), async_op=True).get_future()
        return summed.then(lambda done: done.value()[0])
    size = -(-buffer.numel() // ranks)
    sent = nn.functional.pad(buffer, (0, size * ranks - buffer.numel()))
    received = torch.empty_like(sent)
    exchange = dist.all_to_all_single(received, sent, async_op=True).get_future()
    if buffer.is_cpu:
        exchange.wait()  # gloo would call back in an order that differs between the ranks.

    def average(_: Any) -> torch.Tensor:
        total, *others = received.view(ranks, size)
        for other in others:
            total.add_(other)
        slices = torch.empty_like(received)
        dist.all_gather(list(slices.view(ranks, size)), total.div_(ranks))
        return buffer.copy_(slices[: buffer.numel()])

    return exchange.then(average)


class DdpStrategy(Strategy):
    """Every rank holds the whole model, and torch's DDP averages the gradients."""

    def __init__(self, model: nn.Module, runtime: Runtime, find_unused_parameters: bool) -> None:
        super().__init__(model, runtime)
        self._finds_unused = find_unused_parameters
        self._wrapper = self._wrap()

    def _wrap(self) -> nn.parallel.DistributedDataParallel:
        wrapper = nn.parallel.DistributedDataParallel(
            StepModule(self.model),
            find_unused_parameters=self._finds_unused,
            gradient_as_bucket_view=True,
        )
        if self.runtime.control_group.size > 2:
            wrapper.register_comm_hook(None, _average_in_rank_order)
        return wrapper

    def orch_follow_layers(self) -> None:
        """Wrap the model again: DDP knows only the parameters that trained when it was made."""
        self._wrapper._remove_autograd_hooks()
        self.model.zero_grad()
        self._wrapper = self._wrap()

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._wrapper(work)

    def _accumulating(self) -> AbstractContextManager[Any]:
        return self._wrapper.no_sync()


class ReplicatedStrategy(Strategy):
    """Data parallelism for several optimizers, where DDP would wait for the others' gradients."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        super().__init__(model, runtime)
        self.synchronize([*model.parameters(), *model.buffers()])

    def _reduce(self, parameters: list[nn.Parameter]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        dist.all_reduce(flat)
        flat /= self.runtime.control_group.size
        parts = flat.split([parameter.numel() for parameter in trained])
        for parameter, part in zip(trained, parts, strict=True):
            parameter.grad = part.view_as(parameter).to(parameter.dtype)


class FsdpStrategy(Strategy):
    """FSDP2 shards the weights over all ranks, and gathers `blocks` one at a time."""

    orch_runs_together = True

    def __init__(self, model: nn.Module, runtime: Runtime, blocks: Iterable[nn.Module]) -> None:
        super().__init__(model, runtime)
        self.synchronize([*model.parameters(), *model.buffers()])
        mesh = init_device_mesh(runtime.device.type, (runtime.control_group.size,))
        self._root: Any = StepModule(model)
        self._is_inside = False
        if scalars := [name for name, value in model.named_parameters() if value.dim() == 0]:
            raise UsageError(
                f"fsdp.use=true can't shard parameters without a dimension: {', '.join(scalars)}. "
                "Give them shape (1,)."
            )
        for module in (*blocks, self._root):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def call(self, work: Callable[[], Any]) -> Any:
        if self._is_inside:
            return work()
        results = []  # FSDP would put backward hooks on a result that the forward pass returned.
        self._is_inside = True
        try:
            self._root(lambda: results.append(work()))
        finally:
            self._is_inside = False
            self._root.reshard()
        return results[0]

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._root(work)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """A model's layers: the members of its outermost ModuleLists with a forward and weights."""
    if isinstance(model, nn.ModuleList):
        runnable = [block for block in model if type(block).forward is not nn.Module.forward]
        return [block for block in runnable if list(block.parameters())]
    blocks = [block for child in model.children() for block in repeated_blocks(child)]
    return list(dict.fromkeys(blocks))
