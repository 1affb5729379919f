"""Which of a model's parameters train and which modules stay in eval mode, as the user's code changes that."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def _in_eval_by_loading(model: nn.Module) -> set[str]:
    """The modules that are in eval mode only because `from_pretrained` returns models so, and that are to train."""
    names = set()
    for path, module in model.named_modules():
        is_loaded = not module.training and hasattr(module, "save_pretrained")
        if is_loaded and any(parameter.requires_grad for parameter in module.parameters()):
            names |= {name for name, _ in module.named_modules(prefix=path)}
    return names


class Layers:
    """A checkpoint holds the changes since the model was built, since the hook that made them won't run again."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters = dict(model.named_parameters())
        self._trained = self._trained_as_built = self._requires_grad()
        self._by_loading = _in_eval_by_loading(model)
        self._in_eval: set[str] = set()
        self._note_modes()
        self._in_eval_as_built = set(self._in_eval)

    def _requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters.values()]

    def _note_modes(self) -> None:
        """A whole model in eval mode says nothing of its parts: it was loaded so, or a hook has just measured it."""
        if self._model.training:
            modules = self._model.named_modules()
            self._in_eval = {
                name
                for name, module in modules
                if not (module.training or name in self._by_loading)
            }

    def set_training(self) -> None:
        """`model.train()`, but what the user has put in eval mode stays there."""
        self._note_modes()
        self._by_loading = set()
        self._model.train()
        for name, module in self._model.named_modules():
            if name in self._in_eval:
                module.training = False

    def has_changed(self) -> bool:
        """Whether a parameter was frozen or unfrozen since this was last asked."""
        before, self._trained = self._trained, self._requires_grad()
        return before != self._trained

    def unfrozen(self) -> dict[str, nn.Parameter]:
        """The parameters that were frozen as built, and now need a gradient."""
        flags = zip(self._parameters.items(), self._trained_as_built, strict=True)
        return {
            name: parameter
            for (name, parameter), trained in flags
            if parameter.requires_grad and not trained
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        self._note_modes()
        flags = zip(self._parameters, self._requires_grad(), self._trained_as_built, strict=True)
        return {
            "requires_grad": {name: now for name, now, built in flags if now != built},
            "training": {
                name: name not in self._in_eval
                for name in sorted(self._in_eval ^ self._in_eval_as_built)
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
        for name, module in self._model.named_modules():
            if name in state["training"]:
                module.training = state["training"][name]
                self._by_loading.discard(name)
                self._in_eval = (
                    self._in_eval - {name} if module.training else self._in_eval | {name}
                )
