"""Strategies own the backward pass and the update: on one process, with DDP, or with FSDP2."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..errors import UsageError
from .control_group import Carrier, StopRequests, StopVote
from .dynamo import building_ddp
from .metrics import Scalar, Step, as_step
from .runtime import Runtime
from .weights import local_shard

StepFunction = Callable[[Any], Any]
NO_WEIGHT = 1e-12


class Caller(nn.Module):
    """Makes the user's whole step one forward pass, so DDP and FSDP see it whichever parts of the model it calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def detached(step: Step) -> Step:
    metrics = {
        key: value.detach() if isinstance(value, torch.Tensor) else value
        for key, value in step.metrics.items()
    }
    return Step(step.loss.detach(), step.weight, metrics)


class UpdateResult(NamedTuple):
    """Of an update, over all ranks. Values on a GPU have not been waited for."""

    loss: Scalar
    weight: Scalar
    grad_norm: torch.Tensor | None
    has_overflowed: Any = False
    """Whether float16's scale was too high. That update is skipped as a matter of course."""


def _values(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout == torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def _norm(parameters: list[nn.Parameter]) -> torch.Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm([_values(gradient) for gradient in gradients])
    # A DTensor is this rank's part so far, and clipping would gather it anyway.
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


class Strategy:
    """Training on one process, and what the distributed strategies build on."""

    orch_outcome: UpdateResult | None = None
    """Of the last update, for the step metrics."""
    orch_runs_together = False
    """Whether all ranks must call the model equally often."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self.model, self.runtime = model, runtime
        self.ballot = StopVote(runtime.control_group, StopRequests)
        self._carrier: Carrier | None = None
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.dtype == torch.float16
        )

    def call(self, work: Callable[[], Any]) -> Any:
        """Run code that uses the model but doesn't train it."""
        return work()

    def synchronize(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every rank rank 0's values of tensors that aren't sharded."""
        if self.runtime.control_group.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def orch_follow_layers(self) -> None:
        """Parameters were frozen or unfrozen."""

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return work()

    def _accumulating(self) -> AbstractContextManager[Any]:
        """Around each part of a batch but the last."""
        return nullcontext()

    def _backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _reduce(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients over ranks, unless the backward pass has."""

    def _start_totals(self, steps: list[Step]) -> Callable[[], tuple[Any, ...]]:
        """Start summing the weight and the loss over ranks. The result is needed only after the backward pass."""
        weight, loss, device = (
            sum(s.weight for s in steps),
            sum(s.loss.detach() for s in steps),
            self.runtime.device,
        )
        if self.runtime.control_group.size == 1:
            return lambda: (weight, loss)
        if (
            device.type == "cpu"
        ):  # One message for everything: a second would cost a step several per cent.
            sums = self.ballot.open(float(weight), float(loss), carrier=self._carrier)
            return lambda: tuple(sums()[:2])
        self.ballot.open()
        totals = torch.empty(2, device=device)
        totals[0].fill_(weight)
        totals[1].fill_(loss)
        work: Any = dist.all_reduce(totals, async_op=True)

        def finish() -> tuple[Any, Any]:
            work.wait()
            return totals[0], totals[1]

        return finish

    def update(
        self,
        optimizer: Optimizer,
        function: StepFunction,
        batches: Sequence[Any],
        samples: int,
        max_norm: float | None,
    ) -> tuple[list[Step], Any]:
        """One update from this rank's `samples` samples. Returns each batch's step, and whether it was made."""
        optimizer.zero_grad()
        ranks, steps = self.runtime.control_group.size, list[Step]()
        is_whole = ranks == 1 and len(batches) == 1
        for number, batch in enumerate(batches, 1):

            def work(batch: Any = batch) -> torch.Tensor:
                with self.runtime.autocast():
                    step = as_step(function(batch))
                steps.append(detached(step))
                return step.loss

            with self._accumulating() if number < len(batches) else nullcontext():
                loss = self._forward(work)
                if number == len(batches):
                    totals = self._start_totals(steps)
                # The true divisor is known only once every part has run, so the gradients are corrected below.
                self._backward(
                    self.scaler.scale(loss / (steps[0].weight + NO_WEIGHT if is_whole else samples))
                )
        weight, total = totals()
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        self._reduce(parameters)
        self.scaler.unscale_(optimizer)
        if not is_whole:
            factor = samples * ranks / (weight + NO_WEIGHT)
            if isinstance(factor, torch.Tensor) or factor != 1:
                torch._foreach_mul_(
                    [local_shard(p.grad) for p in parameters if p.grad is not None], factor
                )
        norm = _norm(parameters)
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return steps, self._step(optimizer, UpdateResult(total, weight, norm))

    def _step(self, optimizer: Optimizer, outcome: UpdateResult) -> Any:
        """Make the update unless the loss or the gradient isn't finite. Returns whether it was made.

        Only a fused optimizer can skip an update without the host waiting for the GPU.
        """
        loss, norm = outcome.loss, outcome.grad_norm
        assert norm is not None
        if norm.is_cpu:
            is_made: Any = math.isfinite(loss) and math.isfinite(norm)
        else:
            is_made = (loss * 0 + norm).isfinite()
        if self.scaler.is_enabled():
            can_shrink = self.scaler.scale(torch.ones_like(norm)) > 1
            has_overflowed = torch.as_tensor(loss).isfinite() & ~norm.isfinite() & can_shrink
            outcome = outcome._replace(
                has_overflowed=bool(has_overflowed) if norm.is_cpu else has_overflowed
            )
        if optimizer.defaults.get("fused") and not norm.is_cpu:
            vars(optimizer)["found_inf"] = (
                ~is_made
            ).float()  # As GradScaler tells a fused optimizer to skip.
            optimizer.step()
            del vars(optimizer)["found_inf"]
        elif is_made := bool(is_made):
            optimizer.step()
        self.scaler.update()
        self.orch_outcome = outcome
        return is_made


def _average_in_rank_order(
    state: None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A ring sums each number in an order that depends on its place in a bucket, and DDP lays its buckets out anew
    after a process's first step. With three ranks or more, a resumed run would then differ in the last bit.

    Here each rank sums one slice of the bucket over the ranks in their order, and all collect the slices. That moves
    as many bytes as a ring does.
    """
    buffer, ranks = bucket.buffer(), dist.get_world_size()
    if buffer.is_sparse:  # It is a bucket of its own, whatever the layout.
        return (
            dist.all_reduce(buffer.div_(ranks), async_op=True)
            .get_future()
            .then(lambda done: done.value()[0])
        )
    size = -(-buffer.numel() // ranks)
    sent = nn.functional.pad(buffer, (0, size * ranks - buffer.numel()))
    received = torch.empty_like(sent)
    exchange = dist.all_to_all_single(received, sent, async_op=True).get_future()
    if buffer.is_cpu:
        exchange.wait()  # gloo would call back from its threads, in an order that differs between the ranks.

    def average(_: Any) -> torch.Tensor:
        own, *others = received.view(ranks, size)
        for other in others:
            own.add_(other)
        slices = torch.empty_like(received)
        dist.all_gather(list(slices.view(ranks, size)), own.div_(ranks))
        return buffer.copy_(slices[: buffer.numel()])

    return exchange.then(average)


class DdpStrategy(Strategy):
    def __init__(self, model: nn.Module, runtime: Runtime, find_unused_parameters: bool) -> None:
        super().__init__(model, runtime)
        self._caller, self._finds_unused = Caller(model), find_unused_parameters
        self._letter: torch.Tensor | None = None
        if runtime.device.type == "cpu" and not find_unused_parameters:
            # On a CPU a message of their own is dear, so the totals and votes travel as this parameter's gradient.
            self._caller.mailbox = self._mailbox = nn.Parameter(
                torch.zeros(2 + len(StopRequests._fields))
            )
            self._carrier = self._post
        self._wrapper = self._wrap()

    def _wrap(self) -> nn.parallel.DistributedDataParallel:
        with building_ddp():
            wrapper = nn.parallel.DistributedDataParallel(
                self._caller,
                find_unused_parameters=self._finds_unused,
                gradient_as_bucket_view=True,
            )
        if self.runtime.control_group.size > 2:
            wrapper.register_comm_hook(None, _average_in_rank_order)
        return wrapper

    def orch_follow_layers(self) -> None:
        """DDP averages the gradients of those parameters that needed one when it was made."""
        self._wrapper._remove_autograd_hooks()
        self._caller.zero_grad()
        self._wrapper = self._wrap()

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._wrapper(work)

    def _post(self, numbers: list[float]) -> Callable[[], list[float]]:
        self._mailbox.grad, self._letter = None, torch.tensor(numbers, dtype=self._mailbox.dtype)
        return lambda: [
            mean * self.runtime.control_group.size
            for mean in self._mailbox.grad.tolist()  # type: ignore[union-attr]
        ]

    def _backward(self, loss: torch.Tensor) -> None:
        letter, self._letter = self._letter, None
        if letter is None:
            return super()._backward(loss)
        torch.autograd.backward([loss, self._mailbox], [torch.ones_like(loss), letter])

    def _accumulating(self) -> AbstractContextManager[Any]:
        return self._wrapper.no_sync()


class ReplicatedStrategy(Strategy):
    """For a solver with several optimizers, where DDP would wait for gradients that an update doesn't produce."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        super().__init__(model, runtime)
        self.synchronize([*model.parameters(), *model.buffers()])

    def _reduce(self, parameters: list[nn.Parameter]) -> None:
        learned = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in learned]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        dist.all_reduce(flat)
        for parameter, part in zip(
            learned,
            flat.div_(self.runtime.control_group.size).split([p.numel() for p in learned]),
            strict=True,
        ):
            parameter.grad = part.view_as(parameter).to(parameter.dtype)


class FsdpStrategy(Strategy):
    orch_runs_together = True

    def __init__(self, model: nn.Module, runtime: Runtime, blocks: Iterable[nn.Module]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(model, runtime)
        self.synchronize([*model.parameters(), *model.buffers()])
        mesh = init_device_mesh(runtime.device.type, (runtime.control_group.size,))
        self._root, self._is_inside = Caller(model), False
        if names := ", ".join(
            name for name, parameter in model.named_parameters() if parameter.dim() == 0
        ):
            raise UsageError(
                f"fsdp.use=true can't shard parameters without a dimension: {names}. Give them shape (1,)."
            )
        for module in (*blocks, self._root):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def call(self, work: Callable[[], Any]) -> Any:
        if self._is_inside:
            return work()
        results, self._is_inside = [], True
        try:
            self._root(lambda: results.append(work()))
        finally:
            self._is_inside = False
            self._root.reshard()  # type: ignore[operator]
        return results[0]

    def _forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._root(work)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that FSDP gathers one at a time: the members of the outermost ModuleLists that have a forward."""
    if isinstance(model, nn.ModuleList):
        return [
            m
            for m in model
            if type(m).forward is not nn.Module.forward and any(True for _ in m.parameters())
        ]
    return list(
        dict.fromkeys(block for child in model.children() for block in repeated_blocks(child))
    )
