"""Gives a step at new sizes the plans of a larger one, since costing every plan again can take longer than the step."""

from collections.abc import Sequence
from dataclasses import replace

from remat.step.graph import PlannedCall
from remat.step.history import WORTH_MEASURING, KnownStep
from remat.step.models import Expected, model_of
from remat.step.observe.gradients import GradientHistory
from remat.step.running import Forecast

NEAR = 15 / 16  # A plan that recomputes serves sizes down to this share of its own, at which it wastes little time.
# Workspaces need not shrink with the sizes. So a step's memory is left uncomputed at its own sizes only if the larger
# step takes at most this share of the limit.
AMPLE = 1 / 2


def forecast_for(calls: Sequence[Expected], known: KnownStep, gradients: GradientHistory) -> Forecast | None:
    """Return the forecast of a step that has not begun, if the plans of a larger one that is remembered will do."""
    found = (forecast for forecast in known.whole_forecasts if _may_serve(forecast, calls))
    larger = min(found, key=lambda forecast: (not forecast.is_fastest, forecast.baseline_peak_bytes), default=None)
    if not larger or all(call.values == old.values for call, old in zip(calls, larger.planned)):
        return larger
    pairs = list(zip(calls, larger.planned))
    planned = {
        (call, old): replace(old, values=call.values, conditions=call.conditions, larger=old)
        for call, old in dict.fromkeys(pairs)
    }
    if not all(
        call.graph.program.ranges.is_within(call.conditions.sizes, old.conditions.sizes) for call, old in planned
    ):
        return None
    forecast = replace(larger, calls=[planned[pair] for pair in pairs], is_priced=False)
    room = larger.limit.bytes or larger.peak_bytes
    if larger.is_fastest and larger.peak_bytes <= AMPLE * room and larger.growth <= WORTH_MEASURING:
        return forecast
    forecast = priced(forecast, known, gradients)
    return forecast if forecast.peak_bytes <= room else None


def priced(forecast: Forecast, known: KnownStep, gradients: GradientHistory) -> Forecast:
    """Return the forecast with the figures that its plans have at its own sizes."""
    if forecast.is_priced:
        return forecast
    model, growth = model_of(forecast.planned, forecast.events, 0, known, gradients)
    return replace(
        forecast,
        stages=model.stages,
        peak_bytes=model.peak({}),
        baseline_peak_bytes=model.baseline_peak,
        growth=growth,
        is_priced=True,
    )


def _may_serve(forecast: Forecast, calls: Sequence[Expected]) -> bool:
    """Return whether these are plans that were chosen for the same calls at larger sizes, and are worth keeping."""
    if not (forecast.fits and len(forecast.planned) == len(calls)):
        return False
    least = 0 if forecast.is_fastest else NEAR
    return all(_is_smaller(call, old, least) for call, old in zip(calls, forecast.planned))


def _is_smaller(call: Expected, old: PlannedCall, least: float) -> bool:
    return (
        call.graph is old.graph
        and call.growth == 1
        and not (old.larger or call.shares_plan or old.shares_plan)
        and all(least * before <= value <= before for value, before in zip(call.values, old.values))
        and call.conditions[1:] == old.conditions[1:]
    )
