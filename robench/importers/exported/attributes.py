"""Memory that a module keeps in itself: the buffers and attributes that change when it is called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


class Slot(NamedTuple):
    """An attribute of one of a module's parts."""

    part: str
    name: str

    def get(self, module: nn.Module) -> Any:
        return getattr(_parts(module)[self.part], self.name, None)

    def set(self, module: nn.Module, value: Any) -> None:
        owner = _parts(module)[self.part]
        if isinstance(owner, torch.jit.ScriptModule):
            owner._c.setattr(self.name, value)
        else:
            (owner._buffers if self.name in owner._buffers else vars(owner))[self.name] = value


def _parts(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_modules())


def _names(part: Any) -> list[str]:
    if isinstance(part, torch.jit.ScriptModule):
        kind: Any = torch._C.ConcreteModuleType.from_jit_type(part._c._type())
        attributes = kind.get_attributes()
        return sorted(name for name, (_, is_parameter) in attributes.items() if not is_parameter)
    return [*part._buffers, *vars(part)]


def values(module: nn.Module) -> dict[Slot, Any]:
    """A copy of each attribute that could be memory."""
    found = {}
    for path, part in _parts(module).items():
        for name in _names(part):
            if name not in _TORCHS_OWN:
                value = getattr(part, name, None)
                if all(
                    isinstance(leaf, Tensor | int | float | None) or hasattr(leaf, "shape")
                    for leaf in tree_leaves(value)
                ):
                    found[Slot(path, name)] = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)
    return found


def _same(one: Any, other: Any) -> bool:
    ours, theirs = tree_leaves(one), tree_leaves(other)
    return len(ours) == len(theirs) and all(map(_same_leaf, ours, theirs))


def _same_leaf(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return one is other
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def changed_by(call: Callable[[], object], module: nn.Module) -> dict[Slot, Any]:
    """The attributes of `module` that `call` changes, with their values after it."""
    before = values(module)
    call()
    return {slot: value for slot, value in values(module).items() if not _same(before.get(slot), value)}
