"""Using a fine-tuned model: answers, and exports."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import UsageError
from ...text import shorten
from .encoding import Encoder, ids_of
from .fields import BadRecord
from .hub import Location


def _prompt(
    encoder: Encoder, given: Any, trained_on: str | None, positions: int | None
) -> list[int]:
    try:
        if isinstance(given, Path):
            raise BadRecord(
                "it is not a file of text or records, which is all that a language model reads."
            )
        [tokens] = encoder.encode([encoder.layouts.prompt(given, trained_on)], ends=False)
        if positions and len(tokens) + encoder.options.max_new_tokens > positions:
            raise BadRecord(
                f"its {len(tokens):,} tokens and solver.max_new_tokens={encoder.options.max_new_tokens} are more than "
                f"the {positions:,} that the model takes. Shorten one."
            )
    except BadRecord as error:
        raise UsageError(
            f"The input {shorten(str(given), 60)!r} can't be answered: {error}"
        ) from None
    return ids_of(tokens) or [encoder.tokenizer.eos_token_id]


def answers(model: Any, encoder: Encoder, inputs: list[Any], trained_on: str | None) -> list[str]:
    tokenizer, options = encoder.tokenizer, encoder.options
    prompts = [_prompt(encoder, given, trained_on, encoder.positions) for given in inputs]
    width, end = max(map(len, prompts)), tokenizer.eos_token_id
    stops = encoder.stops
    sampling = (
        {"temperature": options.temperature, "top_k": 0, "top_p": 1.0}
        if options.temperature
        else {}
    )
    with torch.no_grad():
        rows = model.generate(
            input_ids=torch.tensor(
                [[end] * (width - len(ids)) + ids for ids in prompts], device=model.device
            ),
            attention_mask=torch.tensor(
                [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=model.device
            ),
            max_new_tokens=options.max_new_tokens,
            do_sample=bool(sampling),
            repetition_penalty=1.0,  # A model's own would count the padding, and so depend on the batch.
            eos_token_id=stops,
            pad_token_id=end,
            use_cache=True,
            **sampling,
        )
    texts = []
    for prompt, row in zip(prompts, rows[:, width:].tolist(), strict=True):
        answer = row[: next((index for index, token in enumerate(row) if token in stops), len(row))]
        # Decoded alone, an answer would lose the blank that it starts with under some tokenizers.
        before, whole = (
            tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + answer)
        )
        texts.append(
            whole[len(before) :] if whole.startswith(before) else tokenizer.decode(answer, True)
        )
    return texts


def _merged(model: Any) -> Any:
    """The model with any adapter in its weights, which are then float32: bfloat16 would round much of it away."""
    return model.float().merge_and_unload() if hasattr(model, "peft_config") else model


def save(model: Any, encoder: Encoder, folder: Path, base: Location, adapter: bool) -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    generation, stops = model.generation_config, encoder.stops
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    if adapter:
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = base.source, base.commit
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A form that nobody has filled in.
    else:
        merged = _merged(
            model.cpu()
        )  # A GPU that holds it in bfloat16 may have no room for float32.
        # transformers won't save some settings that it loads, such as a temperature without sampling.
        merged.generation_config = type(generation)()
        merged.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    encoder.tokenizer.save_pretrained(folder)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(
            input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False
        ).logits


def program(model: Any, max_length: int) -> torch.export.ExportedProgram:
    example = torch.zeros(2, min(8, max_length), dtype=torch.long, device=model.device)
    sizes = {"input_ids": dict.fromkeys((0, 1), torch.export.Dim.AUTO)}
    with torch.no_grad():
        return torch.export.export(_Logits(_merged(model)), (example,), dynamic_shapes=sizes)
