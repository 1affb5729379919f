"""Which parameters train and which modules stay in eval mode, as the user's code changes that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards each module back in its own."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _in_eval_by_loading(model: nn.Module) -> set[str]:
    """The modules that are to train, and are in eval mode only as `from_pretrained` left them."""
    names = set()
    for path, module in model.named_modules():
        is_loaded = not module.training and hasattr(module, "save_pretrained")
        if is_loaded and any(parameter.requires_grad for parameter in module.parameters()):
            names |= {name for name, _ in module.named_modules(prefix=path)}
    return names


class Layers:
    """Tracks what is frozen and what is in eval mode.

    A checkpoint holds the changes since the model was built, as their hook won't run again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters = dict(model.named_parameters())
        self._trained = self._trained_as_built = self._requires_grad()
        self._in_eval_by_loading = _in_eval_by_loading(model)
        self._in_eval: set[str] = set()
        self._note_modes()
        self._in_eval_as_built = set(self._in_eval)

    def _requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters.values()]

    def _note_modes(self) -> None:
        """Note what the user has put in eval mode. A whole model in eval mode tells nothing."""
        if self._model.training:
            in_eval = {name for name, module in self._model.named_modules() if not module.training}
            self._in_eval = in_eval - self._in_eval_by_loading

    def set_training(self) -> None:
        """`model.train()`, but what the user has put in eval mode stays there."""
        self._note_modes()
        self._in_eval_by_loading = set()
        self._model.train()
        for name, module in self._model.named_modules():
            if name in self._in_eval:
                module.training = False

    def has_changed(self) -> bool:
        """Whether a parameter was frozen or unfrozen since this was last asked."""
        before, self._trained = self._trained, self._requires_grad()
        return before != self._trained

    def _changed_since_built(self) -> dict[str, nn.Parameter]:
        pairs = zip(self._parameters.items(), self._trained_as_built, strict=True)
        return {name: value for (name, value), trained in pairs if value.requires_grad != trained}

    def unfrozen(self) -> dict[str, nn.Parameter]:
        """The parameters that were built frozen, and have been unfrozen since."""
        changed = self._changed_since_built().items()
        return {name: parameter for name, parameter in changed if parameter.requires_grad}

    def state_dict(self) -> dict[str, dict[str, bool]]:
        self._note_modes()
        parameters = self._changed_since_built().items()
        modules = sorted(self._in_eval ^ self._in_eval_as_built)
        return {
            "requires_grad": {name: parameter.requires_grad for name, parameter in parameters},
            "training": {name: name not in self._in_eval for name in modules},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
        for name, module in self._model.named_modules():
            if name not in state["training"]:
                continue
            module.training = state["training"][name]
            self._in_eval_by_loading.discard(name)
            if module.training:
                self._in_eval.discard(name)
            else:
                self._in_eval.add(name)
