"""Compares a model's results with and without recomputation."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from remat.adapter import dynamo
from remat.adapter.autograd import leaves_under
from remat.adapter.isolation import compiling_aside, named_leaves, tree_map_only
from remat.adapter.ops import tree_leaves
from remat.api import report as latest_report
from remat.api.blocks.forwards import replacers_in
from remat.api.measure import cuda_devices
from remat.backend import Compilation
from remat.errors import RematError
from remat.options import Options, parse_options
from remat.reporting import latest
from remat.reporting.report import Report
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph

Results = dict[str, Tensor]

EVERYTHING = "*"
NOTHING_RECOMPUTED = {"budget": 2**60, "keep": EVERYTHING, "recompute": None, "offload": None}
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-9}  # The coarsest comes first.
GRADIENT = "the gradient of "
# A gradient that is zero in theory, as that of a bias before a norm, is all rounding error. So each gradient's
# tolerance is based on at least this share of the largest element of any gradient.
SMALLEST_GRADIENT_SCALE = 0.1


def verify(model: Callable[..., Any], inputs: Any, **options: Any) -> Report:
    """Raise a `RematError` unless a step gives the same outputs, gradients and buffers with and without recomputation.

    `inputs` is a tuple, a dict or one tensor, and `options` are the backend's. Without a budget, everything that can be
    recomputed is. The model and the random generators are left as they were. The result is the report of the plan that
    was checked.
    """
    tested = {} if "budget" in options else {"budget": "min"}
    if not options.keys() & {"budget", "recompute", "offload"}:
        tested["recompute"] = EVERYTHING
    subject = _Backend(parse_options(tested | options), _State(model))
    reference = _Backend(parse_options(options | NOTHING_RECOMPUTED | {"capture": None}), subject.state)
    with latest.undisturbed():
        expected, expected_again = _two_steps(model, inputs, reference)
        latest.publish(None)
        # A first step runs on plans that hold little, and only the second on those that are chosen for it.
        found = _two_steps(model, inputs, subject)
        report = latest_report.report()
    repeatable = not _first_difference(expected_again, expected, 0.0)
    exact = subject.options.compiler == "eager" and repeatable and not subject.tiled
    tolerance = 0.0 if exact else _tolerance(report)
    if difference := _first_difference(expected_again, expected, tolerance):
        raise RematError(f"two steps from one seed disagree even with nothing recomputed: {difference}")
    for results in found:
        if difference := _first_difference(results, expected, tolerance):
            raise RematError(
                f"recomputation changes the result: {difference} If `pure` names an op that has state or draws random "
                "numbers, leave that out. Otherwise this is a bug in remat, which `keep` can work around."
            )
    return report


class _State:
    """The parameters and buffers that a step may change, with their first values."""

    def __init__(self, model: Callable[..., Any]) -> None:
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        modules = list(owner.named_modules()) if isinstance(owner, nn.Module) else []
        self.replacers = replacers_in(module for _, module in modules)
        self.known: dict[int, tuple[str, Tensor, Tensor]] = {}
        self.slots: list[tuple[str, nn.Module, str, Tensor]] = []
        for prefix, module in modules:
            path = f"{prefix}.".replace("_orig_mod.", "").lstrip(".")
            for name, parameter in module.named_parameters(recurse=False):
                self.remember(path + name, parameter)
            for name, buffer in module.named_buffers(recurse=False):
                self.remember(path + name, buffer)
                self.slots.append((path + name, module, name, buffer))

    def remember(self, name: str, tensor: Tensor) -> None:
        if id(tensor) not in self.known:
            self.known[id(tensor)] = name, tensor, _copy(tensor)

    def name_of(self, tensor: Tensor) -> str | None:
        return self.known[id(tensor)][0] if id(tensor) in self.known else None

    def restore(self) -> Results:
        """Put the first values back, and return the new values of the tensors that had changed."""
        changed: Results = {}
        for name, tensor, first in self.known.values():
            if not _agrees(current := _copy(tensor), first, 0.0).all():
                changed[_unique(name, changed)] = current
                tensor.data.copy_(first)
        for name, module, attribute, buffer in self.slots:
            if (replacement := getattr(module, attribute)) is not buffer:
                changed[name] = _copy(replacement)
                setattr(module, attribute, buffer)
        return changed


class _VerifyingCoordinator(Coordinator):
    def unmet_overrides(self, graphs: list[CompiledGraph]) -> list[str]:
        """Leave out warnings about the patterns that `verify` adds, which are expected to be overruled."""
        own = self.options.keep == (EVERYTHING,)
        return [
            m for m in super().unmet_overrides(graphs) if not own and f"pattern {EVERYTHING!r} is overruled" not in m
        ]


class _Backend:
    """remat's backend with a budget of its own. It also finds the weights of a model that is hidden in a function."""

    def __init__(self, options: Options, state: _State) -> None:
        self.options, self.state, self.coordinator = options, state, _VerifyingCoordinator(options)
        self.tiled = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        names = [_readable(node.name) for node in module.graph.find_nodes(op="placeholder")]
        with dynamo.errors_unwrapped():
            compiled = Compilation(self.coordinator, module, inputs).run()

        def run(*args: Any) -> Any:
            for name, value in zip(names, args):
                if isinstance(value, Tensor) and value.is_leaf:
                    self.state.remember(name, value)
            outputs = compiled(*args)
            step = self.coordinator.step
            self.tiled |= any(call.lowered.tiles for call in (step.calls if step else ()))
            return outputs

        return dynamo.untraced(run)


def _readable(placeholder: str) -> str:
    """Turn Dynamo's name for an input, such as `l_net_modules_0_parameters_weight_`, into `net.0.weight`."""
    return re.sub("_(modules|parameters|buffers)_", ".", re.sub("^[lg]_|_$", "", placeholder))


