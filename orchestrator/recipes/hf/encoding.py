"""Tokenizing samples, and fitting them to the length limit."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import UsageError
from ...text import masked
from .fields import BadRecord
from .options import TuningOptions
from .samples import Layouts, Sample
from .template import ChatTemplate
from .turns import Turns

Tokens = list[int]
"""A token that the loss doesn't count is stored as its complement, which is negative."""

_SHOWN_CHARS = 600


def ids_of(tokens: Tokens) -> list[int]:
    """Return the plain token ids, without the mark of which ones the loss counts."""
    return [~token if token < 0 else token for token in tokens]


class Encoder:
    """A tokenizer with the recipe's settings: it turns samples into tokens.

    Args:
        tokenizer: A tokenizer of transformers.
        options: The settings under `solver`.
        positions: The longest sequence that the model takes, if its config says.
        model_stops: The tokens at which the pretrained model stops generating.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: TuningOptions,
        positions: int | None,
        model_stops: Sequence[int] = (),
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise UsageError(
                "The model's tokenizer has no end-of-text token, so no answer could end. "
                "Give it one."
            )
        self.tokenizer = tokenizer
        self.options = options
        self.positions = positions
        self.max_length = min(options.max_length, positions or options.max_length)
        self._model_stops = list(dict.fromkeys([*model_stops, tokenizer.eos_token_id]))
        self._template = (
            ChatTemplate(tokenizer, self._model_stops) if tokenizer.chat_template else None
        )
        turns = Turns(self._template) if self._template else None
        self.layouts = Layouts(options.format, options.fields, turns, options.ignore)
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        if not bare:
            raise UsageError(
                f"The tokenizer of {tokenizer.name_or_path} has no vocabulary. "
                "Save it with the model."
            )
        wrapped = tokenizer("a", add_special_tokens=True)["input_ids"]
        self._opening: list[int] = wrapped[: wrapped.index(bare[0])] if bare[0] in wrapped else []
        """The special tokens that the tokenizer puts before any text."""

    @property
    def stops(self) -> list[int]:
        """The tokens at which generation stops. Each answer that is learned ends in one of them."""
        return self._template.stops if self._template else self._model_stops

    def fingerprint(self) -> str:
        """Return a hash of all that decides which tokens a record gives."""
        tokenizer, options = self.tokenizer, self.options
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
        settings = [
            options.format,
            options.fields,
            options.ignore,
            options.too_long,
            self.max_length,
        ]
        special = [tokenizer.special_tokens_map, self._opening, self._model_stops]
        parts = [rules, tokenizer.chat_template, special, settings]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _aligned(self, sample: Sample, apart: list[list[int]], whole: list[int]) -> list[list[int]]:
        """Return each piece's tokens, given those of the pieces `apart` and of the `whole`.

        They are the whole text's tokens, unless one of those would straddle two pieces: the model
        must learn to answer a prompt as it will be given, which is alone.
        """
        if list(itertools.chain(*apart)) == whole:
            return apart
        prefixes = self._ids(list(itertools.accumulate(piece.text for piece in sample.pieces)))
        aligned = []
        before: list[int] = []
        for piece, alone, prefix in zip(sample.pieces, apart, prefixes, strict=True):
            if prefix[: len(before)] == before:
                aligned.append(prefix[len(before) :])
            else:
                aligned.append(self._continuation(piece.text, alone))
            before = prefix
        return aligned

    def _continuation(self, text: str, alone: list[int]) -> list[int]:
        """Tokenize text without the blank that SentencePiece puts before a whole one."""
        line, both = self._ids(["\n", f"\n{text}"])
        return both[len(line) :] if both[: len(line)] == line else alone

    def encode(self, samples: Sequence[Sample], ends: bool = True) -> list[Tokens]:
        """Tokenize samples. With `ends`, one that no template has closed gets end-of-text."""
        wholes = self._ids(["".join(piece.text for piece in sample.pieces) for sample in samples])
        divided = [sample for sample in samples if len(sample.pieces) > 1]
        parts = iter(self._ids([piece.text for sample in divided for piece in sample.pieces]))
        encoded = []
        for sample, whole in zip(samples, wholes, strict=True):
            apart = [next(parts) for _ in sample.pieces] if len(sample.pieces) > 1 else [whole]
            is_opened = sample.is_templated or whole[: len(self._opening)] == self._opening
            tokens = [] if is_opened else [~token for token in self._opening]
            for piece, ids in zip(sample.pieces, self._aligned(sample, apart, whole), strict=True):
                tokens += ids if piece.counts else [~token for token in ids]
            if ends and not sample.is_templated and tokens[-1:] != [self.tokenizer.eos_token_id]:
                tokens.append(self.tokenizer.eos_token_id)
            encoded.append(tokens)
        return encoded

    def fit(self, item: list[Tokens], is_text: bool, tally: Counter[str]) -> Iterator[list[Tokens]]:
        """Yield the item within the length limit: whole, cut, in windows, or not at all.

        Only plain text is split into windows. `tally` counts what is truncated or dropped.
        """
        longest = max(map(len, item))
        limit = self.max_length
        if is_text:  # Windows share a token, so that each is predicted once.
            windows = (item[0][start : start + limit] for start in range(0, longest - 1, limit - 1))
            yield from ([window] for window in windows if max(window[1:]) >= 0)
            return
        if longest > limit and self.options.too_long == "error":
            raise BadRecord(
                f"it has {longest:,} tokens, and {limit:,} is the limit. "
                "Shorten it, or see solver.too_long."
            )
        cut = [tokens[:limit] for tokens in item]
        has_answers = all(any(token >= 0 for token in tokens[1:]) for tokens in cut)
        if longest <= limit and not has_answers:
            raise BadRecord(
                "its answer gives no token to learn from. Fill it in, or remove the record."
            )
        are_alike = len(cut) > 1 and cut[0] == cut[1]
        if longest > limit and (self.options.too_long == "drop" or not has_answers or are_alike):
            tally["dropped"] += 1
            return
        tally["truncated"] += longest > limit
        yield cut

    def marked(self, tokens: Tokens) -> str:
        """Decode a sequence, with ⟦ and ⟧ around what the loss counts, for a person to read."""
        ids = ids_of(tokens)
        # Nothing predicts the first token.
        counted = [index > 0 and token >= 0 for index, token in enumerate(tokens)]
        text, end, decoded_chars = "", 0, 0
        for counts, run in itertools.groupby(counted):
            end += len(list(run))
            # Decoded alone, a stretch would lose its leading blank under some tokenizers.
            decoded = self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
            stretch = _without_middle(masked(decoded[decoded_chars:]))
            text += f"⟦{stretch}⟧" if counts else stretch
            decoded_chars = len(decoded)
        return text


def _without_middle(text: str) -> str:
    kept = _SHOWN_CHARS // 3
    if len(text) <= _SHOWN_CHARS:
        return text
    return f"{text[:kept]}[... {len(text) - 2 * kept:,} characters ...]{text[-kept:]}"
