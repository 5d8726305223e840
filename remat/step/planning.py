"""Chooses the plans of a live step: it makes the step's model, calls `plan_step`, and compiles what the plans need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from remat.adapter.autograd import hooks_of
from remat.adapter.cpp_kernels import built_together
from remat.adapter.recorder import not_recorded
from remat.adapter.tracing import outside_the_step
from remat.compiler.lowered import Conditions
from remat.plan.budget import Limit
from remat.plan.candidates import Choice
from remat.plan.stages import stage_of
from remat.plan.step import StepModel, StepPlan, plan_step
from remat.step import giving_back, nearby_sizes
from remat.step.events import Backward, Event, Forward
from remat.step.graph import CompiledGraph, PlannedCall, Values
from remat.step.history import History, KnownStep, inherited
from remat.step.job import Job
from remat.step.limits import Limits, lowered, plan_with_slack, with_less_slack
from remat.step.model_call import current_call
from remat.step.models import AnyCall, Expected, Guess, model_of
from remat.step.observe.frame import rest_of_step
from remat.step.prediction import Predictor
from remat.step.running import Forecast, Step
from remat.util.garbage import collecting_seldom
from remat.util.stack import with_stack_space

MOST_FORECASTS = 512  # Each kind of step remembers its plans for this many sets of sizes.
MOST_STATE = 4  # An optimizer's state is at most this many times its parameters: two fp32 moments of weights in bf16.


@contextmanager
def planning() -> Iterator[None]:
    """Hide the planner's work from recordings and from the user's step, in the middle of which it runs."""
    with not_recorded(), outside_the_step(), collecting_seldom():
        yield


class Planner:
    """Makes the forecasts of live steps, and remembers them for later steps at the same sizes."""

    def __init__(self, job: Job, history: History) -> None:
        self.job, self.history, self.predictor = job, history, Predictor(job.gradients)
        self.limits = Limits(job, history, self.predictor)

    def remembered(self, step: Step, graph: CompiledGraph, values: Values, event: Forward) -> Forecast | None:
        """Return the plans that were made when a step last came to this call in the same way."""
        if step.calls:
            step.known = self.history.predict([*step.events, event], step.known) or step.known
        forecasts, key = self._place(step, graph, values, event)
        return forecasts.get(key)

    def _place(
        self, step: Step, graph: CompiledGraph, values: Values, event: Forward
    ) -> tuple[dict[Any, Forecast], object]:
        """Return the dict and the key under which the plans from this call on are remembered.

        Those of a guess, or of a step that has lost room, are not remembered.
        """
        key, known = (graph, values, step.held_from_before()), step.known
        if not step.calls and known:
            return known.forecasts, key
        if not (step.calls or graph.has_backward):
            return self.history.evaluations, (*key, self.job.capacity(graph, None), self.history.latest)
        if known and known.begins_with([*step.events, event]) and not self.job.taken_since_the_start(graph):
            return known.forecasts, (*key, *step.calls)
        return {}, None

    def from_call(
        self, step: Step, graph: CompiledGraph, values: Values, event: Forward, args: Sequence[Any]
    ) -> Forecast:
        """Plan a step from the call that is about to be made. A remembered step may tell what will follow it."""
        number, known, before = len(step.calls), step.known, list(step.calls)
        if known and known.begins_with([*step.events, event]):
            call = self.predictor.expected(graph, values, event.has_hooks, known, number)
            rest = [call, *self.predictor.following(known, number, call)]
            larger = self._from_a_larger_step(rest, known, step)
            forecast = larger or self.forecast([*step.calls, *rest], known.events, known, step)
        else:
            forecast = self._guess(
                step, self.predictor.expected(graph, values, event.has_hooks, None, number), event, args
            )
        if not number and self.job.read_again(graph, forecast.peak_bytes):
            self.history.forget_plans()
            return self.from_call(step, graph, values, event, args)
        forecasts, key = self._place(step, graph, values, event)
        if len(forecasts) >= MOST_FORECASTS:
            forecasts.clear()
        if step.calls == before and not (number and forecast.taken_bytes):  # No call has given memory back.
            forecasts[key] = forecast
        return forecast

    def _from_a_larger_step(self, calls: Sequence[Expected], known: KnownStep, step: Step) -> Forecast | None:
        """Return the plans of the same step at larger sizes, if those are about as fast as its own would be."""
        if step.calls or step.held_from_before():
            return None
        if not known.forecasts and self.limits.is_ample_for(known):
            self.settled(known, at_largest=True)  # Its plans need no search, and may serve every smaller size.
        return nearby_sizes.forecast_for(calls, known, self.job.gradients)

    def _guess(self, step: Step, call: Expected, event: Forward, args: Sequence[Any]) -> Forecast:
        graph, model_call = call.graph, current_call.get()
        is_by_blocks = model_call and not model_call.strategy.is_whole
        rest = rest_of_step(graph.frame, args, model_call) if model_call and is_by_blocks and not step.known else None
        repeats = rest.calls if rest and graph.has_backward else 1
        events = [*step.events, event, *(event._replace(owner=object()) for _ in range(repeats - 1))]

        def planned(released: frozenset[int]) -> Forecast:
            each = call._replace(conditions=call.conditions._replace(released=released))
            calls: list[AnyCall] = [*step.calls, *[each] * repeats]
            fixed = inherited(step.known, step.calls[0].size if step.calls else 0, len(calls))
            return self.forecast(calls, events, Guess(fixed, rest), step)

        if not graph.has_backward or self.job.gradients.released_in(graph.frame.key) is not None:
            return planned(call.conditions.released)
        # No backward has shown what becomes of the gradients. Those that are there already will be added to.
        trained = {position: args[position] for position in graph.frame.trained}
        added = frozenset(n for n, leaf in trained.items() if leaf.grad is not None and self.job.budget.is_for_the_job)
        hooked = frozenset(position for position, leaf in trained.items() if hooks_of(leaf))
        if hooked and self.job.budget.kind == "min":
            return planned(added | hooked)
        # A hook may free its gradient. If it is an optimizer, it makes its state inside this first backward.
        found, state = planned(added), MOST_STATE * graph.frame.trained_bytes * self.job.budget.is_of_a_device
        return planned(added | hooked) if hooked and found.peak_bytes + state > (found.limit.bytes or 0) else found

    def revised(self, step: Step, event: Backward | None) -> Forecast:
        """Plan the rest of a step again, when something unforeseen has turned up in a call that has been made."""
        events = [*step.events, *filter(None, [event])]
        # A backward retains all of its autograd graph or none of it, so this holds for every call in flight.
        for call in step.alive() if event and event.retains else ():
            step.calls[call.number] = call.planned = call.planned.under(call.planned.conditions._replace(retained=True))
        if known := self.history.predict(events, step.known):
            calls: list[AnyCall] = [*step.calls, *self.predictor.as_in(known, known.latest, len(step.calls))]
            step.known = known
            return self.forecast(calls, known.events, known, step)
        guess = Guess(inherited(step.known, step.calls[0].size, len(step.calls)))
        return self.forecast(step.calls, events, guess, step)

    def settled(self, known: KnownStep, at_largest: bool = False) -> Forecast:
        """Return the plans that a step takes now that it is known, at its latest sizes or at its largest."""
        calls = known.largest if at_largest else known.latest
        found = known.forecasts.get(key := (calls[0].graph, calls[0].values, 0))
        if not found or [c and (c.graph, c.values) for c in found.calls] != [(c.graph, c.values) for c in calls]:
            with planning():
                found = known.forecasts[key] = self.forecast(self.predictor.as_in(known, calls), known.events, known)
        return found

    def reported(self, known: KnownStep) -> Forecast:
        """Return the settled plans of a step, with the figures that they have at its latest sizes."""
        with planning():
            return nearby_sizes.priced(self.settled(known), known, self.job.gradients)

    def as_it_ran(self, step: Step, known: KnownStep) -> tuple[StepModel, bool]:
        """Return the model of a step that has ended, and whether it kept gradients that its plans expected freed."""
        now = [each.conditions.released for each in self.predictor.as_in(known, step.calls)]
        kept_more = any(not call.conditions.released <= released for call, released in zip(step.calls, now))
        calls = [
            call.under(call.conditions._replace(released=released)) if kept_more else call
            for call, released in zip(step.calls, now)
        ]
        return model_of(calls, known.events, 0, known, self.job.gradients)[0], kept_more

    def under(self, call: PlannedCall, conditions: Conditions) -> PlannedCall:
        """Return a call's plan under other conditions, with any functions compiled that those need."""
        with built_together():
            call.graph.program.compile(call.lowered, conditions)
        return call.under(conditions)

    def forecast(
        self, calls: Sequence[AnyCall], events: Sequence[Event], basis: KnownStep | Guess, step: Step | None = None
    ) -> Forecast:
        """Plan the calls that are `Expected`. Calls of `step` that are in flight drop saved values if that helps."""
        shared = (
            c.graph.plan_under_hooks(c.values) if step and isinstance(c, Expected) and c.shares_plan else None
            for c in calls
        )
        return with_stack_space(
            self._forecast, [plan or call for plan, call in zip(shared, calls)], events, basis, step
        )

    def _forecast(
        self, calls: list[AnyCall], events: Sequence[Event], basis: KnownStep | Guess, step: Step | None
    ) -> Forecast:
        """Choose plans on estimates, compile the code that they need, and choose again until nothing changes."""
        budget, past = self.job.budget, len(step.events) if step else 0
        # A reading of the device already includes what earlier steps hold.
        held = step.held_from_before() if step and not budget.is_for_the_job else 0
        exact = {stage_of(n): call for n, call in enumerate(calls) if isinstance(call, Expected) and call.growth == 1}
        distinct = dict.fromkeys((call.graph.program, call.conditions) for call in exact.values())
        with built_together():
            for program, conditions in distinct:
                program.compile(program.lowered(conditions, 0), conditions)
        has_searched, state = False, self.job.state_to_come(calls[0].graph)
        while True:
            model, growth = model_of(calls, events, past, basis, self.job.gradients)
            limit, is_binding = self.limits.of(model, calls, basis, step if past else None)
            share = model.share_for_a_guess
            if share and isinstance(basis, Guess) and basis.rest and limit.bytes:
                share -= basis.rest.possible_bytes / limit.bytes
            model = replace(model, held_bytes=held, share_for_a_guess=share)
            taken = self.job.taken_since_the_start(calls[0].graph) if past else 0
            limit = lowered(limit, taken - (step.forecast.taken_bytes if step else 0))
            room = (limit.bytes or 0) - held - sum(plan.held_bytes for plan in model.chosen.values())
            if not budget.is_relative and sum(p.measure_within(room, c.sizes) for p, c in distinct):
                continue
            found = plan_with_slack(model, lowered(limit, state), basis, finds_slack=not past)
            found = found._replace(limit=lowered(found.limit, -state))
            if _prepare(exact, found):
                continue
            graphs_fit = found.fits or not is_binding or _graphs_fit(model, found)
            goes_on = graphs_fit or past or (budget.kind == "auto" and with_less_slack(found))
            # A refusal has to name what a new run at these sizes would reach.
            if goes_on or has_searched or not sum(p.search_at(c) for p, c in distinct):
                break
            has_searched = True
        if step and is_binding and not found.fits and (lower := giving_back.plan(model, found, step)):
            if _prepare(exact, lower.found):
                return self._forecast(calls, events, basis, step)
            giving_back.apply(lower, step)
            calls[: len(step.calls)] = step.calls
            found, graphs_fit = lower.found, lower.found.fits or graphs_fit
        if budget.kind == "auto" and not found.fits and (tight := with_less_slack(found)):
            found, graphs_fit = tight, True
        planned = _with_plans(calls, found)
        new = [call for number, call in enumerate(planned) if call and stage_of(number) in exact]
        if not budget.is_relative and model.share_for_a_guess is None:
            giving_back.allow_for(new, found)
        forecast = Forecast(
            planned,
            events,
            model.stages,
            peak_bytes=found.peak_bytes + sum(call.spare_bytes for call in new),
            baseline_peak_bytes=model.baseline_peak,
            limit=found.limit if is_binding or budget.kind != "min" else Limit(),
            fits=found.fits or not is_binding,
            graphs_fit=graphs_fit,
            is_guess=isinstance(basis, Guess),
            growth=growth,
            is_binding=is_binding,
            taken_bytes=taken,
        )
        forecast.repeats = _repeats(forecast, model.share_for_a_guess or 0)
        return forecast


