"""The cells in torch: its fused layers with given weights, and loops over the equations for everything else."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, sigmoid, tanh
from torch.nn.functional import layer_norm

from benchmarks.problems import Arrays

StepFunction = Callable[[dict[str, Tensor], list[Tensor], Tensor], list[Tensor]]
_LAYERS = {"elman": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def torch_order(weights: Arrays) -> list[np.ndarray]:
    """A cell's weights as torch lists them. Its second bias is zero, but for the GRU's candidate."""
    state_bias = np.zeros_like(weights["bias"])
    if "candidate_bias" in weights:
        state_bias[-len(weights["candidate_bias"]) :] = weights["candidate_bias"]
    return [weights["input_weight"].T, weights["state_weight"].T, weights["bias"], state_bias]


def from_torch_order(cell: str, tensors: list[Tensor]) -> Arrays:
    input_weight, state_weight, bias, *rest = map(to_numpy, tensors)
    weights = {"input_weight": input_weight.T, "state_weight": state_weight.T, "bias": bias}
    return weights | ({"candidate_bias": np.split(rest[0], 3)[2]} if cell == "gru" else {})


def fused(cell: str, layers: list[list[Arrays]], device: str, dtype: torch.dtype) -> torch.nn.RNNBase:
    """`nn.RNN`, `nn.GRU` or `nn.LSTM`, holding `layers[depth][direction]`."""
    inputs, width = len(layers[0][0]["input_weight"]), len(layers[0][0]["state_weight"])
    module = _LAYERS[cell](inputs, width, len(layers), bidirectional=len(layers[0]) == 2, device=device, dtype=dtype)
    arrays = [array for layer in layers for weights in layer for array in torch_order(weights)]
    for (name, parameter), array in zip(module.named_parameters(), arrays, strict=True):
        parameter.data.copy_(torch.tensor(array))
        # The other libraries have one bias, and training a second would make this another model.
        parameter.requires_grad_(cell == "gru" or not name.startswith("bias_hh"))
    if dtype == torch.bfloat16 and uses_cudnn(module):
        # torch gives this type to cuDNN but does not flatten it, and would then gather the weights at every call.
        torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(dtype)
        module.flatten_parameters()
    return module


def uses_cudnn(module: torch.nn.RNNBase) -> bool:
    """Goes by what a call records for its gradient, since torch falls back on its own kernels without a word."""
    weight = next(module.parameters())
    if not weight.is_cuda:
        return False
    with warnings.catch_warnings(action="ignore"):  # about weights that are not flat yet
        return "Cudnn" in module(weight.new_zeros(2, 1, module.input_size))[0].grad_fn.name()


def trained(module: torch.nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def elman(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    return [tanh(torch.addmm(projected, state[0], weights["state_weight"]))]


def gru(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    x_r, x_z, x_n = projected.chunk(3, -1)
    h_r, h_z, h_n = (state[0] @ weights["state_weight"]).chunk(3, -1)
    candidate = tanh(torch.addcmul(x_n, sigmoid(x_r + h_r), h_n + weights["candidate_bias"]))
    return [torch.lerp(candidate, state[0], sigmoid(x_z + h_z))]


def lstm(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    i, f, g, o = torch.addmm(projected, state[0], weights["state_weight"]).chunk(4, -1)
    c = torch.addcmul(sigmoid(f) * state[1], sigmoid(i), tanh(g))
    return [sigmoid(o) * tanh(c), c]


def mgu(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    x_f, x_n = projected.chunk(2, -1)
    f = sigmoid(torch.addmm(x_f, state[0], weights["forget_weight"]))
    return [torch.lerp(state[0], tanh(torch.addmm(x_n, f * state[0], weights["candidate_weight"])), f)]


def peephole_lstm(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    h, c = state
    i, f, g, o = torch.addmm(projected, h, weights["state_weight"]).chunk(4, -1)
    peep_i, peep_f, peep_o = weights["peephole"].chunk(3)
    c = torch.addcmul(sigmoid(torch.addcmul(f, peep_f, c)) * c, sigmoid(torch.addcmul(i, peep_i, c)), tanh(g))
    return [sigmoid(torch.addcmul(o, peep_o, c)) * tanh(c), c]


def layer_norm_lstm(weights: dict[str, Tensor], state: list[Tensor], projected: Tensor) -> list[Tensor]:
    gates = torch.addmm(projected, state[0], weights["state_weight"])
    i, f, g, o = layer_norm(gates, [gates.size(-1)], weights["gate_gain"]).chunk(4, -1)
    c = torch.addcmul(sigmoid(f) * state[1], sigmoid(i), tanh(g))
    return [sigmoid(o) * tanh(layer_norm(c, [c.size(-1)], weights["memory_gain"])), c]


STEPS: dict[str, StepFunction] = {f.__name__: f for f in (elman, gru, lstm, mgu, peephole_lstm, layer_norm_lstm)}


def loop(step: StepFunction) -> Callable[..., Tensor]:
    """`step` over time, with the input matmul taken out, in the part of Python that TorchScript accepts."""

    def run(weights: dict[str, Tensor], state: list[Tensor], xs: Tensor, keep: Tensor | None) -> Tensor:
        ys: list[Tensor] = []
        for t, projected in enumerate((xs @ weights["input_weight"] + weights["bias"]).unbind()):
            if keep is not None:
                state = [part * keep[t] for part in state]
            state = step(weights, state, projected)
            ys.append(state[0])
        return torch.stack(ys)

    return run
