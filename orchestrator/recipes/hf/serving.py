"""Using a fine-tuned model: generating answers, and exporting it."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import UsageError
from ...text import shorten
from .encoding import Encoder, ids_of
from .fields import BadRecord
from .hub import ModelLocation


def _prompt(encoder: Encoder, given: Any, trained_on: str | None) -> list[int]:
    """Return the tokens of an input, laid out as the training data was."""
    positions = encoder.positions
    try:
        if isinstance(given, Path):
            raise BadRecord(
                "it is not a file of text or records, which is all that a language model reads."
            )
        [tokens] = encoder.encode([encoder.layouts.prompt(given, trained_on)], ends=False)
        if positions and len(tokens) + encoder.options.max_new_tokens > positions:
            raise BadRecord(
                f"its {len(tokens):,} tokens and "
                f"solver.max_new_tokens={encoder.options.max_new_tokens} are more than the "
                f"{positions:,} that the model takes. Shorten one."
            )
    except BadRecord as error:
        raise UsageError(
            f"The input {shorten(str(given), 60)!r} can't be answered: {error}"
        ) from None
    return ids_of(tokens) or [encoder.tokenizer.eos_token_id]


def _answer_text(encoder: Encoder, prompt: list[int], generated: list[int]) -> str:
    """Decode what the model generated, up to its first stop token."""
    answer = list(itertools.takewhile(lambda token: token not in encoder.stops, generated))
    decode = partial(encoder.tokenizer.decode, skip_special_tokens=True)
    # Decoded alone, an answer would lose its leading blank under some tokenizers.
    before, whole = decode(prompt), decode(prompt + answer)
    return whole[len(before) :] if whole.startswith(before) else decode(answer)


@torch.no_grad()
def answers(model: Any, encoder: Encoder, inputs: list[Any], trained_on: str | None) -> list[str]:
    """Generate the answer to each input, in one batch that is padded on the left."""
    options = encoder.options
    prompts = [_prompt(encoder, given, trained_on) for given in inputs]
    width = max(map(len, prompts))
    padding = encoder.tokenizer.eos_token_id
    input_ids = [[padding] * (width - len(ids)) + ids for ids in prompts]
    attention_mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
    sampling = {}
    if options.temperature:
        sampling = {"temperature": options.temperature, "top_k": 0, "top_p": 1.0}
    rows = model.generate(
        input_ids=torch.tensor(input_ids, device=model.device),
        attention_mask=torch.tensor(attention_mask, device=model.device),
        max_new_tokens=options.max_new_tokens,
        do_sample=bool(sampling),
        repetition_penalty=1.0,  # A model's own would count the padding.
        eos_token_id=encoder.stops,
        pad_token_id=padding,
        use_cache=True,
        **sampling,
    )
    generated = rows[:, width:].tolist()
    return [_answer_text(encoder, *pair) for pair in zip(prompts, generated, strict=True)]


def _merged(model: Any) -> Any:
    """Merge any adapter into the model, in float32: bfloat16 would round much of it away."""
    return model.float().merge_and_unload() if hasattr(model, "peft_config") else model


def save(model: Any, encoder: Encoder, folder: Path, base: ModelLocation, adapter: bool) -> None:
    """Write the merged model, or only its `adapter`, with the tokenizer and the stop tokens."""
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
        merged = _merged(model.cpu())  # The GPU may have no room for it in float32.
        # transformers won't save some settings that it loads, like a temperature without sampling.
        merged.generation_config = type(generation)()
        merged.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    encoder.tokenizer.save_pretrained(folder)


class _Logits(nn.Module):
    """Wraps a model so that it maps `input_ids` to a plain tensor, for `torch.export`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(
            input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False
        ).logits


def program(model: Any, max_length: int) -> torch.export.ExportedProgram:
    """Trace the merged model, for any batch size and length."""
    example = torch.zeros(2, min(8, max_length), dtype=torch.long, device=model.device)
    sizes = {"input_ids": dict.fromkeys((0, 1), torch.export.Dim.AUTO)}
    with torch.no_grad():
        return torch.export.export(_Logits(_merged(model)), (example,), dynamic_shapes=sizes)
