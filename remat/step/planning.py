"""Chooses the plans of a live step: it makes the step's model, calls `plan_step`, and compiles what the plans need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from remat.adapter.autograd import hooks_of
from remat.adapter.cpp_kernels import built_together
from remat.adapter.recorder import not_recorded
from remat.adapter.tracing import outside_the_step
from remat.compiler.lowered import Conditions
from remat.plan.budget import Budget, Limit, limit_of
from remat.plan.candidates import Choice
from remat.plan.stages import Phase
from remat.plan.step import StepModel, StepPlan, plan_step
from remat.step import giving_back
from remat.step.graph import CompiledGraph, PlannedCall, Values
from remat.step.history import History, KnownStep, inherited, size_of
from remat.step.job import Job
from remat.step.model_call import current_call
from remat.step.models import ROOMY, AnyCall, Expected, Guess, model_of, size_at, size_of_parts
from remat.step.observe.frame import Scope, rest_of_step
from remat.step.running import Event, Forecast, Step
from remat.util.garbage import collecting_seldom
from remat.util.stack import with_stack_space

MOST_FORECASTS = 512  # Each kind of step remembers its plans for this many sets of sizes.
MOST_STATE = 4  # An optimizer's state is at most this many times its parameters: two fp32 moments of weights in bf16.
WORTH_NEW_SLACK = 1.25  # The allocator's slack is found again for a step that has grown by this factor.


@contextmanager
def planning() -> Iterator[None]:
    """Planning runs in the middle of the user's step, and is no part of it."""
    with not_recorded(), outside_the_step(), collecting_seldom():
        yield


