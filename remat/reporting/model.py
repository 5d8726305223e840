"""What a report holds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from remat.plan.candidates import Variant
from remat.plan.check import Playback, check
from remat.plan.cost.devices import DEVICES
from remat.plan.cost.launches import host_seconds
from remat.plan.graph import Action, Graph, Kind, Plan
from remat.util.units import size_text

TEXT_ALONE = "These figures are for text alone, and leave the vision tower's work out."


def flops_run(graph: Graph, plan: Plan) -> int:
    ops, runs = graph.ops, (Action.RUN, Action.RERUN)
    return sum(ops[index].flops for action, index in plan.schedule if action in runs)


def variant_notes(variant: Variant) -> list[str]:
    notes = [f"Tiled {tiles}." for tiles in variant.tiles]
    if released := sum(value.bytes for value in variant.graph.values if value.released):
        notes.append(f"{size_text(released)} of gradients are freed as they leave, for `.grad` or for a hook.")
    return notes


@dataclass(frozen=True)
class GraphReport:
    """One compiled graph and its plan."""

    name: str
    graph: Graph = field(repr=False)
    plan: Plan = field(repr=False)
    baseline: Plan = field(repr=False)  # nothing recomputed, on `baseline_graph`
    baseline_graph: Graph = field(repr=False)  # differs from `graph` where that is tiled
    variants: Callable[[], Iterable[Variant]] = field(repr=False)  # untiled first; the first call runs the search
    peak_bytes: int  # Under Inductor, this comes from the allocations in its functions' code.
    budget_bytes: int | None
    device: str  # the name of the profile that priced it
    calls: int = 1  # in one step
    notes: tuple[str, ...] = ()
    tiles: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()  # the notes that a refusal repeats
    # If its calls take several plans, each has a report here, and the fields above are those of the first call's.
    by_plan: tuple["GraphReport", ...] = field(default=(), repr=False)

    @property
    def baseline_peak_bytes(self) -> int:
        return self.baseline.peak_bytes

    @property
    def flops(self) -> int:
        """With nothing recomputed."""
        return sum(op.flops for op in self.baseline_graph.ops)

    @property
    def extra_flops(self) -> int:
        return max(flops_run(self.graph, self.plan) - self.flops, 0)

    @cached_property
    def playback(self) -> Playback:
        return check(self.graph, self.plan)

    @cached_property
    def baseline_playback(self) -> Playback:
        # The baseline saves even what the user asked to have recomputed, which the checker would refuse.
        values = tuple(
            replace(value, override=None) if value.override else value for value in self.baseline_graph.values
        )
        return check(replace(self.baseline_graph, values=values), self.baseline)

    def least_seconds(self, budget: int) -> float:
        """That any plan within this budget takes, in any of the tilings on offer."""
        least = math.inf
        for variant in self.variants():
            if variant.frontier.baseline.seconds < least:
                least = min(least, variant.frontier.bound.seconds(budget))
        return least

    def least_extra_seconds(self, budget: int) -> float:
        if self.plan.seconds <= self.baseline.seconds:  # there is no need to look at any tiling
            return 0.0
        return max(self.least_seconds(max(budget, self.plan.peak_bytes)) - self.baseline.seconds, 0)

    def live_at_peak(self) -> Counter[str]:
        """Bytes by module, with gradients, outputs and workspace apart."""
        playback, graph = self.playback, self.graph
        live: Counter[str] = Counter(workspace=playback.workspace[playback.peak_time])
        for instance in playback.live_at(playback.peak_time):
            if instance.value is None:
                live["generator states"] += instance.bytes
            elif graph.values[instance.value].kind is Kind.GRADIENT:
                live["gradients"] += instance.bytes
            elif instance.held:
                live["outputs"] += instance.bytes
            elif instance.value in graph.producer:
                op = graph.ops[graph.producer[instance.value]]
                live[op.module or op.target or op.name] += instance.bytes
            else:
                live["copies of inputs"] += instance.bytes
        return +live


def merged(reports: Sequence[GraphReport]) -> GraphReport:
    """Return one report for the calls of a graph, given one for each of their plans."""
    if len(reports) == 1:
        return reports[0]
    calls, shares = sum(report.calls for report in reports), [r.extra_flops / (r.flops or 1) for r in reports]
    note = (
        f"Its {calls} calls take {len(reports)} plans, with {min(shares):.1%} to {max(shares):.1%} extra FLOPs. "
        "The tables are for the first call's."
    )
    peak, notes = max(report.peak_bytes for report in reports), (*reports[0].notes, note)
    return replace(reports[0], calls=calls, peak_bytes=peak, notes=notes, by_plan=tuple(reports))


@dataclass(frozen=True)
class DeviceMemory:
    """All that training takes, by the same count as the budget "auto"."""

    resident_bytes: int  # parameters, buffers and inputs
    optimizer_bytes: int  # its state
    temporary_bytes: int  # by which the optimizer's own step exceeds `peak_bytes`
    peak_bytes: int  # of the highest micro-batch, with the accumulated gradients
    gradient_bytes: int  # that are live as its backward ends
    slack_bytes: int
    capacity_bytes: int | None
    optimizer: str
    optimizer_step_bytes: int  # the gradients, or in hooks all that the backward holds, and the temporaries
    accumulated_bytes: int

    @property
    def job_bytes(self) -> int:
        return self.resident_bytes + self.optimizer_bytes + self.peak_bytes + self.temporary_bytes

    @property
    def total_bytes(self) -> int:
        return self.job_bytes + self.slack_bytes

    @property
    def fits(self) -> bool:
        return self.capacity_bytes is None or self.total_bytes <= self.capacity_bytes


@dataclass(frozen=True)
class Outcome:
    """The figures of a whole step under other plans than its own."""

    peak_bytes: int
    extra_time: float
    extra_flops: float


@dataclass(frozen=True)
class FastestBatch:
    batch: int
    step_seconds: float


@dataclass(frozen=True)
class PyTorchPlan:
    activation_memory_budget: float
    peak_bytes: int
    extra_time: float
    extra_flops: float


@dataclass(frozen=True)
class Change:
    """Flags that would make a job fit, and its figures with them."""

    flags: str
    peak_bytes: int  # the step's
    job_bytes: int
    total_bytes: int  # with the slack
    extra_time: float
    extra_flops: float
    other_costs: str


@dataclass(frozen=True)
class Analysis:
    """What an offline analysis adds to a report."""

    subject: str = ""
    device_memory: DeviceMemory | None = None
    card: str = ""  # This names what the whole job has to fit, if anything.
    is_budget_the_cards: bool = False  # The budget is what the card has room for, and no size that the user gave.
    batch: int = 0  # This is 0 where it is not known.
    seq: int | None = None
    checkpointing: Outcome | None = None
    # For a step of several calls, this finds plans of the whole step, each with whether it has tiles.
    frontier: Callable[[], list[tuple[Outcome, bool]]] | None = None
    pytorch: tuple[PyTorchPlan, ...] = ()
    max_batch: int | None = None
    fastest_batch: FastestBatch | None = None
    max_seq: int | None = None
    changes: tuple[Change, ...] = ()
    explain: str | None = None


@dataclass(frozen=True)
class StepReport:
    """A step: its graphs, and the figures of all their calls together."""

    graphs: tuple[GraphReport, ...]
    peak_bytes: int
    baseline_peak_bytes: int
    budget_bytes: int | None
    notes: tuple[str, ...] = ()
    analysis: Analysis = field(default=Analysis(), repr=False)
    measured_peak_bytes: int | None = None  # of a real step with these plans, if one was measured
    accumulated_bytes: int = 0  # of gradients, which the step's peaks and budget include and its graphs' do not

    @property
    def plans(self) -> list[GraphReport]:
        """This has a report for each plan that a call takes."""
        return [each for graph in self.graphs for each in graph.by_plan or (graph,)]

    @property
    def is_one_call(self) -> bool:
        return sum(graph.calls for graph in self.graphs) == 1

    @property
    def extra_flops(self) -> float:
        """FLOPs spent on recomputation, as a share of the step's FLOPs without it."""
        total = sum(graph.flops * graph.calls for graph in self.plans)
        return sum(graph.extra_flops * graph.calls for graph in self.plans) / total if total else 0.0

    @property
    def device_seconds(self) -> float:
        return sum(graph.plan.seconds * graph.calls for graph in self.plans)

    @property
    def step_seconds(self) -> float:
        """The predicted time of one forward and backward. The host launches kernels while the device runs others."""
        host = sum(host_seconds(graph.graph, graph.plan, DEVICES[graph.device]) * graph.calls for graph in self.plans)
        return max(self.device_seconds, host)

    @property
    def checkpointing(self) -> Outcome | None:
        """The step with a checkpoint around each block. A live run and a model without blocks have none."""
        return self.analysis.checkpointing

    @property
    def least_extra_time(self) -> float:
        """A share of the step's predicted time with nothing recomputed. No plan within the budget adds less."""
        total = sum(graph.baseline.seconds * graph.calls for graph in self.plans)
        budget = max(self.budget_bytes or 0, self.peak_bytes) - self.accumulated_bytes
        return sum(g.least_extra_seconds(budget) * g.calls for g in self.plans) / total if total else 0.0
