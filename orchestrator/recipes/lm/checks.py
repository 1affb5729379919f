"""What can be known to fail without torch: the recipe's keys, and its text files."""

import functools
import os
from pathlib import Path
from typing import Any

from ...config.layout import Parallel
from ...config.settings import Dataset
from ...errors import UsageError
from ...experiment import schema
from ...project.paths import data_path
from ...project.project import Project
from ...util.datafiles import find_files
from .corpus import Corpus, require_windows, spans_of
from .options import Options, Shape, Sources


@functools.lru_cache(maxsize=256)
def _require_matches(pattern: Path, key: str) -> None:
    find_files(pattern, key, Path.is_file, "text")


def check_lm(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    """Unless `thorough`, no file is opened, and a path outside the project is let be: only the nodes may have it."""
    options, problems = schema.load_leniently(Options, values.get("solver"), "solver.")
    shape, of_shape = schema.load_leniently(Shape, values.get("model"), "model.")
    sources, of_sources = schema.load_leniently(Sources, values.get("datasource"), "datasource.")
    layout = schema.load_leniently(Parallel, values.get("parallel"))[0]
    problems += (of_shape or shape.problems() + shape.layout_problems(layout)) + of_sources
    if options.random_tokens:
        return problems
    corpora, is_readable = {}, not of_sources
    for split, given in sources.by_split().items():
        key, paths = (
            f"datasource.{split}",
            [data_path(one, project.root, project.profile.paths) for one in given],
        )
        parts: list[Any] = []
        for path in paths:
            try:
                if thorough:
                    parts += Corpus.of_files([path], key).parts
                elif path.is_relative_to(project.root) and not os.path.exists(path):
                    _require_matches(path, key)
            except UsageError as error:
                problems.append(str(error))
                is_readable = False
        corpora[split] = Corpus(parts)
    if thorough and is_readable and not of_shape:
        dataset = schema.load_leniently(Dataset, values.get("dataset"))[0]
        for split, span in spans_of(corpora, shape.context, options.held_out).items():
            try:
                require_windows(split, span, shape.context, dataset)
            except UsageError as error:
                problems.append(str(error))
    return problems
