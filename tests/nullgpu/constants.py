"""Inductor folds constants by running ops of one element on the card. Here the CPU works out their values.

They would all be 0 otherwise, and a mask of zeros and minus infinity would be compiled as another graph.
"""

import torch
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map


def _on_the_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return torch.device("cpu") if isinstance(value, torch.device) else value


class _WithValues(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_cuda and result.numel() == 1 and not op.is_view:
            args, kwargs = tree_map(_on_the_cpu, (args, kwargs or {}))
            result.copy_(op(*args, **kwargs))
        return result


def install():
    deduce = UniformValueConstantFolder._deduce_value

    def deduce_with_values(self, node):
        with _WithValues():
            return deduce(self, node)

    UniformValueConstantFolder._deduce_value = deduce_with_values
