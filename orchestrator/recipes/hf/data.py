"""What a fine-tuning needs besides the weights: the model's files, its tokenizer and the tokens."""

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
from .options import DataSources, ModelOptions, TuningOptions
from .samples import ToSamples

PIN_FILE = "pretrained.json"


@dataclass
class _Pin:
    """The hub's commit that an XP began with, and the name and revision that led to it."""

    name: str
    revision: str | None
    commit: str


class Materials:
    """An XP's settings, tokenizer and tokens, which `orch preprocess` prepares without weights."""

    def __init__(
        self,
        cfg: DictConfig,
        run: Run,
        kind: type[TuningOptions],
        to_samples: ToSamples,
        sequences: int,
    ):
        self._cfg = cfg
        self._run = run
        self._to_samples = to_samples
        self._sequences = sequences
        self.options: Any = schema.load(kind, resolved(cfg, "solver"), "solver.")
        self.model = schema.load(ModelOptions, resolved(cfg, "model"), "model.")

    def _pin(self, commit: str) -> _Pin:
        return _Pin(
            masked(self.model.name), self.model.revision and masked(self.model.revision), commit
        )

    @cached_property
    def location(self) -> hub.ModelLocation:
        """Where the model's files are, downloaded if need be, at the pinned commit."""
        pin = records.read(self._run.xp.folder / PIN_FILE, _Pin)
        commit = pin.commit if pin and pin == self._pin(pin.commit) else None
        try:
            return hub.fetch(hub.locate(self.model, self._run.data_path, commit))
        except OrchError as error:
            if not list_checkpoints(self._run.xp.folder):
                raise
            raise type(error)(
                f"{error} XP {self._run.xp.sig} began with that model, and needs it to open: "
                "its checkpoints have no tokenizer or config. Put it back."
            ) from None

    def pin(self) -> None:
        """Keep the XP on this commit of its model, wherever the hub's branch goes."""
        if commit := self.location.commit:
            records.write(self._run.xp.folder / PIN_FILE, self._pin(commit))

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer = loading.load_tokenizer(self.model, self.location, self.options.chat_template)
        positions = loading.positions_of(self.location)
        return Encoder(tokenizer, self.options, positions, loading.stops_of(self.location))

    @cached_property
    def tokenizing(self) -> cache.Tokenizing:
        return cache.Tokenizing(self.encoder, self._to_samples, self._sequences)

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        return schema.load(DataSources, resolved(self._cfg, "datasource"), "datasource.").given()

    @cached_property
    def _method_digest(self) -> str:
        """A hash of how records become tokens, with the recipe's source, which users edit."""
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
        """Tokenize a split unless it is cached. Return its folder and its files' digest."""
        key = f"datasource.{split}"
        paths = map(self._run.data_path, self.sources[split])
        files = [file for path in paths for file in find_files(path, key)]
        digest = cache.digest_of(files)
        parent = self._run.store.folder / "cache" / "tokens"
        audience = audience_for(parent, files)  # Tokens give the text back.
        folder = parent / "-".join(
            filter(None, [digest[:16], self._method_digest[:16], audience.label])
        )
        origin = "From the cache"
        if not cache.open_cached(folder):
            self.tokenizing.build(files, folder, key, audience)
            origin = "Tokenized now"
        tell(f"{key}: {open_tokens(folder).summary}. {origin}.")
        return folder, digest

    def example(self, folder: Path) -> list[str]:
        """Return lines that show the first item of a folder, as the model is given it."""
        item = open_tokens(folder)[0]
        names = ["Chosen", "Rejected"] if len(item) == 2 else ["Example"] * len(item)
        texts = [self.encoder.marked(tokens.tolist()) for tokens in item]
        return [
            f"{name}, with ⟦what is learned⟧: {text}"
            for name, text in zip(names, texts, strict=True)
        ]


def open_tokens(folder: Path) -> cache.Tokenized:
    """Return the dataset in a folder that `prepare` gave."""
    tokens = cache.open_cached(folder)
    if tokens is None:
        raise OrchError(
            f"The tokens in {folder} are gone, or this node doesn't see them. Run again."
        )
    return tokens
