"""From samples to tokens."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import UsageError
from ...text import masked
from .fields import BadRecord
from .options import Options
from .samples import Layouts, Sample
from .template import ChatTemplate
from .turns import Turns

Tokens = list[int]
"""A token that the loss doesn't count is stored as its complement, which is negative."""

_SHOWN_CHARS = 600


def ids_of(tokens: Tokens) -> list[int]:
    return [~token if token < 0 else token for token in tokens]


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        options: Options,
        positions: int | None,
        model_stops: Sequence[int] = (),
    ) -> None:
        """`positions` is the longest sequence that the model takes, and `model_stops` end its generation."""
        if tokenizer.eos_token_id is None:
            raise UsageError(
                "The model's tokenizer has no end-of-text token, so no answer could end. Give it one."
            )
        self.tokenizer, self.options, self.positions = tokenizer, options, positions
        self.max_length = min(options.max_length, positions or options.max_length)
        self._model_stops = list(dict.fromkeys([*model_stops, tokenizer.eos_token_id]))
        self._template = (
            ChatTemplate(tokenizer, self._model_stops) if tokenizer.chat_template else None
        )
        turns = Turns(self._template) if self._template else None
        self.layouts = Layouts(options.format, options.fields, turns, options.ignore)
        bare, dressed = (
            tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True)
        )
        if not bare:
            raise UsageError(
                f"The tokenizer of {tokenizer.name_or_path} has no vocabulary. Save it with the model."
            )
        self._opening: list[int] = dressed[: dressed.index(bare[0])] if bare[0] in dressed else []

    @property
    def stops(self) -> list[int]:
        """The tokens at which generation stops. Each answer that is learned ends in one of them."""
        return self._template.stops if self._template else self._model_stops

    def fingerprint(self) -> str:
        """Of all that decides which tokens a record gives."""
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
        return (
            self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            if texts
            else []
        )

    def _aligned(self, sample: Sample, apart: list[list[int]], whole: list[int]) -> list[list[int]]:
        """Each piece's tokens. They are the whole text's, unless one of those would straddle two pieces: the model
        must learn to answer a prompt as it will be given, which is alone."""
        if list(itertools.chain(*apart)) == whole:
            return apart
        starts = self._ids(list(itertools.accumulate(piece.text for piece in sample.pieces)))
        return [
            after[len(before) :]
            if after[: len(before)] == before
            else self._continuation(piece.text, alone)
            for piece, alone, before, after in zip(
                sample.pieces, apart, [[], *starts], starts, strict=False
            )
        ]

    def _continuation(self, text: str, alone: list[int]) -> list[int]:
        """Without the blank that a tokenizer of SentencePiece's kind puts before a text."""
        line, both = self._ids(["\n", f"\n{text}"])
        return both[len(line) :] if both[: len(line)] == line else alone

    def encode(self, samples: Sequence[Sample], ends: bool = True) -> list[Tokens]:
        """With `ends`, a sample that no template has closed gets the end-of-text token."""
        wholes = self._ids(["".join(piece.text for piece in sample.pieces) for sample in samples])
        parts = iter(
            self._ids(
                [piece.text for one in samples if len(one.pieces) > 1 for piece in one.pieces]
            )
        )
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
        """The item within the length limit: as it is, cut, as several if it is plain text, or not at all."""
        longest, most = max(map(len, item)), self.max_length
        if is_text:  # Windows share a token, so that each is predicted once.
            windows = (item[0][start : start + most] for start in range(0, longest - 1, most - 1))
            yield from ([window] for window in windows if max(window[1:]) >= 0)
            return
        if longest > most and self.options.too_long == "error":
            raise BadRecord(
                f"it has {longest:,} tokens, and {most:,} is the limit. Shorten it, or see solver.too_long."
            )
        cut = [tokens[:most] for tokens in item]
        has_answers = all(any(token >= 0 for token in tokens[1:]) for tokens in cut)
        if longest <= most and not has_answers:
            raise BadRecord(
                "its answer gives no token to learn from. Fill it in, or remove the record."
            )
        are_alike = len(cut) > 1 and cut[0] == cut[1]
        if longest > most and (self.options.too_long == "drop" or not has_answers or are_alike):
            tally["dropped"] += 1
            return
        tally["truncated"] += longest > most
        yield cut

    def marked(self, tokens: Tokens) -> str:
        """The text of a sequence, with ⟦ and ⟧ around what the loss counts. Long stretches lose their middle."""
        ids = ids_of(tokens)
        counted = [
            index > 0 and token >= 0 for index, token in enumerate(tokens)
        ]  # Nothing predicts the first.
        text, end, decoded_chars = "", 0, 0
        for counts, run in itertools.groupby(counted):
            end += len(list(run))
            # Decoded alone, a stretch would lose the blank that it starts with under some tokenizers.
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
