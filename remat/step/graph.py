"""A compiled graph: what the policy knows of it, beside the objects of torch that the policy never sees."""

from collections.abc import Callable
from dataclasses import dataclass, field

from remat.passes.lowering import Lowering
from remat.passes.sizes import Sizes
from remat.plan.audit import Requests
from remat.plan.select import Choice
from remat.program import Program
from remat.step.records import Decision, Frame, GraphRecord


@dataclass(eq=False)
class CompiledGraph:
    """Only the coordinator writes to it."""

    frame: Frame
    on_stale: Callable[[], None] = lambda: None
    attempts: int = 0  # to plan it; there are none for a graph with no backward
    program: Program = field(init=False)
    decision: Decision = field(init=False)  # of the latest attempt
    record: GraphRecord = field(init=False)  # the decision's, kept up to date
    requests: Requests | None = None  # that its code makes of the allocator, if the code has been read
    latest_sizes: dict[object, int] = field(default_factory=dict)  # of its symbols, at its latest call

    @property
    def choice(self) -> Choice:
        return self.record.choice

    @property
    def sizes(self) -> Sizes:
        """That it is planned for."""
        return Sizes(dict(self.record.range.sizes))

    @property
    def lowering(self) -> Lowering:
        return self.program.lowered[self.choice.variant.number].lowering