def _prepare(calls: dict[int, Expected], found: StepPlan) -> bool:
    """Measure and compile what these plans need. Return whether that may have changed their memory."""
    has_changed = False
    with built_together():
        for call, choice in {(call, found.choices[index]): None for index, call in calls.items()}:
            program, conditions = call.graph.program, call.conditions
            variant = program.lowered(conditions, choice.variant.number)
            is_measured = program.measure_within(choice.plan.peak_bytes, conditions.sizes)
            has_changed |= is_measured or program.compile(variant, conditions)
    return has_changed


def _with_plans(calls: Sequence[AnyCall], found: StepPlan) -> list[PlannedCall | None]:
    """Give each call its plan, or None if it is expected to be traced again. Equal calls and plans share an object."""

    @cache
    def with_plan(call: Expected, choice: Choice) -> PlannedCall:
        graph, values, shares_plan, conditions, _ = call
        variant = graph.program.lowered(conditions, choice.variant.number)
        return PlannedCall(graph, values, shares_plan, conditions, variant, choice.plan)

    planned: list[PlannedCall | None] = []
    for number, call in enumerate(calls):
        if isinstance(call, PlannedCall):
            planned.append(call)
        else:
            planned.append(with_plan(call, found.choices[stage_of(number)]) if call.growth == 1 else None)
    return planned


