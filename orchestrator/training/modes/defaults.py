"""How a solver predicts and exports unless it overrides those methods.

Copies of the `lm` recipe in users' projects import `export_with_any_batch` from this module.
"""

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
        f"{why} For other inputs, add predict_batch(self, inputs) to {type(solver).__name__}. It "
        "gets a list of texts, records or Paths, and returns a list with an output for each."
    )


def _parse_numbers(value: Any) -> Any:
    """The numbers in a text, which is JSON or a separated list. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value)
    words = re.split(r"\s*[,;]\s*|\s+", value.strip())
    return [int(word) if word.isdecimal() else float(word) for word in words]


def _fields_in_order(solver: "Solver", record: Mapping[str, Any]) -> list[Any]:
    """A record's values, in the order of the first record that the solver was given."""
    names = vars(solver).setdefault("orch_feature_names", list(record))
    if set(names) != set(record):
        raise UsageError(
            f"The record {shorten(repr(record))} has other fields than the first: {some(names)}."
        )
    return [record[name] for name in names]


def _as_tensor(solver: "Solver", given: Any) -> torch.Tensor:
    """One input's numbers. A record's fields are the features, or its only field holds them all."""
    fields = _fields_in_order(solver, given) if isinstance(given, Mapping) else [given]
    try:
        values = [_parse_numbers(field) for field in fields]
        return torch.as_tensor(values if len(values) > 1 else _parse_numbers(values[0]))
    except (ValueError, TypeError, RuntimeError, IndexError, OverflowError):
        raise _cannot_predict(
            solver,
            "Without more code, orch can only give a model numbers, such as 0.5,1, and not "
            f"{shorten(repr(given))}.",
        ) from None


def _row(result: Any, row: int, rows: int) -> Any:
    """One input's part of the model's result for a batch of so many `rows`."""

    def pick(path: Any, tensor: torch.Tensor) -> Any:
        if tensor.shape[:1] != (rows,):
            shape = tuple(tensor.shape)
            raise ValueError(f"its result has the shape {shape}, and no row for each input")
        return tensor[row].tolist()

    if isinstance(result, Mapping):
        result = dict(result)
    elif isinstance(result, tuple):
        result = list(result)
    return transform(result, torch.Tensor, pick)


def _takes_indices(model: nn.Module) -> bool:
    """Whether the model's first module with weights is an embedding."""
    with_weights = (module for module in model.modules() if list(module.parameters(recurse=False)))
    return isinstance(next(with_weights, None), nn.Embedding | nn.EmbeddingBag)


def predict_numbers(solver: "Solver", inputs: list[Any]) -> list[Any]:
    """The model's output for each input. Those of one shape go through it together."""
    model = solver.model
    dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    dtype = next(dtypes, torch.float32)
    takes_indices = _takes_indices(model)
    batches: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
    for index, given in enumerate(inputs):
        tensor = torch.atleast_1d(_as_tensor(solver, given))
        if tensor.is_floating_point() or not takes_indices:
            tensor = tensor.to(dtype)
        batches[tuple(tensor.shape), tensor.dtype][index] = tensor
    outputs: list[Any] = [None] * len(inputs)
    for (shape, _), batch in batches.items():
        try:
            result = model(torch.stack(list(batch.values())).to(solver.device))
            for row, index in enumerate(batch):
                outputs[index] = _row(result, row, len(batch))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise _cannot_predict(
                solver,
                f"The model can't take {shorten(repr(inputs[min(batch)]))}, of shape {shape}: "
                f"{_first_line(error).rstrip('.')}. Give inputs as `step` gives them to the model.",
            ) from None
    return outputs


def write_safetensors(solver: "Solver", folder: Path, adapter: bool) -> None:
    """Write the model's weights. Tied ones are stored under each name, for a strict load."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if adapter:
        raise UsageError(
            f"--adapter is for a model with LoRA, and {type(solver).__name__} has none. "
            "Leave it out."
        )
    tensors = {}
    storages = set()
    for name, tensor in weights_of(solver.model).items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    if others := [name for name in solver.model.state_dict() if name not in tensors]:
        say(f"warning: safetensors holds only tensors, so the export lacks {some(others)}.")
    try:
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    except SafetensorError as error:
        message = f"{WEIGHTS_FILE} can't be written: {error}. Check the free space."
        raise OrchError(message) from None


def _cannot_export(solver: "Solver", why: str) -> UsageError:
    return UsageError(
        f"{why} Add a method export_program(self) to {type(solver).__name__} that returns what "
        "torch.export.export() gives, or leave out pt2 to get safetensors."
    )


def _example_call(solver: "Solver") -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that `step` gives the model for one batch."""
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
        why = "step() doesn't call self.model(...), so orch can't tell what the model takes."
        raise _cannot_export(solver, why)
    return calls[0]


def export_with_any_batch(
    model: nn.Module, args: Any, kwargs: Any, axes: int = 1
) -> "torch.export.ExportedProgram":
    """Export a model so that it takes inputs of any size, wherever its code allows that.

    Args:
        model: The model.
        args: The positional arguments of an example call.
        kwargs: Its keyword arguments.
        axes: How many leading dimensions of each tensor may vary.
    """
    batch_sizes: set[int] = set()
    transform((args, kwargs), torch.Tensor, lambda _, tensor: batch_sizes.update(tensor.shape[:1]))
    shapes = torch.export.ShapesCollection()

    def make_dynamic(path: Any, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() and batch_sizes == {1}:
            tensor = torch.cat([tensor, tensor])  # A size of 1 would be taken for a constant.
        else:
            tensor = tensor.clone()  # A view would put the rest of the batch in the file.
        shapes[tensor] = dict.fromkeys(range(min(axes, tensor.dim())), torch.export.Dim.AUTO)
        return tensor

    args, kwargs = transform((args, kwargs), torch.Tensor, make_dynamic)
    dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs)
    return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)


def capture_program(solver: "Solver") -> "torch.export.ExportedProgram":
    """Export the model as `step` calls it, for any batch size if that can be traced."""
    args, kwargs = _example_call(solver)
    try:
        program = export_with_any_batch(solver.model, args, kwargs)
    except Exception:
        try:
            program = torch.export.export(solver.model, args, kwargs)
        except Exception as error:
            why = f"torch.export can't trace the model: {_first_line(error)}"
            raise _cannot_export(solver, why) from None
    if not program.range_constraints:
        say(
            "warning: the model's code fixes the size of its batch, so the program takes no other "
            "size."
        )
    return program
