"""Paths in reports and patterns are those of the compiled model's `named_modules()`, however the code gets there."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import remat
from tests.support import mlp, recomputed_ops


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = mlp(2)

    def forward(self, x):
        return self.blocks(x).sin()


class Model(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.body, self.route, self.shortcuts = Body(), route, []
        self.shortcuts.append(self.body)

    def forward(self, x):
        return self.route(self, x).sum()


@torch.compiler.disable(recursive=False)
def untraced_caller(model, x):
    return model.body(x)


@torch.compiler.disable(recursive=False)
def untraced_caller_of_forward(model, x):
    return model.body.forward(x)


ROUTES = {
    "plain": lambda model, x: model.body(x),
    "an alias": lambda model, x: model.shortcuts[0](x),
    "a graph break": untraced_caller,
    "a graph break, and no __call__": untraced_caller_of_forward,
}


@pytest.mark.filterwarnings("error:.*matches no op")
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("route", ROUTES)
def test_a_path_from_named_modules_matches_and_is_reported(route, in_place):
    model = get_peft_model(Model(ROUTES[route]), LoraConfig(target_modules=["blocks.0.0", "blocks.1.0"]))
    names = dict(model.named_modules())
    path = next(name for name in names if name.endswith("blocks.1"))
    settings = {"backend": "remat", "options": {"compiler": "eager", "budget": "1GiB", "recompute": path}}
    run = model.compile(**settings) or model if in_place else torch.compile(model, **settings)
    run(torch.randn(8, 32)).backward()
    reported = {op.module for graph in remat.report().graphs for op in graph.graph.ops}
    assert f"{path}.0.lora_A.default" in reported and reported <= names.keys()
    assert recomputed_ops().count("aten.tanh") == 1
