"""Saves what a forward may change besides its results, so that a second run can leave no trace of the first."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn

CONTAINERS = (list, dict, set)
LARGEST_COUNTER = 2**20  # A buffer of integers with more bytes than this is a packed weight or a mask.


class ModuleState:
    """Holds the attributes and the buffers of a module and its children, and the generators of Python and NumPy."""

    def __init__(self, module: nn.Module, with_torchs_generators: bool = False) -> None:
        attributes = [vars(child) for child in module.modules()]
        containers: list[Any] = [value for found in attributes for value in found.values() if type(value) in CONTAINERS]
        self._contents = [(container, container.copy()) for container in (*attributes, *containers)]
        plain = (b for b in module.buffers() if type(b) is torch.Tensor and b.layout is torch.strided and not b.is_meta)
        self._buffers = [(b, b.detach().clone()) for b in plain if b.is_floating_point() or b.nbytes <= LARGEST_COUNTER]
        self._generators = random.getstate(), np.random.get_state()
        gpus = {p.device for p in module.parameters() if p.is_cuda} if with_torchs_generators else ()
        self._cpu_generator = torch.get_rng_state() if with_torchs_generators else None
        self._gpu_generators = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def drop_unchanged_buffers(self) -> None:
        """Drop the copies of the buffers that still have the same values.

        Versions would not tell, since batch norm and `.data` write to a buffer without giving it a new version.
        """
        self._buffers = [(buffer, copy) for buffer, copy in self._buffers if not torch.equal(buffer, copy)]

    def restore(self) -> None:
        for container, contents in self._contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for buffer, copy in self._buffers:
            if buffer.shape == copy.shape:
                buffer.data.copy_(copy)
            else:
                buffer.data = copy.clone()
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        if self._cpu_generator is not None:
            torch.set_rng_state(self._cpu_generator)
        for gpu, state in self._gpu_generators.items():
            torch.cuda.set_rng_state(state, gpu)
