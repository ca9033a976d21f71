"""From a torch module to the chain of layers that the engine bounds.

Anything that is not recognised exactly is refused: a guess here would make a certificate unsound.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robench.bounds import tracing
from robench.bounds.activations import Clamp, Elu, LeakyRelu, Relu, Tanh
from robench.bounds.gates import has_hooks
from robench.bounds.layers import Affine, Convolution, Dense, Flatten, Layer, PerChannel, Placement
from robench.bounds.normalisation import DivideByRms, SubtractMean
from robench.bounds.smooth_relus import Gelu, Silu, Softplus, TanhGelu
from robench.errors import UnsupportedNetworkError
from robench.nn import convolution
from robench.nn.networks import Dueling, Normalise


def to_layers(module: nn.Module, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> list[Layer]:
    """The layers of `module`, which share its weights' gradients. `device` is by default that of the weights."""
    layers: list[Layer] = []
    for layer in _lower(module, Placement(dtype, device or device_of(module))):
        match layers[-1:], layer:
            case [Dense() as last], SubtractMean(shape=[width]) if width == len(last.weight):
                layers[-1] = Dense(last.weight - last.weight.mean(0), last.bias - last.bias.mean())  # tighter as one
            case _:
                layers.append(layer)
    return layers


def device_of(module: nn.Module) -> torch.device:
    """Where the module's weights are; the CPU if it has none."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def check_traced(module: nn.Module, layers: Sequence[Layer], points: Tensor) -> None:
    """Refuse `layers` that differ from `module` at `points`: tracing may take another branch than tensors do."""
    if all(map(_is_known_layer, module.modules())):
        return
    with torch.no_grad():
        dtype = next((weight.dtype for weight in module.parameters()), torch.float32)
        expected = module(points.to(dtype, copy=True)).to(points)
        outputs = points.to(dtype).to(points)
        box = outputs, outputs
        for layer in layers:
            box = layer.interval(*box)
    tolerance = 1e-4 * float(expected.abs().max()) + 1e-6
    if expected.shape != box[0].shape or not torch.allclose(box[0], expected, rtol=1e-3, atol=tolerance):
        raise UnsupportedNetworkError(f"{type(module).__name__}.forward computes more than tracing shows")


def _lower(module: nn.Module, placement: Placement) -> list[Layer]:
    if has_hooks(module):
        raise UnsupportedNetworkError(f"{type(module).__name__} has a hook that may change what it computes")
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in _lower(child, placement)]
    if _is_known_layer(module):
        return _known_layer(module, placement)
    return tracing.follow_forward(module, placement, lambda child: _lower(child, placement))


def _is_known_layer(module: nn.Module) -> bool:
    kind = type(module)
    return kind in (Normalise, Dueling, convolution.Convolution) or kind.__module__.startswith("torch.nn")


def _known_layer(module: Any, placement: Placement) -> list[Layer]:
    kind, tensor = type(module), placement.tensor
    if kind is nn.Linear or (kind in (nn.Conv2d, convolution.Convolution) and _is_plain_convolution(module)):
        weight = tensor(module.weight)
        bias = weight.new_zeros(len(weight)) if module.bias is None else tensor(module.bias)
        return [Dense(weight, bias) if kind is nn.Linear else Convolution(weight, bias, module.stride, module.padding)]
    if kind is Dueling:
        weight, bias = module.head(placement.dtype)
        return [*_lower(module.hidden, placement), Relu(), Dense(tensor(weight), tensor(bias))]
    if kind is Normalise:
        return [Affine(tensor(module.mean), 1 / tensor(module.std))]
    if kind is nn.LayerNorm and module.eps > 0:
        shape = tuple(module.normalized_shape)
        return [SubtractMean(shape), DivideByRms(shape, module.eps), *_gain_and_bias(module, shape, placement)]
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and not uses_batch_statistics(module):
        shape = (module.num_features,) if kind is nn.BatchNorm1d else (module.num_features, 1, 1)
        mean, variance = tensor(module.running_mean).reshape(shape), tensor(module.running_var).reshape(shape)
        return [PerChannel(mean, (variance + module.eps).rsqrt()), *_gain_and_bias(module, shape, placement)]
    if kind is nn.Sigmoid:
        return [placement.affine(0, 0.5), Tanh(), placement.affine(-1, 0.5)]
    if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return [Flatten()]
    if kind is nn.Identity or (kind is nn.Dropout and not module.training):
        return []
    if activation := _activation(module):
        return [activation]
    raise UnsupportedNetworkError(f"the bound engine does not handle the layer {' '.join(repr(module).split()):.80}")


def _activation(module: Any) -> Layer | None:
    kind = type(module)
    if kind is nn.ReLU:
        return Relu()
    if kind is nn.Tanh:
        return Tanh()
    if kind in (nn.Hardtanh, nn.ReLU6):
        return Clamp(module.min_val, module.max_val)
    if kind is nn.LeakyReLU and module.negative_slope >= 0:
        return LeakyRelu(module.negative_slope)
    if kind is nn.ELU and module.alpha > 0:
        return Elu(module.alpha)
    if kind is nn.SiLU:
        return Silu()
    if kind is nn.GELU:
        return TanhGelu() if module.approximate == "tanh" else Gelu()
    if kind is nn.Softplus and module.beta > 0:
        return Softplus(module.beta, module.threshold)
    return None


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether this is a BatchNorm that is not frozen, so that a row's output depends on the other rows."""
    is_batch_norm = isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
    return is_batch_norm and (module.training or module.running_mean is None)


def _gain_and_bias(module: Any, shape: tuple[int, ...], placement: Placement) -> list[Layer]:
    """The learnt part of a normalisation. A gain may be zero, so the two cannot be one `Affine`."""
    layers: list[Layer] = []
    if module.weight is not None:
        layers.append(placement.affine(0, module.weight.reshape(shape)))
    if module.bias is not None:
        layers.append(placement.affine(-module.bias.reshape(shape), 1))
    return layers


def _is_plain_convolution(conv: nn.Conv2d) -> bool:
    return (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros") and not isinstance(conv.padding, str)
