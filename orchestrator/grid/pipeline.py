"""What a grid's file leaves behind: its XPs as far as they can be signed, and the rest as data."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.edges import XP_PATH, map_texts
from ..project.privacy import Privacy
from ..project.project import Project
from ..scheduling.expand import Declared, check_input_keys, each_once, expand_each
from ..scheduling.membership import XPKey
from ..scheduling.wanted import WantedXP
from ..secrets.audience import NOBODY, Audience
from ..snapshot.parents import parent_of_main
from ..states.names import name_of
from ..text import masked, shorten
from .deciding import Decider
from .handles import HANDLE
from .launcher import Launcher
from .signing import Signer

MAX_NAMED = 8


@dataclass
class Deferred:
    """A declaration that depends on a decision, with the way that tables show it until then."""

    declared: Declared
    delta: list[list[Any]]
    overrides: list[str]


Step = XPKey | Deferred | Decider


@dataclass
class Pipeline:
    """A grid's declarations, from which `unfold` goes on without the grid's file."""

    steps: list[Step] = field(default_factory=list)
    """In the order of the table. Empty if the grid leaves nothing to decide."""
    keys: dict[str, XPKey] = field(default_factory=dict)
    """The XP of each handle that depends on no decision."""
    flags: dict[str, Any] = field(default_factory=dict)
    signed: dict[str, XPKey] = field(default_factory=dict)
    """The XPs that the last `unfold` gave, by a digest of their declarations."""
    audience: Audience = NOBODY
    """Who may read the records of its decisions."""
    previews: list[WantedXP] = field(default_factory=list)
    """The deferred XPs, composed with their handles in place of signatures. Not stored."""

    @property
    def has_decisions(self) -> bool:
        return bool(self.steps)

    def dump(self) -> bytes:
        import cloudpickle  # It keeps a function of the grid's file, or of a notebook.

        return cloudpickle.dumps(replace(self, previews=[]))

    @staticmethod
    def load(data: bytes) -> "Pipeline":
        """Read what `dump` gave. That runs code, so it must be the caller's own."""
        return pickle.loads(data)


def sign(
    project: Project, launcher: Launcher, flags: Mapping[str, Any], accepts_drift: bool = False
) -> tuple[Pipeline, list[WantedXP]]:
    """Compose what a grid has declared, and return it with the XPs that depend on no decision.

    Raises:
        UsageError: If any declaration is wrong, deferred or not, or some wait in a circle.
    """
    declared, signer = launcher.declared, Signer(project, flags, accepts_drift)
    by_index = _compose_levels(signer, declared)
    wanted_xps = each_once([by_index[index] for index in sorted(by_index)])
    indices = [index for index in range(len(declared)) if index not in by_index]
    deferred = [signer.filled_in(declared[index]) for index in indices]
    previews = expand_each(project, deferred, flags) if deferred else []
    check_input_keys(project, [*wanted_xps, *previews])
    deciders = [decider for _, decider in launcher.deciders]
    if any(declaration.after for declaration in declared):
        by_index.update(zip(indices, previews, strict=True))
        in_order = [by_index[index] for index in range(len(declared))]
        _refuse_circles(project, declared, in_order, deciders)
        _refuse_twofold(wanted_xps, previews)
    if not deciders:
        return Pipeline(keys=signer.keys), wanted_xps

    labels = {decider.handle: decider.label for decider in deciders if decider.handle}
    steps: list[Step] = [by_index[index].key for index in range(len(declared))]
    for index, declaration, preview in zip(indices, deferred, previews, strict=True):
        steps[index] = _defer(declaration, preview, labels)
    steps = _with_deciders(steps, declared, launcher.deciders)
    audience = Privacy(project, []).audience([preview.composed.overrides for preview in previews])
    pipeline = Pipeline(steps, signer.keys, dict(flags), audience=audience, previews=previews)
    return pipeline, wanted_xps


def _compose_levels(signer: Signer, declared: Sequence[Declared]) -> dict[int, WantedXP]:
    """Return the XP of each declaration that depends on no decision, by the declaration's index."""
    by_index: dict[int, WantedXP] = {}
    by_key: dict[XPKey, WantedXP] = {}
    for level in signer.levels(declared):
        wanted_xps = signer.compose([declared[index] for index in level])
        for index, wanted in zip(level, wanted_xps, strict=True):
            by_index[index] = first = by_key.setdefault(wanted.key, wanted)
            if first is not wanted:
                first.wait_for(wanted.after)
    return by_index


