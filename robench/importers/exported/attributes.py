"""Memory that a module keeps in itself: the buffers and attributes that change when it is called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_Number = Tensor | np.ndarray | np.generic | int | float | None


class Slot(NamedTuple):
    """An attribute of one of a module's parts."""

    part: str
    name: str

    def get(self, module: nn.Module) -> Any:
        return getattr(dict(module.named_modules())[self.part], self.name, None)

    def set(self, module: nn.Module, value: Any) -> None:
        owner: Any = dict(module.named_modules())[self.part]
        if isinstance(owner, torch.jit.ScriptModule):
            owner._c.setattr(self.name, value)
        else:
            (owner._buffers if self.name in owner._buffers else vars(owner))[self.name] = value


def _names(part: Any) -> list[str]:
    if isinstance(part, torch.jit.ScriptModule):
        kind: Any = torch._C.ConcreteModuleType.from_jit_type(part._c._type())
        attributes = kind.get_attributes()
        return sorted(name for name, (_, is_parameter) in attributes.items() if not is_parameter)
    return [*part._buffers, *vars(part)]


def values(module: nn.Module) -> dict[Slot, Any]:
    """A copy of each attribute that could be memory."""
    found = {}
    for path, part in module.named_modules():
        for name in _names(part):
            value = None if name in _TORCHS_OWN else getattr(part, name, None)
            if all(isinstance(leaf, _Number) for leaf in tree_leaves(value)):
                found[Slot(path, name)] = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)
    return found


def _same(one: Any, other: Any) -> bool:
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, check_dtype=False)
    except (AssertionError, TypeError):
        return False
    return True


def changed_by(call: Callable[[], object], module: nn.Module) -> dict[Slot, Any]:
    """The attributes of `module` that `call` changes, with their values after it."""
    before = values(module)
    call()
    return {slot: value for slot, value in values(module).items() if not _same(before.get(slot), value)}
