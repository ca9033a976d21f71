"""Networks that fork and are added up again, such as a dueling head, as one chain of wider layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from robench.bounds.activations import Activation
from robench.bounds.layers import Dense, Layer
from robench.errors import UnsupportedNetworkError

Chain = tuple[Layer, ...]


@dataclass(frozen=True)
class Sum:
    """A sum of chains that each end in a linear layer. Chains that forked share the very same layers up to there."""

    terms: tuple[tuple[Chain, Dense], ...]

    @classmethod
    def of(cls, value: "Chain | Sum") -> "Sum":
        if isinstance(value, Sum):
            return value
        if not value or not isinstance(last := value[-1], Dense):
            raise UnsupportedNetworkError("branches are joined at values that no linear layer gave")
        return cls(((value[:-1], last),))

    @property
    def _weight(self) -> Tensor:
        return self.terms[0][1].weight

    @property
    def width(self) -> int:
        return len(self._weight)

    def through(self, matrix: Tensor) -> "Sum":
        """The sum, multiplied by `matrix`."""
        return Sum(tuple((chain, last.then(matrix.to(last.weight))) for chain, last in self.terms))

    def mean(self) -> "Sum":
        return self.through(self._weight.new_full((1, self.width), 1 / self.width))

    def plus(self, other: "Sum", sign: float) -> "Sum":
        """`self + sign * other`. A side of width one is added to every output of the other."""
        width = max(self.width, other.width)
        if {self.width, other.width} - {1, width}:
            raise UnsupportedNetworkError("branches of different widths are joined")
        terms: dict[tuple[int, ...], tuple[Chain, Dense]] = {}
        for side, factor in ((self, 1), (other, sign)):
            spread = torch.eye(side.width, device=self._weight.device).expand(width, -1)
            for chain, last in side.through(factor * spread).terms:
                if (key := tuple(map(id, chain))) in terms:
                    last = Dense(last.weight + terms[key][1].weight, last.bias + terms[key][1].bias)
                terms[key] = chain, last
        return Sum(tuple(terms.values()))

    def chain(self) -> Chain:
        """The branches side by side. They must have the same activations in the same order."""
        chains = [(*chain, last) for chain, last in self.terms]
        shared = 0
        while all(shared < len(chain) - 1 and chain[shared] is chains[0][shared] for chain in chains):
            shared += 1
        if len({len(chain) for chain in chains}) > 1:
            raise UnsupportedNetworkError("branches of different depths are joined")
        columns = list(zip(*(chain[shared:] for chain in chains), strict=True))
        joined = [_side_by_side(column, i == 0, i == len(columns) - 1) for i, column in enumerate(columns)]
        return (*chains[0][:shared], *joined)


def _side_by_side(layers: Sequence[Layer], first: bool, last: bool) -> Layer:
    """One layer for those of all branches at one depth. The `first` share their input, and the `last` are added."""
    dense = [layer for layer in layers if isinstance(layer, Dense)]
    if len(dense) < len(layers):
        kind = type(layers[0])
        if (
            first
            or not issubclass(kind, Activation)
            or any(type(x) is not kind or vars(x) != vars(layers[0]) for x in layers)
        ):
            raise UnsupportedNetworkError("branches with different layers are joined")
        return layers[0]
    weights, biases = [layer.weight for layer in dense], [layer.bias for layer in dense]
    if last:
        return Dense(reduce(torch.add, weights) if first else torch.cat(weights, 1), reduce(torch.add, biases))
    return Dense(torch.cat(weights) if first else torch.block_diag(*weights), torch.cat(biases))