def _defer(declaration: Declared, preview: WantedXP, labels: Mapping[str, str]) -> Deferred:
    def labelled(text: str) -> str:
        return HANDLE.sub(lambda match: f"<{labels.get(match[0], 'parent')}>", text)

    # Composing has put references in place of secrets.
    overrides, delta = preview.composed.overrides, preview.composed.delta
    declared = replace(declaration, overrides=overrides)
    return Deferred(declared, map_texts(delta, labelled), map_texts(overrides, labelled))


def _with_deciders(
    steps: Sequence[Step], declared: Sequence[Declared], deciders: Sequence[tuple[int, Decider]]
) -> list[Step]:
    """Put each decider where it was declared, but one without a handle right after its inputs."""
    places: list[tuple[tuple[int, int, int], Step]] = [
        ((index, 1, 0), step) for index, step in enumerate(steps)
    ]
    known: dict[str, tuple[int, int, int]] = {}
    for declaration, (place, _) in zip(declared, places, strict=True):
        known.setdefault(declaration.handle, place)
    for number, (position, decider) in enumerate(deciders):
        place = (position, 0, number)
        if decider.handle:
            known[decider.handle] = place
        elif decider.inputs:
            place = max(known[handle] for handle in decider.inputs)
        places.append((place, decider))
    return [step for _, step in sorted(places, key=lambda pair: pair[0])]


def _named_by_hand(project: Project, wanted: WantedXP) -> Iterator[XPKey]:
    """Yield the parents that an XP names by their signatures, and not by handles."""
    for sig in XP_PATH.findall(" ".join(wanted.composed.overrides)):
        yield sig, TRAIN
    if named := parent_of_main(wanted.composed.config, project.store):
        yield named[1].sig, TRAIN


def _refuse_circles(
    project: Project,
    declared: Sequence[Declared],
    wanted_xps: Sequence[WantedXP],
    deciders: Sequence[Decider],
) -> None:
    """Raise if XPs would wait for each other, which takes an XP that is declared twice."""
    nodes: dict[str | None, object] = {decider.handle: decider.handle for decider in deciders}
    names: dict[object, str] = {decider.handle: decider.label for decider in deciders}
    for declaration, wanted in zip(declared, wanted_xps, strict=True):
        nodes[declaration.handle] = wanted.key
    graph: dict[object, list[object]] = defaultdict(list)
    for declaration, wanted in zip(declared, wanted_xps, strict=True):
        graph[wanted.key] += [nodes[handle] for handle in declaration.after]
        graph[wanted.key] += _named_by_hand(project, wanted)
    for decider in deciders:
        graph[decider.handle] += [nodes[handle] for handle in decider.inputs]
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        names |= {wanted.key: _describe(wanted) for wanted in wanted_xps}
        circle = [names[node] for node in reversed(error.args[1])]
        if len(circle) > MAX_NAMED:
            circle[MAX_NAMED - 1 : -1] = [f"{len(circle) - MAX_NAMED:,} more"]
        raise UsageError(
            f"The grid's XPs wait in a circle: {circle[0]} waits for "
            f"{', which waits for '.join(circle[1:])}. Declarations with one signature are one "
            "XP, and neither `after` nor an excluded key changes a signature. Take the edge out, "
            "or tell the declarations apart with a label."
        ) from None


def _refuse_twofold(wanted_xps: Sequence[WantedXP], previews: Sequence[WantedXP]) -> None:
    """Raise if an XP that is to wait for a decision would start without it."""
    keys = {wanted.key for wanted in wanted_xps}
    for preview in previews:
        if preview.key in keys:
            raise UsageError(
                f"{_describe(preview)} is declared twice: once to wait for a decision, and once "
                "not. Drop one, or tell them apart with a label."
            )


def _describe(wanted: WantedXP) -> str:
    name = HANDLE.sub("<handle>", name_of(wanted.composed.delta)) or "the defaults"
    return f"XP {wanted.sig} ({shorten(masked(name), 60)})"
