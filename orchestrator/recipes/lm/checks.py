"""The launcher's check of an `lm` XP: its config keys and its text files. It needs no torch."""

import functools
import os
from pathlib import Path
from typing import Any

from ...config.layout import Parallel
from ...config.settings import Dataset
from ...errors import noting
from ...experiment import schema
from ...project.paths import data_path
from ...project.project import Project
from ...util.datafiles import find_files
from .corpus import Corpus, require_windows, spans_of
from .options import Options, Shape, Sources


@functools.lru_cache(maxsize=256)
def _require_matches(pattern: Path, key: str) -> None:
    """Refuse a glob pattern without matches. The XPs of a grid mostly share their patterns."""
    find_files(pattern, key, Path.is_file, "text")


def _open_corpora(
    sources: Sources, project: Project, thorough: bool
) -> tuple[dict[str, Corpus], list[str]]:
    """Return each split's text, which is empty unless `thorough`, and the paths' problems."""
    corpora = {}
    problems: list[str] = []
    for split, names in sources.by_split().items():
        key = f"datasource.{split}"
        parts: list[Any] = []
        for name in names:
            path = data_path(name, project.root, project.profile.paths)
            with noting(problems):
                if thorough:
                    parts += Corpus.of_files([path], key).parts
                elif path.is_relative_to(project.root) and not os.path.exists(path):
                    _require_matches(path, key)
        corpora[split] = Corpus(parts)
    return corpora, problems


def check_lm(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    """Return the problems of an XP's settings and text files.

    Unless `thorough`, it opens no file and skips paths outside the project, which may exist on the
    compute nodes alone.
    """
    options, problems = schema.load_leniently(Options, values.get("solver"), "solver.")
    shape, shape_problems = schema.load_leniently(Shape, values.get("model"), "model.")
    sources, data_problems = schema.load_leniently(Sources, values.get("datasource"), "datasource.")
    layout, _ = schema.load_leniently(Parallel, values.get("parallel"))
    problems += shape_problems or shape.problems() + shape.layout_problems(layout)
    problems += data_problems
    if options.random_tokens:
        return problems
    corpora, path_problems = _open_corpora(sources, project, thorough)
    problems += path_problems
    if thorough and not (shape_problems or data_problems or path_problems):
        dataset, _ = schema.load_leniently(Dataset, values.get("dataset"))
        for split, span in spans_of(corpora, shape.context, options.held_out).items():
            with noting(problems):
                require_windows(split, span, shape.context, dataset)
    return problems
