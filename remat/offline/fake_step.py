"""Runs a training step through the backend on fake tensors, with no code generated and nothing allocated."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import aot, dynamo, fake
from remat.adapter.autograd import leaves_under
from remat.adapter.fake_cuda import cuda_rules
from remat.adapter.ops import tree_leaves
from remat.adapter.recorder import close_recorder
from remat.api.blocks.model import CompiledModel
from remat.backend import Compilation
from remat.compiler.program import Program
from remat.compiler.setting import Setting
from remat.errors import RematError
from remat.offline.adapters import adapt
from remat.offline.failures import USE_CAPTURE, failure, own_line
from remat.offline.groups import Groups, usual_groups
from remat.offline.layers import outermost
from remat.offline.loop import Parameter
from remat.offline.request import Request
from remat.passes.fx.clean import results
from remat.passes.fx.nodes import val
from remat.passes.fx.sizes import Sizes
from remat.plan.budget import Budget
from remat.reporting import latest
from remat.runtime.schedule import Schedule
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.history import KnownStep

UNLIMITED = Budget("bytes", 2**80)  # With this budget, tracing searches for no plan.
MOST_READS = 1000  # A model that reads more tensors' values than this is in a loop that waits for one to change.

# Such a function sees each joint graph before remat changes it, with the keyword arguments of a partition function.
OnJoint = Callable[[fx.GraphModule, dict[str, Any]], None]


class _Tracing(Compilation):
    """A compilation that plans for the requested device, and whose calls only make results of the right shapes."""

    keeps_traces = False

    def __init__(self, step: "FakeStep", module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(step.coordinator, module, inputs)
        self.step = step

    def setting(self) -> Setting:
        return replace(super().setting(), config=None, run_ops=False, device=self.step.request.device)

    def on_joint(self, joint: fx.GraphModule, context: dict[str, Any]) -> None:
        if self.step.on_joint:
            self.step.on_joint(joint, context)

    def link(self, graph: CompiledGraph) -> None:
        graph.link = lambda lowered, plan, conditions: _stand_in(graph.program, conditions.sizes)


def _stand_in(program: Program, sizes: Sizes) -> Schedule:
    """Return a schedule that computes nothing, and makes empty results. Under the fake mode, those are fake.

    It saves all its inputs, since some plan may save any of them.
    """
    examples = [val(node) if isinstance(node, fx.Node) else node for node in results(program.joint.graph)]
    primals = [
        val(node) for node in program.joint.graph.find_nodes(op="placeholder") if not aot.is_backward_input(node)
    ]
    passed = {id(t.untyped_storage()): index for index, t in enumerate(primals) if isinstance(t, torch.Tensor)}

    def like(inputs: list[Any], example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return sizes(example) if isinstance(example, torch.SymInt) else example
        shape, strides = sizes.shape(example), list(map(sizes, example.stride()))
        source = passed.get(id(example.untyped_storage()))
        if source is not None and inputs[source].dtype is example.dtype:
            return inputs[source].as_strided(shape, strides)
        return torch.empty_strided(shape, strides, dtype=example.dtype)

    def forward(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        return [like(inputs, example) for example in examples[: program.num_fwd_outputs]], list(inputs)

    def backward(saved: list[Any], _: list[Any]) -> list[Any]:
        gradients = [like(saved, example) for example in examples[program.num_fwd_outputs :]]
        saved.clear()
        return gradients

    names = [f"input {number}" for number in range(len(primals))]
    return Schedule(forward, lambda *_: backward, names, (), (), (), {}, frozenset(), {})


class FakeStep:
    """A copy of a model and its inputs, with the adapters and the groups of parameters that a request gives it."""

    def __init__(self, model: Callable[..., Any], inputs: Any, request: Request, on_joint: OnJoint | None) -> None:
        self.request, self.on_joint = request, on_joint
        self.autocast = getattr(torch, request.autocast) if request.autocast else None
        self.reads: list[str] = []  # These are the source lines at which Python read a tensor's value.
        self.returned_bytes = 0
        self.coordinator = Coordinator(request.with_options(budget=UNLIMITED, capture=None, progress=False).options)
        self.coordinator.measurer.recorder_type = fake.FakeRecorder
        self.backend = self._compile  # Dynamo tells backends apart by identity, so the bound method is made only once.
        self.fakes = fakes = fake.Fakes(self._note_read)
        self.model, self.inputs = _copies(fakes, model, inputs)
        models, self.notes = outermost(fakes.modules), []
        groups = fakes.groups
        if request.lora or request.nf4:
            if groups:
                raise RematError("lora and quantize come before sharding. Pass the model unsharded, with gpus.")
            self.notes = adapt(fakes, models, request.lora, request.nf4, self.autocast)
        if request.shards and not groups and not (groups := usual_groups(models)):
            raise RematError("gpus shards an nn.Module, and the model has none.")
        for module in fakes.modules:
            # If that is true, bitsandbytes repacks the layer's weight for inference on a CPU.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        self.groups = Groups(groups, self._calls_so_far, self.backend) if groups else None
        self.by_blocks: CompiledModel | None = None
        if request.traces_blocks:
            # These options only tell kinds of blocks apart. While a step is observed, all code goes to `self.backend`.
            patterns = {"keep": request.options.keep, "recompute": request.options.recompute}
            self.by_blocks = CompiledModel(self.model, patterns)  # type: ignore[arg-type]
            self.by_blocks.take_forwards()
        sharded = {parameter for group in groups for parameter, _, _ in group.parameters}
        whole = [tensor for tensor in fakes.tensors if tensor not in sharded]
        batch = {id(leaf) for leaf in tree_leaves(self.inputs) if not isinstance(leaf, nn.Parameter)}
        # These two count only the tensors that every card has whole.
        self.resident_bytes = fakes.bytes_of(whole)
        self.trained = [Parameter(t.numel(), t.itemsize) for t in whole if t.requires_grad and id(t) not in batch]

    def _note_read(self) -> None:
        self.reads.append(own_line(traceback.extract_stack()))
        if len(self.reads) > MOST_READS:
            raise RematError(
                f"{self.reads[-1]} keeps reading tensors' values, which are not known offline. {USE_CAPTURE}"
            )

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with dynamo.errors_unwrapped():
            compiled = _Tracing(self, module, inputs).run()
        return dynamo.untraced(self.groups.holding_outputs(compiled)) if self.groups else compiled

    def observe(self) -> KnownStep:
        close_recorder()
        with ExitStack() as stack:
            stack.callback(close_recorder)
            stack.enter_context(latest.undisturbed())
            stack.enter_context(torch.random.fork_rng([]))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(fake.quietly())
            if self.request.device.type == "cuda":
                stack.enter_context(cuda_rules(self.request.device.capability))
            compiled = stack.enter_context(fake.compiled_apart(self.model, self.backend))
            with self.groups.one_step() if self.groups else nullcontext():
                self._run(self.model if self.by_blocks else compiled, self.autocast)
            self.coordinator.open_step()  # A call that the backward did not reach has been dropped by now.
        if not (step := self.coordinator.history.latest):
            raise RematError("no training graph reached remat. TORCH_LOGS=graph_breaks shows what Dynamo skips.")
        return step

    def _calls_so_far(self) -> int:
        return len(step.calls) if (step := self.coordinator.open_step()) else 0

    def _run(self, compiled: Callable[..., Any], autocast: torch.dtype | None) -> None:
        try:
            with self.fakes:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    result = compiled(**self.inputs) if isinstance(self.inputs, Mapping) else compiled(*self.inputs)
                roots, returned = _roots(result), (t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
                self.returned_bytes = self.fakes.bytes_of(filter(self.fakes.is_plain, returned))
                # Unlike `backward`, this sets no `.grad` on a real tensor that the copy may still refer to.
                torch.autograd.grad(roots, leaves_under(roots), list(map(torch.empty_like, roots)), allow_unused=True)
        except RematError:
            raise
        except Exception as error:
            guessed = (
                f" {self.reads[-1]} had read a tensor's value, and was given zero. {USE_CAPTURE}" if self.reads else ""
            )
            raise RematError(failure("the model", error) + guessed) from error


def _roots(result: Any) -> list[torch.Tensor]:
    """Return the tensors that the backward starts from: the loss, or else every result that has a gradient."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    leaves = tree_leaves(result if loss is None else loss)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
    if not tensors:
        raise RematError(
            f"the model returned a {type(result).__name__} that has no gradient, so there is no backward to plan. "
            "It should return a loss, tensors or an object with `.loss`, made from parameters that require gradients."
        )
    return [tensor for tensor in tensors if tensor.ndim == 0] or tensors


def _copies(fakes: fake.Fakes, model: Callable[..., Any], inputs: Any) -> tuple[Callable[..., Any], Any]:
    if not callable(model):
        raise RematError(f"the model must be a module or a function, and it is a {type(model).__name__}.")
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(inputs, tuple | list | Mapping):
        raise RematError(f"the inputs must be a tuple or a dict of arguments, and they are a {type(inputs).__name__}.")
    try:
        return fakes.copy_of(model, inputs)
    except RematError:
        raise
    except Exception as error:
        raise RematError(failure("copying the model and its inputs", error)) from error
