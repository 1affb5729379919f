"""How Hydra reads config files while orch composes. The one place that touches Hydra's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigResult, ConfigSource

from ..errors import UsageError
from .config import Loader
from .overrides import MAX_DEPTH

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 50_000


def _read(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"{path} has {size:,} bytes; a config file may have {MAX_FILE_BYTES:,}. Keep data elsewhere.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def _check_shape(path: Path, text: str) -> None:
    """Refuse nesting and alias expansion past the limits, from the parser's events, before anything is built."""
    values, anchors = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchors[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = values - before
        values += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise UsageError(f"{path} nests more than {MAX_DEPTH} levels deep. Flatten it.")
        if values > MAX_VALUES:
            raise UsageError(f"{path} expands to more than {MAX_VALUES:,} values. Keep data outside the config.")


def read_checked(path: Path) -> str:
    """The text of a config file that is valid YAML and within the limits."""
    text = _read(path)
    try:
        _check_shape(path, text)
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{path} is not valid YAML: {detail}") from None
    return text


@contextmanager
def careful_reading() -> Iterator[None]:
    """Check each file that Hydra loads, and set aside any Hydra that the caller has initialised."""
    load_config = FileConfigSource.load_config

    def load_checked(source: FileConfigSource, config_path: str) -> ConfigResult:
        path = Path(source.path, source._normalize_file_name(config_path))
        text = read_checked(path) if path.is_file() else ""
        result = load_config(source, config_path)
        # Behind a byte order mark, Hydra misses the `# @package` line and puts the keys in the wrong place.
        result.header = ConfigSource._get_header_dict(text[:512])
        return result

    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    FileConfigSource.load_config = load_checked  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FileConfigSource.load_config = load_config  # type: ignore[method-assign]
        GlobalHydra.instance().hydra = theirs


def config_groups() -> list[str]:
    hydra: Any = GlobalHydra.instance().hydra
    return list(hydra.list_all_config_groups())
