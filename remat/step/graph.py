"""A compiled graph: what the policy knows of it, beside the objects of torch that the policy never sees."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from remat.adapter import autograd
from remat.adapter.recorder import Recorder
from remat.compiler.program import Program
from remat.passes.dynamo.lazy_outputs import WideOutput
from remat.passes.fx.sizes import Sizes
from remat.passes.lowering import Lowering
from remat.plan.memory.audit import Footprint, Requests
from remat.plan.memory.measured import Call
from remat.plan.search.timeline import replanned_for
from remat.plan.select import Choice, Variant, footprint_of
from remat.step.model_call import Strategy
from remat.step.records import Decision, Frame, GraphRecord, Phase, Scope


@dataclass(eq=False)
class CompiledGraph:
    """Only the coordinator and its own guard write to it."""

    frame: Frame
    on_stale: Callable[[], None] = lambda: None
    on_kept: Callable[[], None] = lambda: None  # by a review
    on_call: Callable[[], None] = lambda: None  # before its guard is read
    audit: Callable[[Variant], tuple[Footprint, Requests] | None] = lambda variant: None  # of its code
    wide_outputs: Sequence[WideOutput] = ()
    strategy: Strategy | None = None  # of its model, under `remat.compile`
    errors: list[BaseException] = field(default_factory=list)  # that `on_call` has raised, for its next call
    attempts: int = 0  # to plan it; there are none for a graph with no backward
    program: Program = field(init=False)
    decision: Decision = field(init=False)  # of the latest attempt
    record: GraphRecord = field(init=False)  # the decision's, kept up to date
    requests: Requests | None = None  # that its code makes of the allocator, if the code has been read
    latest_sizes: dict[object, int] = field(default_factory=dict)  # of its symbols, at its latest call
    has_run: bool = False  # a backward too
    measured_sizes: dict[object, int] = field(default_factory=dict)  # the largest that a measurement was asked for
    largest_sizes: dict[object, int] = field(default_factory=dict)  # that it has been called with
    most_checkpointed: int = 0  # The bytes that checkpoints have held before any call of it.
    tries_to_measure: int = 0  # that are left: a call of it starts to record a step
    # The autograd sequence numbers of its first call, and of the first call that it turned away for being stale.
    served_from: float = math.inf
    served_until: float = math.inf

    @property
    def choice(self) -> Choice:
        return self.record.choice

    @property
    def sizes(self) -> Sizes:
        """That it is planned for."""
        return Sizes(dict(self.record.range.sizes))

    @property
    def called_sizes(self) -> Sizes:
        return Sizes(self.program.hints.values | self.latest_sizes)

    @property
    def lowering(self) -> Lowering:
        return self.program.lowered[self.choice.variant.number].lowering

    def call(self, recorder: Recorder) -> Call:
        """What its latest call is planned to take. On a GPU, a first run also tunes kernels and sets up libraries."""
        is_typical, sizes = recorder.real and (self.has_run or recorder.device_type == "cpu"), self.called_sizes
        tangents = self.program.tangent_bytes(sizes) - self.program.tangent_bytes(sizes, absent_only=True)
        return Call(self.record.footprint if is_typical else None, tangents, self.frame.scope is not Scope.PART)

    def positions(self, numbers: frozenset[int] | None) -> frozenset[int]:
        """Among its arguments, of some of its trained parameters."""
        return frozenset(position for number, position in enumerate(self.frame.trained) if number in (numbers or ()))

    def release(self, positions: frozenset[int]) -> None:
        """Keeps its code, and works out what that takes if these arguments' gradients are freed as they leave."""
        self.program.released, sizes = positions, self.sizes
        choice, candidates = self.program.replanned(self.choice, sizes), self.program.candidates(sizes)
        self.record = replace(self.record, choice=choice, range=replace(self.record.range, candidates=candidates))
        footprint, self.requests = self.audit(choice.variant) or (footprint_of(choice.plan), None)
        self.record = replace(self.record, audits={choice.plan: footprint})

    def peak_with_gradients_kept(self) -> int:
        """At the sizes that it is planned for."""
        variant = self.program.lowered[self.choice.variant.number].at(self.sizes)
        found = self.audit(variant)
        return (found[0] if found else replanned_for(variant.graph, self.choice.plan)).peak_bytes

    def serves(self) -> bool:
        """Its guard. A checkpoint that runs it again in the backward needs the plan that its forward had."""
        if (position := autograd.running_sequence_number()) is not None:
            return (self.served_from <= position or self.served_from == math.inf) and position < self.served_until
        if self.record.phase is not Phase.STALE and torch.is_grad_enabled():
            try:
                self.on_call()
            except BaseException as error:  # Dynamo would drop it, even a KeyboardInterrupt, and compile again
                self.errors.append(error)
        if self.record.phase is Phase.STALE:
            self.served_until = min(self.served_until, autograd.next_sequence_number())
        return self.record.phase is not Phase.STALE
