"""What a solver predicts and exports if it doesn't say."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...errors import OrchError, UsageError
from ...text import say, shorten, some
from ..checkpoint.layout import transform
from ..weights import weights_of

if TYPE_CHECKING:
    from ..solver import Solver

WEIGHTS_FILE = "model.safetensors"


def _first_line(error: BaseException) -> str:
    return shorten(next(iter(str(error).strip().splitlines()), type(error).__name__), 300)


def _cannot_predict(solver: "Solver", why: str) -> UsageError:
    return UsageError(
        f"{why} For other inputs, add predict_batch(self, inputs) to {type(solver).__name__}. It gets a list of texts, "
        "records or Paths, and returns a list with an output for each."
    )


def _numbers(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
        return [
            int(word) if word.isdecimal() else float(word)
            for word in re.split(r"\s*[,;]\s*|\s+", value.strip())
        ]
    return value


def _as_tensor(solver: "Solver", given: Any) -> torch.Tensor:
    """A record's fields are the features, in the first record's order. One field alone may hold them all."""
    value = given
    if isinstance(value, Mapping):
        names = vars(solver).setdefault("orch_feature_names", list(value))
        if set(names) != set(value):
            raise UsageError(
                f"The record {shorten(repr(value))} has other fields than the first: {some(names)}."
            )
    try:
        if isinstance(value, Mapping):
            value = (
                [_numbers(value[name]) for name in names]
                if len(names) > 1
                else _numbers(value[names[0]])
            )
        return torch.as_tensor(_numbers(value))
    except (ValueError, TypeError, RuntimeError, IndexError, OverflowError):
        why = f"Without more code, orch can only give a model numbers, such as 0.5,1, and not {shorten(repr(given))}."
        raise _cannot_predict(solver, why) from None


def _row(result: Any, index: int, size: int) -> Any:
    def pick(path: Any, tensor: torch.Tensor) -> Any:
        if tensor.shape[:1] != (size,):
            raise ValueError(
                f"its result has the shape {tuple(tensor.shape)}, and no row for each input"
            )
        return tensor[index].tolist()

    plain = (
        dict(result)
        if isinstance(result, Mapping)
        else list(result)
        if isinstance(result, tuple)
        else result
    )
    return transform(plain, torch.Tensor, pick)


def predict_numbers(solver: "Solver", inputs: list[Any]) -> list[Any]:
    """The model's output for each input. Those of one shape go through it together."""
    model = solver.model
    first = next(
        (one for one in model.modules() if next(one.parameters(recurse=False), None) is not None),
        None,
    )
    dtype = next(
        (one.dtype for one in model.parameters() if one.is_floating_point()), torch.float32
    )
    takes_indices = isinstance(first, nn.Embedding | nn.EmbeddingBag)
    groups = defaultdict(list)
    for place, tensor in enumerate(torch.atleast_1d(_as_tensor(solver, one)) for one in inputs):
        tensor = tensor if takes_indices and not tensor.is_floating_point() else tensor.to(dtype)
        groups[tuple(tensor.shape), tensor.dtype].append((place, tensor))
    outputs: list[Any] = [None] * len(inputs)
    for (shape, _), group in groups.items():
        try:
            result = model(torch.stack([tensor for _, tensor in group]).to(solver.device))
            for index, (place, _) in enumerate(group):
                outputs[place] = _row(result, index, len(group))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            example = shorten(repr(inputs[group[0][0]]))
            why = f"The model can't take {example}, of shape {shape}: {_first_line(error).rstrip('.')}."
            raise _cannot_predict(
                solver, f"{why} Give inputs as `step` gives them to the model."
            ) from None
    return outputs


def write_safetensors(solver: "Solver", folder: Path, adapter: bool) -> None:
    """Tied weights are stored under each of their names, so that a strict `load_state_dict` takes the file."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if adapter:
        raise UsageError(
            f"--adapter is for a model with LoRA, and {type(solver).__name__} has none. Leave it out."
        )
    weights, tensors, storages = weights_of(solver.model), {}, set()
    for name, tensor in weights.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    if others := [name for name in solver.model.state_dict() if name not in weights]:
        say(f"warning: safetensors holds only tensors, so the export lacks {some(others)}.")
    try:
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OrchError(
            f"{WEIGHTS_FILE} can't be written: {error}. Check the free space."
        ) from None


def _cannot_export(solver: "Solver", why: str) -> UsageError:
    return UsageError(
        f"{why} Add a method export_program(self) to {type(solver).__name__} that returns what "
        "torch.export.export() gives, or leave out pt2 to get safetensors."
    )


def _first_call(solver: "Solver") -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What `step` gives the model for one batch."""
    calls = []
    split = solver.datasets.name_for("valid") or solver.datasets.name_for("evaluate") or "train"
    batches: Any = solver.batches(split)
    hook = solver.model.register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    )
    with hook, closing(batches):
        for batch in itertools.islice(batches, 1):
            solver.step(batch)
    if not calls:
        raise _cannot_export(
            solver, "step() doesn't call self.model(...), so orch can't tell what the model takes."
        )
    return calls[0]


def export_with_any_batch(
    model: nn.Module, args: Any, kwargs: Any, axes: int = 1
) -> "torch.export.ExportedProgram":
    """The first `axes` dimensions of each tensor are left free, wherever the model's code allows it."""
    shapes = torch.export.ShapesCollection()

    def free(path: Any, tensor: torch.Tensor) -> torch.Tensor:
        # A size of 1 would be taken for a constant, and a copy leaves the rest of the batch out of the file.
        tensor = (
            torch.cat([tensor, tensor])
            if tensor.shape[:1] == (1,) and is_single
            else tensor.clone()
        )
        shapes[tensor] = dict.fromkeys(range(min(axes, tensor.dim())), torch.export.Dim.AUTO)
        return tensor

    sizes: list[int] = []
    transform((args, kwargs), torch.Tensor, lambda path, tensor: sizes.extend(tensor.shape[:1]))
    is_single = set(sizes) == {1}
    args, kwargs = transform((args, kwargs), torch.Tensor, free)
    return torch.export.export(
        model, args, kwargs, dynamic_shapes=shapes.dynamic_shapes(model, args, kwargs)
    )


def capture_program(solver: "Solver") -> "torch.export.ExportedProgram":
    args, kwargs = _first_call(solver)
    try:
        program = export_with_any_batch(solver.model, args, kwargs)
    except Exception:
        try:
            program = torch.export.export(solver.model, args, kwargs)
        except Exception as error:
            raise _cannot_export(
                solver, f"torch.export can't trace the model: {_first_line(error)}"
            ) from None
    if not program.range_constraints:
        say(
            "warning: the model's code fixes the size of its batch, so the program takes no other size."
        )
    return program
