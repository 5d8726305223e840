"""Runs training steps through the backend on fake tensors, with no code generated and nothing allocated."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch import fx, nn

from remat.adapter import aot, dynamo, fake, inductor
from remat.adapter.aot import Boxed, PartitionFn
from remat.adapter.autograd import leaves_under
from remat.adapter.fake_cuda import cuda_rules
from remat.adapter.ops import tree_leaves
from remat.adapter.recorder import close_recorder
from remat.backend import compile_under
from remat.capture import capturing
from remat.compilers import Compiler
from remat.errors import BudgetError, RematError
from remat.offline.device import Occupancy
from remat.offline.fates import FixedFates
from remat.offline.loop import Parameter
from remat.options import Options
from remat.passes.clean import results
from remat.passes.nodes import val
from remat.plan.devices import Device
from remat.reporting import latest
from remat.reporting.report import Report
from remat.step.coordinator import Coordinator
from remat.step.graph import CompiledGraph
from remat.step.observe import ObservedStep
from remat.step.records import Phase

MOST_STEPS = 4  # the first is a guess, two more may try other plans, and the last has the lowest
MOST_READS = 1000  # of tensors' values; more is a loop that waits for one to change
USE_CAPTURE = 'Run one real step with options={"capture": "graphs"}, and analyse that folder.'

# Sees each joint graph before remat changes it, with the keyword arguments of a partition function.
OnJoint = Callable[[CompiledGraph, fx.GraphModule, dict[str, Any]], None]


class _FakeCoordinator(Coordinator):
    """Is told what a live one would observe of the job."""

    def __init__(self, options: Options, occupancy: Occupancy) -> None:
        super().__init__(options, occupancy.planned_capacity)
        self.job.gradients = FixedFates(options.budget.is_for_the_job, occupancy.loop, len(occupancy.trained))
        self.recorder_type, self.occupancy, self.refused = fake.FakeRecorder, occupancy, False

    def refuse(self, error: BudgetError) -> None:
        """Carries on with the lowest plan, so that it can be shown."""
        self.refused = True

    def _update(self, step: ObservedStep, has_run: bool = True) -> bool:
        return super()._update(step, has_run=False)  # a wrong guess has taken no memory, so there is nothing to warn of

    def _review(self, step: ObservedStep) -> bool:
        step.stages = self.occupancy.with_hooks(step.stages, dict(enumerate(graph.choice for graph in step.graphs)))
        return super()._review(step)


class _Tracer(Compiler):
    run_ops = False

    def __init__(self, device: Device, on_joint: OnJoint | None, graph: CompiledGraph, coordinator: Coordinator):
        super().__init__(graph, coordinator)
        self.device, self.on_joint, options = device, on_joint, coordinator.options
        self.inductor = options.compiler == "inductor"
        self.config = inductor.config_of(options.mode, options.inductor)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], partition: PartitionFn) -> Callable[..., Any]:
        def shown(joint: fx.GraphModule, joint_inputs: Sequence[Any], **context: Any) -> Any:
            if self.on_joint and not aot.is_nested_region(joint):
                self.on_joint(self.graph, joint, context)
            return partition(joint, joint_inputs, **context)

        def forward(graph: fx.GraphModule) -> Boxed:
            return self._stand_in(graph) if self.graph.attempts else aot.op_by_op(graph)

        def backward(graph: fx.GraphModule) -> Boxed:
            examples = [val(node) for node in graph.graph.find_nodes(op="placeholder")]
            return self._backward(graph, examples, lambda graph, _: self._stand_in(graph))

        if self.inductor:
            return inductor.trace_with(module, inputs, self.config, shown, forward, backward)
        return aot.compile_with(module, inputs, shown, forward, backward)

    def gated(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        return compiled

    def _stand_in(self, module: fx.GraphModule) -> Boxed:
        """Gives results of the right shapes at once. Under the fake mode, they are fake."""
        sizes = self.graph.sizes
        examples = [val(node) if isinstance(node, fx.Node) else node for node in results(module.graph)]

        tensors = [(index, val(node)) for index, node in enumerate(module.graph.find_nodes(op="placeholder"))]
        passed = {id(t.untyped_storage()): index for index, t in tensors if isinstance(t, torch.Tensor)}

        def like(inputs: list[Any], example: Any) -> Any:
            if not isinstance(example, torch.Tensor):
                return sizes(example) if isinstance(example, torch.SymInt) else example
            shape, strides = sizes.shape(example), list(map(sizes, example.stride()))
            source = passed.get(id(example.untyped_storage()))
            if source is not None and inputs[source].dtype is example.dtype:  # a saved input stays in memory
                return inputs[source].as_strided(shape, strides)
            return torch.empty_strided(shape, strides, dtype=example.dtype)

        return aot.boxed(lambda inputs: [like(inputs, example) for example in examples])


@dataclass
class FakeStep:
    """A copy of a model and its inputs."""

    model: Callable[..., Any]
    inputs: Any
    reads: list[str] = field(default_factory=list)  # where Python read a tensor's value

    def __post_init__(self) -> None:
        self.fakes = fake.Fakes(self._note_read)
        self.model, self.inputs = self.fakes.copy_of(self.model, self.inputs)

    def _note_read(self) -> None:
        self.reads.append(own_line(traceback.extract_stack()))
        if len(self.reads) > MOST_READS:
            raise RematError(
                f"{self.reads[-1]} keeps reading tensors' values, which are not known offline. {USE_CAPTURE}"
            )

    @property
    def resident_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.fakes.copied)

    @property
    def trained(self) -> list[Parameter]:
        batch = {id(leaf) for leaf in tree_leaves(self.inputs) if not isinstance(leaf, nn.Parameter)}
        return [Parameter(t.numel(), t.itemsize) for t in self.fakes.copied if t.requires_grad and id(t) not in batch]

    def plan(
        self, options: Options, occupancy: Occupancy, autocast: torch.dtype | None, on_joint: OnJoint | None = None
    ) -> tuple[Report, ObservedStep]:
        """Runs steps until no plan changes any more, and returns the last."""
        coordinator, device = _FakeCoordinator(options, occupancy), occupancy.device
        capturing(coordinator)
        close_recorder()

        def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            with dynamo.errors_unwrapped():
                return compile_under(coordinator, module, inputs, partial(_Tracer, device, on_joint))

        with ExitStack() as stack:
            stack.callback(close_recorder)
            stack.enter_context(latest.undisturbed())
            stack.enter_context(torch.random.fork_rng([]))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(fake.quietly())
            if device.type == "cuda":
                stack.enter_context(cuda_rules())
            compiled = stack.enter_context(fake.compiled_apart(self.model, backend))
            for _ in range(MOST_STEPS):
                self._run(compiled, autocast)
                if not (step := coordinator.latest_step):
                    raise RematError(
                        "no training graph reached remat. TORCH_LOGS=graph_breaks shows what Dynamo skips."
                    )
                if coordinator.refused or all(graph.record.phase is not Phase.STALE for graph in step.graphs):
                    break
        assert step
        return coordinator.report(step.graphs, step), step

    def _run(self, compiled: Callable[..., Any], autocast: torch.dtype | None) -> None:
        try:
            with self.fakes:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    result = compiled(**self.inputs) if isinstance(self.inputs, Mapping) else compiled(*self.inputs)
                roots = _roots(result)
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
    """What the backward starts from: the loss if there is one, or else every result that has a gradient."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    leaves = tree_leaves(result if loss is None else loss)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
    if not tensors:
        raise RematError(
            f"the model returned a {type(result).__name__} that has no gradient, so there is no backward to plan. "
            "It should return a loss, tensors or an object with `.loss`, made from parameters that require gradients."
        )
    return [tensor for tensor in tensors if tensor.ndim == 0] or tensors


def failure(who: str, error: BaseException) -> str:
    error, stack = fake.original_error(error)
    if isinstance(error, fake.NeedsData):
        return f"{who} calls {error.func} at {own_line(stack)}, which needs real data. {USE_CAPTURE}"
    message = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{who} raised {type(error).__name__} at {own_line(stack)}" + (f": {message}." if message else ".")


def own_line(stack: traceback.StackSummary) -> str:
    """The innermost line that is neither torch's nor remat's."""
    packages = (PurePath(torch.__file__).parent, PurePath(__file__).parents[1])
    files = [frame for frame in stack if not frame.filename.startswith("<")]
    own = [frame for frame in files if not any(map(PurePath(frame.filename).is_relative_to, packages))]
    return f"{PurePath(own[-1].filename).name}:{own[-1].lineno}" if own else "its call"
