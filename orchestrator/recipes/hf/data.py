"""An XP's data files as tokenized datasets."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ...errors import OrchError
from ...experiment import schema
from ...experiment.checkpoints import list_checkpoints
from ...experiment.config import resolved
from ...secrets.audience import audience_for
from ...text import masked
from ...util import records
from ...util.datafiles import find_files
from ...worker.context import Run
from . import cache, hub, loading
from .encoding import Encoder
from .options import ModelOptions, Options, Sources

PIN = "pretrained.json"


@dataclass
class _Pin:
    name: str
    revision: str | None
    commit: str


class Materials:
    """All that a fine-tuning needs besides the weights, so that it can be prepared without them."""

    def __init__(
        self,
        cfg: DictConfig,
        run: Run,
        kind: type[Options],
        to_samples: cache.ToSamples,
        sequences: int,
    ):
        self._cfg, self._run, self._to_samples, self._sequences = cfg, run, to_samples, sequences
        self.options: Any = schema.load(kind, resolved(cfg, "solver"), "solver.")
        self.model = schema.load(ModelOptions, resolved(cfg, "model"), "model.")

    def _path(self, path: str) -> Path:
        return self._run.data_path(path)

    def _pin(self, commit: str) -> _Pin:
        return _Pin(
            masked(self.model.name), self.model.revision and masked(self.model.revision), commit
        )

    @cached_property
    def location(self) -> hub.Location:
        pin = records.read(self._run.xp.folder / PIN, _Pin)
        is_pinned = pin and pin == self._pin(pin.commit)
        try:
            return hub.fetch(
                hub.locate(self.model, self._path, pin.commit if pin and is_pinned else None)
            )
        except OrchError as error:
            if not list_checkpoints(self._run.xp.folder):
                raise
            raise type(error)(
                f"{error} XP {self._run.xp.sig} began with that model, and needs it to open: its checkpoints have "
                "no tokenizer or config. Put it back."
            ) from None

    def pin(self) -> None:
        """Keep the XP on this commit of its model, wherever the hub's branch goes."""
        if commit := self.location.commit:
            records.write(self._run.xp.folder / PIN, self._pin(commit))

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer = loading.load_tokenizer(self.model, self.location, self.options.chat_template)
        return Encoder(
            tokenizer,
            self.options,
            loading.positions_of(self.location),
            loading.stops_of(self.location),
        )

    @cached_property
    def tokenizing(self) -> cache.Tokenizing:
        return cache.Tokenizing(self.encoder, self._to_samples, self._sequences)

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        return schema.load(Sources, resolved(self._cfg, "datasource"), "datasource.").given()

    @cached_property
    def _method(self) -> str:
        """An edit of a copied recipe must not be served the tokens from before it."""
        source = Path(inspect.getfile(self._to_samples)).read_bytes()
        parts = (
            cache.VERSION,
            self._sequences,
            self._to_samples.__qualname__,
            source,
            self.encoder.fingerprint(),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def prepare(self, split: str, tell: Callable[[str], None]) -> tuple[Path, str]:
        """Tokenize the split unless that has been done. Returns its folder in the cache, and its files' digest."""
        key = f"datasource.{split}"
        files = [file for path in self.sources[split] for file in find_files(self._path(path), key)]
        digest = cache.digest_of(files)
        parent = self._run.store.folder / "cache" / "tokens"
        audience = audience_for(parent, files)  # Tokens give the text back.
        folder = parent / "-".join(filter(None, [digest[:16], self._method[:16], audience.label]))
        if not (was_cached := cache.open_cached(folder)):
            self.tokenizing.build(files, folder, key, audience)
        tell(
            f"{key}: {open_tokens(folder).summary}. {'From the cache' if was_cached else 'Tokenized now'}."
        )
        return folder, digest

    def example(self, folder: Path) -> list[str]:
        """Lines that show the first item in a folder of tokens, as the model will be given it."""
        item = open_tokens(folder)[0]
        names = ["Chosen", "Rejected"] if len(item) == 2 else ["Example"] * len(item)
        texts = [self.encoder.marked(tokens.tolist()) for tokens in item]
        return [
            f"{name}, with ⟦what is learned⟧: {text}"
            for name, text in zip(names, texts, strict=True)
        ]


def open_tokens(folder: Path) -> cache.Tokenized:
    if (found := cache.open_cached(folder)) is None:
        raise OrchError(
            f"The tokens in {folder} are gone, or this node doesn't see them. Run again."
        )
    return found