class Planner:
    def __init__(self, budget: Budget, job: Job, history: History) -> None:
        self.budget, self.job, self.history = budget, job, history

    def remembered(self, step: Step, graph: CompiledGraph, values: Values, event: Event) -> Forecast | None:
        """Return the plans that were made when a step last came to this call in the same way."""
        if step.calls:
            step.known = self.history.predict([*step.events, event], step.known) or step.known
        forecasts, key = self._place(step, graph, values, event)
        return forecasts.get(key)

    def _place(
        self, step: Step, graph: CompiledGraph, values: Values, event: Event
    ) -> tuple[dict[Any, Forecast], object]:
        """Return where the plans from this call on are kept. A guess, or a step that has lost room, keeps none."""
        held = sum(call.planned.plan.held_bytes for call in step.still_carried()) if step.carried else 0
        held += step.piled_bytes
        if not step.calls:
            if step.known:
                return step.known.forecasts, (graph, values, held)
            capacity = self.job.capacity(graph, None)
            return {} if graph.has_backward else self.history.evaluations, (
                graph,
                values,
                held,
                capacity,
                self.history.latest,
            )
        if not (step.known and step.known.begins_with([*step.events, event])) or self.job.taken_since_the_start(graph):
            return {}, None
        return step.known.forecasts, (graph, values, held, *step.calls)

    def from_call(
        self, step: Step, graph: CompiledGraph, values: Values, event: Event, args: Sequence[Any]
    ) -> Forecast:
        """Plan a step from the call that is about to be made. A remembered step may tell what will follow it."""
        number, known, before = len(step.calls), step.known, list(step.calls)
        if known and known.begins_with([*step.events, event]):
            call = self.expected(graph, values, event[3], known, number)
            calls: list[AnyCall] = [*step.calls, call, *self.following(known, number, call)]
            forecast = self.forecast(calls, known.events, known, step)
        else:
            forecast = self._guess(step, self.expected(graph, values, event[3], None, number), event, args)
        if not number and self.job.read_again(graph, forecast.peak_bytes):
            self.history.forget_plans()
            return self.from_call(step, graph, values, event, args)
        forecasts, key = self._place(step, graph, values, event)
        if len(forecasts) >= MOST_FORECASTS:
            forecasts.clear()
        if step.calls == before and not (number and forecast.taken_bytes):  # No call has given memory back.
            forecasts[key] = forecast
        return forecast

    def _guess(self, step: Step, call: Expected, event: Event, args: Sequence[Any]) -> Forecast:
        graph, model_call = call.graph, current_call.get()
        is_by_blocks = model_call and not model_call.strategy.is_whole
        rest = rest_of_step(graph.frame, args, model_call) if model_call and is_by_blocks and not step.known else None
        repeats = rest.calls if rest and graph.has_backward else 1
        events = [*step.events, event, *((*event[:2], object(), event[3]) for _ in range(repeats - 1))]

        def planned(released: frozenset[int]) -> Forecast:
            each = call._replace(conditions=call.conditions._replace(released=released))
            calls: list[AnyCall] = [*step.calls, *[each] * repeats]
            fixed = inherited(step.known, step.calls[0].size if step.calls else 0, len(calls))
            return self.forecast(calls, events, Guess(fixed, rest), step)

        if not graph.has_backward or self.job.gradients.released_in(graph.frame.key) is not None:
            return planned(call.conditions.released)
        # No backward has shown what becomes of the gradients. Those that are there already will be added to.
        trained = {position: args[position] for position in graph.frame.trained}
        added = frozenset(n for n, leaf in trained.items() if leaf.grad is not None and self.budget.is_for_the_job)
        hooked = frozenset(position for position, leaf in trained.items() if hooks_of(leaf))
        if hooked and self.budget.kind == "min":
            return planned(added | hooked)
        # A hook may free its gradient. If it is an optimizer, it makes its state inside this first backward.
        found, state = planned(added), MOST_STATE * graph.frame.trained_bytes * self.budget.is_of_a_device
        return planned(added | hooked) if hooked and found.peak_bytes + state > (found.limit.bytes or 0) else found

    def revised(self, step: Step, event: Event | None) -> Forecast:
        """Plan the rest of a step again, when something unforeseen has turned up in a call that has been made."""
        events = [*step.events, *filter(None, [event])]
        for call in step.alive() if event and event[3] else ():  # A backward retains all of its graph, or none of it.
            step.calls[call.number] = call.planned = call.planned.under(call.planned.conditions._replace(retained=True))
        if known := self.history.predict(events, step.known):
            calls: list[AnyCall] = [*step.calls, *self.as_in(known, known.latest, len(step.calls))]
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
                found = known.forecasts[key] = self.forecast(self.as_in(known, calls), known.events, known)
        return found

    def as_it_ran(self, step: Step, known: KnownStep) -> tuple[StepModel, bool]:
        """Return the model of a step that has ended, and whether it kept gradients that its plans had as freed."""
        now = [each.conditions.released for each in self.as_in(known, step.calls)]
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

    def expected(
        self, graph: CompiledGraph, values: Values, shares_plan: bool, known: KnownStep | None, number: int
    ) -> Expected:
        """Return a call under the conditions that earlier ones lead one to expect."""
        released = (
            graph.positions(self.job.gradients.released_in(graph.frame.key)) if graph.has_backward else frozenset()
        )
        retained = number in known.retained if known else graph.history.retains and graph.has_backward
        absent = frozenset() if graph.history.uses_all_outputs else graph.program.likely_unused
        is_whole = graph.frame.scope is Scope.WHOLE or not graph.has_backward
        is_alone = len(known.latest) == 1 if known else is_whole and not number
        return Expected(
            graph, values, shares_plan, Conditions(graph.sizes(values), released, retained, absent, is_alone)
        )

    def as_in(self, known: KnownStep, calls: Sequence[PlannedCall], start: int = 0) -> list[Expected]:
        """Return these calls of a remembered step, from one on, with no plans."""
        return [self.expected(c.graph, c.values, c.shares_plan, known, n) for n, c in enumerate(calls) if n >= start]

    def following(self, known: KnownStep, number: int, call: Expected) -> list[Expected]:
        """Predict the calls after one at new sizes. A size that was equal to one of its own changes with it."""
        before = known.latest[number]
        if (call.graph, call.values) == (before.graph, before.values):
            return self.as_in(known, known.latest, number + 1)
        changes = dict(zip(before.values, call.values)) if call.graph is before.graph else {}
        growth, found = size_at(call.graph, call.conditions) / max(before.size, 1), []
        for later, old in enumerate(known.latest[number + 1 :], number + 1):
            if (old.graph, old.values) == (before.graph, before.values):
                found.append(self.expected(call.graph, call.values, old.shares_plan, known, later))
            else:
                values = tuple(changes.get(value, value) for value in old.values)
                each = self.expected(old.graph, values, old.shares_plan, known, later)
                found.append(each._replace(growth=growth) if values == old.values else each)
        return found

    def forecast(
        self, calls: Sequence[AnyCall], events: Sequence[Event], basis: KnownStep | Guess, step: Step | None = None
    ) -> Forecast:
        """Plan the calls that are `Expected`. Those of a `step` that are in flight give memory back if that helps."""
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
        past = len(step.events) if step else 0
        carried = step.still_carried() if step else []
        counts_carried = not self.budget.is_for_the_job  # A reading of the device has them already.
        held = sum(call.planned.plan.held_bytes for call in carried) * counts_carried
        held += step.piled_bytes if step else 0
        open_calls = {2 * number + 1: call for number, call in enumerate(calls) if isinstance(call, Expected)}
        exact = {index: call for index, call in open_calls.items() if call.growth == 1}
        distinct = dict.fromkeys((call.graph.program, call.conditions) for call in exact.values())
        with built_together():
            for program, conditions in distinct:
                program.compile(program.lowered(conditions, 0), conditions)
        has_searched = False
        while True:
            model, growth = model_of(calls, events, past, basis, self.job.gradients)
            limit, is_binding = self._limit(model, calls, basis, step if past else None)
            share = model.share_for_a_guess
            if share and isinstance(basis, Guess) and basis.rest and limit.bytes:
                share -= basis.rest.possible_bytes / limit.bytes
            model = replace(model, held_bytes=held, share_for_a_guess=share)
            taken = self.job.taken_since_the_start(calls[0].graph) if past else 0
            limit = _lowered(limit, taken - (step.forecast.taken_bytes if step else 0))
            room = (limit.bytes or 0) - held - sum(plan.held_bytes for plan in model.chosen.values())
            if not self.budget.is_relative and sum(p.measure_within(room, c.sizes) for p, c in distinct):
                continue
            found = self._planned(model, limit, calls, basis, finds_slack=not past)
            if self._prepare(exact, found):
                continue
            if found.fits or not is_binding:
                graphs_fit = True
                break
            graphs_fit = _graphs_fit(model, found)
            # A refusal has to name what a new run at these sizes would reach.
            if graphs_fit or has_searched or past or not sum(p.search_at(c) for p, c in distinct):
                break
            has_searched = True
        if not found.fits and is_binding and step:
            lower = giving_back.plan(model, found, step, carried, counts_carried)
            if lower and not self._prepare(exact, lower.found):
                giving_back.apply(lower, step)
                calls[: len(step.calls)] = step.calls
                found, graphs_fit = lower.found, lower.found.fits or graphs_fit
            elif lower:
                return self._forecast(calls, events, basis, step)
        planned = self._with_plans(calls, found, model)
        peak = found.peak_bytes + sum(c.spare_bytes for n, c in enumerate(planned) if c and 2 * n + 1 in open_calls)
        shown = found.limit if is_binding or self.budget.kind != "min" else Limit()
        fits, is_guess = found.fits or not is_binding, isinstance(basis, Guess)
        forecast = Forecast(
            planned, events, model.stages, peak, model.baseline_peak, shown, fits, graphs_fit, is_guess, growth
        )
        forecast.is_binding, forecast.taken_bytes = is_binding, taken
        if is_guess and (last := planned[-1]) and last.graph.has_backward and events[-1][0] is Phase.FORWARD:
            most = (found.limit.bytes or 0) * ((model.share_for_a_guess or 0) if forecast.is_fastest else 1)
            each = max(
                last.plan.held_bytes + last.choice.variant.kept_gradient_bytes + last.choice.variant.output_bytes, 1
            )
            forecast.repeats = max(int((most - peak) // each), 0) if is_binding else MOST_FORECASTS
        return forecast

    def _limit(
        self, model: StepModel, calls: Sequence[AnyCall], basis: KnownStep | Guess, step: Step | None
    ) -> tuple[Limit, bool]:
        """Return the limit, and whether a step that is over it has missed the budget."""
        budget, graph = self.budget, calls[0].graph
        if budget.is_of_a_device and step:  # The device has the step's own values on it by now.
            return step.forecast.limit, True
        capacity = self.job.capacity(graph, basis.parameters if isinstance(basis, KnownStep) else None)
        limit = limit_of(budget, model.baseline_peak, capacity)
        if not budget.is_relative:
            return limit, True
        if not graph.has_backward:  # It gets what the budget came to for the training step.
            return self._limit_at_largest(self.history.latest) if self.history.latest else limit, budget.kind == "share"
        if isinstance(basis, Guess):  # A share is of the whole step.
            return limit, budget.kind == "share" and len(calls) == 1 and graph.frame.scope is not Scope.PART
        size = size_of_parts(model.calls.values())
        return self._limit_at_largest(basis) if size < size_of(basis.largest) else limit, budget.kind == "share"

    def _limit_at_largest(self, known: KnownStep) -> Limit:
        if known.limit_at_largest is None:
            model, _ = model_of(self.as_in(known, known.largest), known.events, 0, known, self.job.gradients)
            limit = limit_of(self.budget, model.baseline_peak, None)
            known.limit_at_largest = limit if limit.bytes is not None else Limit(plan_step(model, limit).peak_bytes)
        return known.limit_at_largest

    def _planned(
        self, model: StepModel, limit: Limit, calls: Sequence[AnyCall], basis: KnownStep | Guess, finds_slack: bool
    ) -> StepPlan:
        """A step keeps the slack that was found for a larger one, unless nothing fits beside that."""
        capacity = limit.capacity
        if not (finds_slack and capacity and capacity.allocator and isinstance(basis, KnownStep)):
            return plan_step(model, limit, finds_slack)
        size = size_of_parts(model.calls.values())
        earlier, its_size = basis.slack or (capacity, 0)
        is_smaller = size * WORTH_NEW_SLACK < its_size
        if is_smaller or (basis.slack_is_current and size <= its_size * WORTH_NEW_SLACK):
            slack = round(earlier.gpu_slack * max(size / its_size, 1))
            kept = Limit(capacity=replace(capacity.with_slack_of(earlier), gpu_slack=slack))
            if (found := plan_step(model, kept, finds_slack=False)).fits:
                return found
        found = plan_step(model, limit)
        if not is_smaller and found.limit.capacity:
            basis.slack, basis.slack_is_current = (found.limit.capacity, max(int(size), 1)), True
        return found

    def _prepare(self, calls: dict[int, Expected], found: StepPlan) -> bool:
        """Measure and compile what these plans need. Return whether that may have changed their memory."""
        has_changed = False
        with built_together():
            for call, choice in {(call, found.choices[index]): None for index, call in calls.items()}:
                program, conditions = call.graph.program, call.conditions
                lowered = program.lowered(conditions, choice.variant.number)
                is_measured = program.measure_within(choice.plan.peak_bytes, conditions.sizes)
                has_changed |= is_measured or program.compile(lowered, conditions)
        return has_changed

    def _with_plans(self, calls: Sequence[AnyCall], found: StepPlan, model: StepModel) -> list[PlannedCall | None]:
        made: dict[tuple[Expected, Choice], PlannedCall] = {}
        planned: list[Any] = []
        for number, call in enumerate(calls):
            if isinstance(call, Expected) and call.growth == 1:
                if (key := (call, found.choices[2 * number + 1])) not in made:
                    graph, values, shares_plan, conditions, _ = call
                    lowered, size = graph.program.lowered(conditions, key[1].variant.number), size_at(graph, conditions)
                    made[key] = PlannedCall(
                        graph,
                        values,
                        shares_plan,
                        conditions,
                        lowered,
                        key[1].plan,
                        size,
                        graph.program.candidates(conditions).baseline.peak_bytes,
                    )
                planned.append(made[key])
            else:
                planned.append(call if isinstance(call, PlannedCall) else None)
        limit = found.limit.bytes
        if (
            limit
            and not self.budget.is_relative
            and model.share_for_a_guess is None
            and found.peak_bytes > ROOMY * limit
        ):
            spare = {call: giving_back.spare_bytes(call) for call in made.values()}
            if found.peak_bytes + sum(spare.get(call, 0) for call in planned) <= limit:
                for call, size in spare.items():
                    call.spare_bytes = size
        return planned


def _lowered(limit: Limit, size: int) -> Limit:
    return Limit(capacity=replace(limit.capacity, in_use=limit.capacity.in_use + size)) if limit.capacity else limit


def _graphs_fit(model: StepModel, found: StepPlan) -> bool:
    """Return whether the step would fit if it ran no uncompiled code. Only then is it not refused."""
    if len(model.calls) == 1 and found.choices:  # The parameters of other code get gradients too.
        return all(choice.plan.peak_bytes <= (found.limit.bytes or 0) for choice in found.choices.values())
    alone = model.compiled_only()
    return alone.peak({index: choice.plan for index, choice in found.choices.items()}) <= (found.limit.bytes or 0) or (
        alone != model and plan_step(alone, found.limit, finds_slack=False).fits
    )
