"""A classifier as a submodule of something else, such as a LightningModule.

A module is not told when it is assigned to another, so a hook on all assignments tells it.
"""

import functools

from torch import nn

_NESTED = "_is_nested"


def is_nested(classifier: nn.Module) -> bool:
    return _NESTED in vars(classifier)


@functools.cache
def watch_assignments_of(kind: type[nn.Module]) -> None:
    """From now on, mark each classifier of that `kind` that is assigned, and refuse one within its own model.

    Each would then hold the other, and `train`, `to` and `state_dict` would never end.
    """
    containers = (kind, nn.ModuleDict, nn.ModuleList, nn.Sequential)

    def check(owner: nn.Module, name: str, part: nn.Module | None) -> None:
        if part is None or not (isinstance(part, containers) or isinstance(owner, kind)):
            return
        within = list(part.modules())
        if any(one is owner for one in within) and any(isinstance(one, kind) for one in within):
            raise ValueError(
                f"{type(owner).__name__}.{name} would make a {kind.__name__} part of its own model. Wrap the "
                f"network inside it, as in {kind.__name__}(self.network, …), or keep the classifier outside"
            )
        if isinstance(part, kind):
            vars(part)[_NESTED] = True

    nn.modules.module.register_module_module_registration_hook(check)