def _unique(name: str, results: Results) -> str:
    return _unique(name + "'", results) if name in results else name


def _two_steps(model: Callable[..., Any], inputs: Any, backend: _Backend) -> list[Results]:
    steps = []
    with compiling_aside(backend), torch.enable_grad(), ExitStack() as stack:
        for replacer in backend.state.replacers:  # This budget must not make `remat.compile` give up the blocks.
            stack.enter_context(replacer.undisturbed())
        # Lightning wraps `torch.compile`, and stores a deep copy of the backend on a module that is passed by position.
        compiled = torch.compile(model=model, backend=backend)
        for _ in range(2):
            try:
                with _generators_restored():
                    results = _step(compiled, inputs, backend.state)
            finally:
                changed = backend.state.restore()
            steps.append(results | {f"the new value of {name}": value for name, value in changed.items()})
    return steps


def _step(compiled: Callable[..., Any], inputs: Any, state: _State) -> Results:
    inputs, input_names = _fresh(inputs)
    result = compiled(**inputs) if isinstance(inputs, dict) else compiled(*inputs)
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    outputs = _tensors_in(vars(result) if _is_plain_object(result) else result, "output")
    outputs |= {"loss": loss} if isinstance(loss, Tensor) and not any(t is loss for t in outputs.values()) else {}
    results = {f"the {name}": _copy(output) for name, output in outputs.items()}
    roots = [root for root in ([loss] if isinstance(loss, Tensor) else outputs.values()) if root.requires_grad]
    if not roots:
        raise RematError(
            "there is no backward to verify: the model returned no loss, and no tensor that requires grad."
        )
    # Empty leaves are left out, since remat makes some of its own to tie a block to the backward.
    leaves = [leaf for leaf in leaves_under(roots) if leaf.numel()]
    gradients = torch.autograd.grad(roots, leaves, [_tangent(root) for root in roots], allow_unused=True)
    for index, (leaf, gradient) in enumerate(zip(leaves, gradients)):
        name = input_names.get(id(leaf)) or state.name_of(leaf) or f"leaf {index}, of shape {list(leaf.shape)}"
        results[_unique(GRADIENT + name, results)] = _copy(torch.zeros_like(leaf) if gradient is None else gradient)
    results |= {f"the new value of {name}": _copy(tensor) for name, tensor in _tensors_in(inputs, "input").items()}
    return results | {f"the state of generator {index}": state for index, state in enumerate(_generator_states())}


def _fresh(inputs: Any) -> tuple[Any, dict[int, str]]:
    """Return copies of the inputs that a step may write to, and the names of the leaves behind those copies."""
    if not isinstance(inputs, tuple | list):
        inputs = dict(inputs) if isinstance(inputs, Mapping) else (inputs,)
    copies: dict[int, Tensor] = {}
    names = {}
    for name, tensor in _tensors_in(inputs, "input").items():
        if id(tensor) not in copies:
            leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            copies[id(tensor)], names[id(leaf)] = leaf if tensor.is_leaf else leaf.clone(), name
    return tree_map_only(Tensor, lambda tensor: copies[id(tensor)], inputs), names


def _is_plain_object(result: object) -> bool:
    is_leaf = any(leaf is result for leaf in tree_leaves(result))
    return is_leaf and not isinstance(result, Tensor) and hasattr(result, "__dict__")


def _tensors_in(tree: object, prefix: str) -> Results:
    return {prefix + path: leaf for path, leaf in named_leaves(tree) if isinstance(leaf, Tensor)}


def _tangent(output: Tensor) -> Tensor:
    """Return a gradient for an output. Its numbers differ, since equal ones give zeros behind a softmax or a norm."""
    if output.ndim == 0:
        return torch.ones_like(output)
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)


def _generator_states() -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cuda_devices())]


@contextmanager
def _generators_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(cuda_devices()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, so that a model which barely fits its GPU can be verified."""
    tensor = tensor.detach().to("cpu", copy=True)
    return tensor.to_dense() if tensor.is_sparse else tensor


def _tolerance(report: Report) -> float:
    dtypes = {value.dtype for graph in report.graphs for value in graph.graph.values if value.shape}
    return next((limit for dtype, limit in TOLERANCES.items() if dtype in dtypes), TOLERANCES["float32"])


def _largest(tensor: Tensor) -> float:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.abs().nan_to_num(0, 0, 0).max().item() if inexact and tensor.numel() else 0.0


def _agrees(found: Tensor, expected: Tensor, limit: float) -> Tensor:
    same = (found == expected) | (found.isnan() & expected.isnan())
    return same | ((found - expected).abs() <= limit) if limit else same


def _first_difference(found: Results, expected: Results, tolerance: float) -> str | None:
    gradients = [tensor for name, tensor in expected.items() if name.startswith(GRADIENT)]
    gradient_scale = SMALLEST_GRADIENT_SCALE * max(map(_largest, gradients), default=0.0)
    for name in expected | found:
        if name not in found or name not in expected:
            return f"only one of the two steps has {name}."
        first, second = found[name], expected[name]
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return f"{name} is {first.dtype} {list(first.shape)}, and should be {second.dtype} {list(second.shape)}."
        limit = tolerance * max(_largest(second), gradient_scale if name.startswith(GRADIENT) else 0.0)
        if wrong := int(_agrees(first, second, limit).logical_not().sum()):
            error = (first.to(torch.cdouble) - second.to(torch.cdouble)).abs().max().item()
            return (
                f"{name} differs in {wrong} of {second.numel()} elements, by up to {error:.3g} "
                f"({f'{limit:.3g} is allowed' if limit else 'they should be equal'})."
            )
    return None
