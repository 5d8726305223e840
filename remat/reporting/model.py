"""The data that a report holds."""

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
    baseline: Plan = field(repr=False)  # This plan recomputes nothing, and is for `baseline_graph`.
    baseline_graph: Graph = field(repr=False)  # This is untiled, so it differs from `graph` if that is tiled.
    # This gives the graph in each tiling, with the untiled one first. The first call runs the search.
    variants: Callable[[], Iterable[Variant]] = field(repr=False)
    peak_bytes: int  # Under Inductor, this comes from the allocations in its functions' code.
    budget_bytes: int | None
    device: str  # The graph was priced with the device profile of this name.
    calls: int = 1  # One step calls the graph this many times.
    notes: tuple[str, ...] = ()
    tiles: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()  # These notes say what keeps the peak from going lower, and a refusal repeats them.
    # If its calls take several plans, each has a report here, and the fields above are those of the first call's.
    by_plan: tuple["GraphReport", ...] = field(default=(), repr=False)

    @property
    def baseline_peak_bytes(self) -> int:
        return self.baseline.peak_bytes

    @property
    def flops(self) -> int:
        """Return the graph's FLOPs with nothing recomputed."""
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
        """Return a time that no plan within this budget can beat, in any of the graph's tilings."""
        least = math.inf
        for variant in self.variants():
            if variant.frontier.baseline.seconds < least:
                least = min(least, variant.frontier.bound.seconds(budget))
        return least

    def least_extra_seconds(self, budget: int) -> float:
        if self.plan.seconds <= self.baseline.seconds:  # The plan adds no time, so no tiling has to be searched.
            return 0.0
        return max(self.least_seconds(max(budget, self.plan.peak_bytes)) - self.baseline.seconds, 0)

    def live_at_peak(self) -> Counter[str]:
        """Return the bytes that are live at the peak by module, with gradients, outputs and workspace apart."""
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
    """All the memory that training takes, counted in the same way as for the budget "auto"."""

    resident_bytes: int  # The parameters, buffers and inputs take this much.
    optimizer_bytes: int  # The optimizer's state takes this much.
    temporary_bytes: int  # The optimizer's own step exceeds `peak_bytes` by this much.
    peak_bytes: int  # This is the peak of the highest micro-batch, with the accumulated gradients.
    gradient_bytes: int  # These gradients are live as that micro-batch's backward ends.
    slack_bytes: int
    capacity_bytes: int | None
    optimizer: str
    # The optimizer's own step takes this much: its temporaries and the gradients, or in hooks its temporaries and all
    # that the backward holds.
    optimizer_step_bytes: int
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
    peak_bytes: int  # This is the step's peak.
    job_bytes: int
    total_bytes: int  # This is the job's peak with the slack.
    extra_time: float
    extra_flops: float
    other_costs: str


@dataclass(frozen=True)
class Analysis:
    """What an offline analysis adds to a report."""

    subject: str = ""
    device_memory: DeviceMemory | None = None
    card: str = ""  # This names what the whole job has to fit, if anything.
    is_budget_the_cards: bool = False  # The budget is what the card has room for, and not a size that the user gave.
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
    measured_peak_bytes: int | None = None  # This is the peak of a real step with these plans, if one was measured.
    # The step's peaks and budget include these accumulated gradients, and those of its graphs do not.
    accumulated_bytes: int = 0

    @property
    def plans(self) -> list[GraphReport]:
        """Return a report for each plan that a call takes."""
        return [each for graph in self.graphs for each in graph.by_plan or (graph,)]

    @property
    def is_one_call(self) -> bool:
        return sum(graph.calls for graph in self.graphs) == 1

    @property
    def extra_flops(self) -> float:
        """Return the FLOPs spent on recomputation, as a share of the step's FLOPs without it."""
        total = sum(graph.flops * graph.calls for graph in self.plans)
        return sum(graph.extra_flops * graph.calls for graph in self.plans) / total if total else 0.0

    @property
    def device_seconds(self) -> float:
        return sum(graph.plan.seconds * graph.calls for graph in self.plans)

    @property
    def step_seconds(self) -> float:
        """Return the predicted time of one forward and backward.

        The host launches kernels while the device runs others, so the slower of the two sets the time.
        """
        host = sum(host_seconds(graph.graph, graph.plan, DEVICES[graph.device]) * graph.calls for graph in self.plans)
        return max(self.device_seconds, host)

    @property
    def checkpointing(self) -> Outcome | None:
        """Return the step's figures with a checkpoint around each block, or None in a live run or without blocks."""
        return self.analysis.checkpointing

    @property
    def least_extra_time(self) -> float:
        """Return the least time that a plan within the budget can add, as a share of the time with no recomputation."""
        total = sum(graph.baseline.seconds * graph.calls for graph in self.plans)
        budget = max(self.budget_bytes or 0, self.peak_bytes) - self.accumulated_bytes
        return sum(g.least_extra_seconds(budget) * g.calls for g in self.plans) / total if total else 0.0