def _repeats(forecast: Forecast, share_for_the_fastest: float) -> int:
    """Return how many more calls like the last of a guess have room for its plan, and so need no planning."""
    last = forecast.calls[-1]
    if not (forecast.is_guess and last and last.graph.has_backward and isinstance(forecast.events[-1], Forward)):
        return 0
    if not forecast.is_binding:
        return MOST_FORECASTS
    most, variant = (
        (forecast.limit.bytes or 0) * (share_for_the_fastest if forecast.is_fastest else 1),
        last.choice.variant,
    )
    each = max(last.plan.held_bytes + variant.kept_gradient_bytes + variant.output_bytes, 1)
    return max(int((most - forecast.peak_bytes) // each), 0)


def _graphs_fit(model: StepModel, found: StepPlan) -> bool:
    """Return whether the step would fit if it ran no uncompiled code. A step that would is never refused."""
    # The step's own peak would also count the gradients of uncompiled code's parameters.
    if len(model.calls) == 1 and found.choices:
        return all(choice.plan.peak_bytes <= (found.limit.bytes or 0) for choice in found.choices.values())
    alone = model.compiled_only()
    return alone.peak({index: choice.plan for index, choice in found.choices.items()}) <= (found.limit.bytes or 0) or (
        alone != model and plan_step(alone, found.limit, finds_slack=False).fits
    )
