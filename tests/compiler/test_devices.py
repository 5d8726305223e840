"""Devices that remat has no model of are refused."""

import pytest
import torch

import remat
from remat.compiler.hardware import profile_of


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_accelerator_is_refused_by_its_name(kind):
    with pytest.raises(remat.RematError, match=f"CPUs and on NVIDIA's GPUs, and this graph is on {kind.upper()}"):
        profile_of(torch.device(kind))
