"""The budget that all graphs compiled with equal options share, and the plan that each of them gets."""

import logging
from collections.abc import Hashable
from dataclasses import replace

from remat.errors import BudgetError
from remat.options import Options
from remat.plan.allot import most_frugal
from remat.plan.audit import Footprint
from remat.program import Choice, Program
from remat.report import latest
from remat.report.messages import plan_line, refusal
from remat.report.model import Report
from remat.step import ranges
from remat.step.compiled import CompiledGraph, Standing
from remat.step.room import Room, room_on
from remat.step.sharing import KnownStep, offer_of

log = logging.getLogger("remat")

AMPLE = 128  # a graph whose peak fits the budget this many times over needs no caution
MOST_ATTEMPTS = 3  # compilations that may overshoot before the lowest plan is the only one left
WORTH_RECOMPILING = 0.99  # of the step's predicted time


class Ledger:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.steps: dict[Hashable, KnownStep] = {}  # by the place of each graph in them
        self.earlier_bounds: dict[Hashable, dict[str, int]] = {}
        self.alone: set[Hashable] = set()  # places that have turned out to be their whole step
        self.all_outputs_used: set[Hashable] = set()
        self.room: Room | None = None
        self.trained_bytes = 0

    def budget_for(self, baseline_peak: int) -> int | None:
        """None for "min"."""
        budget = self.options.budget
        if budget.kind in ("auto", "total"):
            assert self.room
            return self.room.budget(self.trained_bytes)
        return {"bytes": int(budget.amount), "share": int(budget.amount * baseline_peak), "min": None}[budget.kind]

    def decide(self, graph: CompiledGraph, program: Program) -> None:
        """Gives the graph a plan, and the range of sizes for which it holds."""
        graph.program, graph.attempts = program, graph.attempts + 1
        graph.provisional = graph.last_resort = False
        graph.standing = Standing.WHOLE if graph.place in self.alone else graph.standing
        self._look_at_device(graph)
        step = self.steps.get(graph.place)
        if self.options.budget.kind in ("min", "share"):
            candidates = iter([{}])  # relative to the sizes, so they hold at all of them
        else:
            if self._take_roomy_range(graph, alone=step is None and graph.standing is Standing.WHOLE):
                return
            coarse = step is not None or graph.standing is Standing.PART
            candidates = ranges.tight_ranges(program, self.earlier_bounds.get(graph.place, {}), coarse)
        for graph.bounds in candidates:  # noqa: B020
            graph.choice = program.fastest(ranges.sizes_at(program, graph.bounds))
            error = self._decide_in_step(graph, step) if step else self._decide_alone(graph)
            if error is None and not graph.last_resort:
                return
        if error:
            raise error

    def _look_at_device(self, graph: CompiledGraph) -> None:
        budget = self.options.budget
        # Once a graph has run, the optimizer's state and the step's own tensors would be counted twice.
        first_of_a_model = graph.standing is not Standing.PART and graph.place not in self.earlier_bounds
        if budget.kind in ("auto", "total") and (self.room is None or first_of_a_model):
            total = int(budget.amount) if budget.kind == "total" else None
            self.room = room_on(graph.program.torch_device, total, max(graph.input_bytes, graph.trained_bytes))
            self.trained_bytes = 0
        self.trained_bytes = max(self.trained_bytes, graph.trained_bytes)

    def _take_roomy_range(self, graph: CompiledGraph, alone: bool) -> bool:
        program, budget = graph.program, self.budget_for(0)
        assert budget is not None
        limit = budget if alone else budget // AMPLE
        if graph.attempts > 1 or program.fastest(program.hints).plan.peak_bytes > limit:
            return False
        for bounds in ranges.roomy_ranges(program):
            choice = program.fastest(ranges.sizes_at(program, bounds))
            if choice.plan.peak_bytes <= limit:
                graph.choice, graph.bounds, graph.budget, graph.limit = choice, bounds, budget, budget
                return True
        return False

    def _decide_alone(self, graph: CompiledGraph) -> None:
        program, sizes, kind = graph.program, graph.choice.sizes, self.options.budget.kind
        graph.last_resort = False
        graph.budget = graph.limit = budget = self.budget_for(graph.baseline.peak_bytes)
        if kind == "share":
            cautious = False
        elif budget is None:
            cautious = graph.standing is Standing.PART
        else:
            cautious = graph.standing is not Standing.WHOLE and graph.choice.plan.peak_bytes * AMPLE > budget
        choice = None
        if cautious:
            fitting = [c for c in program.choices(sizes, False) if not budget or c.plan.peak_bytes + graph.excess <= budget]
            choice = fitting[most_frugal([offer_of(c.plan) for c in fitting])] if fitting else None
        if choice is None and budget is not None and graph.attempts <= MOST_ATTEMPTS:
            choice = program.within(budget - graph.excess, sizes)
        graph.provisional = cautious or (kind == "share" and graph.standing is Standing.PART)
        if kind == "share" and graph.standing is Standing.PART:
            graph.limit = None  # the share is of the whole step, which is not known yet
        graph.choice, graph.last_resort = choice or program.lowest(sizes), choice is None

    def _decide_in_step(self, graph: CompiledGraph, step: KnownStep) -> BudgetError | None:
        baseline = step.baseline_peak(graph)
        graph.budget, graph.limit = self.budget_for(baseline), None
        choices, peak = step.share(graph.budget or 0, graph)
        graph.choice = choices[graph.place]
        if graph.budget is None or peak <= graph.budget:
            return None
        if step.calls.total() == 1:
            return self._decide_alone(graph)  # what is known of uncompiled code is too rough to refuse by
        # Others may yet make room: the end of this step decides, unless all were free to choose already.
        return refusal(graph.budget, peak, baseline, step.live()) if len(choices) == len(step.observed) else None

    def review(self, graph: CompiledGraph, footprint: Footprint | None) -> bool:
        """Whether the compiled code, with this footprint if it is known, may run. If not, it is to be planned again."""
        plan = graph.choice.plan
        graph.footprint = footprint or Footprint(plan.forward_peak_bytes, plan.held_bytes, plan.backward_peak_bytes)
        peak = graph.footprint.peak_bytes
        if graph.limit is None or peak <= graph.limit:
            graph.excess = max(graph.excess, peak - plan.peak_bytes)
            return True
        if graph.last_resort:
            raise refusal(graph.limit, peak, graph.baseline.peak_bytes, graph.report(1, False).live_at_peak())
        log.debug("%s was planned at %d bytes and compiled to %d", graph.name, plan.peak_bytes, peak)
        graph.excess = max(peak - plan.peak_bytes, graph.limit - plan.peak_bytes + 1)
        return False

    def admit(self, graph: CompiledGraph) -> None:
        program = graph.program
        self.earlier_bounds[graph.place] = {s.source: graph.bounds[s.expr] for s in program.symbols if s.expr in graph.bounds}
        if step := self.steps.get(graph.place):
            step.latest[graph.place] = graph
        if log.isEnabledFor(logging.INFO):
            log.info("%s", plan_line(graph.report(at_latest_sizes=False)))
        latest.publish(lambda: self.report([graph], None))

    def learn(self, step: KnownStep) -> None:
        """Takes in a step that has run, and marks the graphs that should have other plans."""
        graphs, several = list(step.observed.values()), step.calls.total() > 1
        budget = self.budget_for(step.baseline_peak())
        if not several and self.options.budget.kind in ("share", "min"):
            budget = graphs[0].budget
        over = budget is not None and step.peak() > budget
        if not over and not any(graph.provisional for graph in graphs):
            self.steps.update(dict.fromkeys(step.observed, step) if several else {})
            return
        choices, peak = step.share(budget or 0)
        fits = budget is None or peak <= budget
        if not several and not (over and fits):
            self._settle_alone(graphs[0])
            return
        self.steps.update(dict.fromkeys(step.observed, step))
        lower = budget is None and peak < step.peak() * WORTH_RECOMPILING
        replan = over or lower or (budget is not None and _is_faster(choices, step))
        for graph in graphs:
            graph.provisional, graph.budget = False, budget
            graph.stale = replan and (not fits or choices[graph.place].plan != graph.choice.plan)

    def _settle_alone(self, graph: CompiledGraph) -> None:
        """The graph has turned out to be its whole step."""
        if graph.provisional:
            trial = replace(graph, standing=Standing.WHOLE, attempts=1)
            trial.program, trial.choice = graph.program, graph.choice
            self._decide_alone(trial)
            graph.provisional = False
            graph.stale = trial.choice.plan.seconds < graph.choice.plan.seconds * WORTH_RECOMPILING or (
                trial.choice.plan.peak_bytes < graph.choice.plan.peak_bytes * WORTH_RECOMPILING and graph.budget is None
            ) or (graph.budget is not None and graph.footprint.peak_bytes > graph.budget)
            self.alone.add(graph.place)

    def note_used_outputs(self, graph: CompiledGraph) -> None:
        """The loss uses an output whose gradient the plan has no room set aside for."""
        if graph.place not in self.all_outputs_used:
            self.all_outputs_used.add(graph.place)
            needed = graph.footprint.peak_bytes + graph.unused_output_bytes()
            graph.stale = graph.stale or graph.limit is None or needed > graph.limit

    def unmet_wishes(self, graphs: list[CompiledGraph]) -> list[str]:
        wishes = [graph.program.untiled.wishes for graph in graphs]
        matched = set().union(*(found.matched for found in wishes))
        unmatched = [
            f"The {option} pattern {pattern!r} matches no op or module."
            for option in ("keep", "recompute")
            for pattern in getattr(self.options, option)
            if pattern not in matched
        ]
        called = set().union(*(graph.program.custom_ops for graph in graphs))
        unmatched += [f"The pure op {name!r} is never called." for name in sorted(graphs[0].program.pure - called)]
        return unmatched + list({message: None for found in wishes for message in found.overruled})

    def report(self, calls: list[CompiledGraph], step: KnownStep | None) -> Report:
        graphs = tuple(graph.report(calls.count(graph)) for graph in dict.fromkeys(calls))
        notes = [note for note in self.unmet_wishes(calls) if not any(note in graph.notes for graph in graphs)]
        notes += [self.room.describe(self.trained_bytes)] if self.room else []
        if step is None or step.calls.total() == 1:
            peak, baseline = max(g.peak_bytes for g in graphs), max(g.baseline_peak_bytes for g in graphs)
            return Report(graphs, peak, baseline, graphs[0].budget_bytes, tuple(notes))
        peak, baseline = step.peak(), step.baseline_peak()
        if any(graph.bounds for graph in calls):
            notes.append("The step's peaks are for the largest sizes that its plans hold for.")
        return Report(graphs, peak, baseline, self.budget_for(baseline), tuple(notes))


def _is_faster(choices: dict[Hashable, Choice], step: KnownStep) -> bool:
    calls = step.calls
    now = sum(calls[place] * graph.choice.plan.seconds for place, graph in step.observed.items())
    return sum(calls[place] * choice.plan.seconds for place, choice in choices.items()) < now * WORTH_RECOMPILING
