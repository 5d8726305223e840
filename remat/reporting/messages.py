"""The line that is logged for a plan, and the refusal of a budget."""

from collections import Counter

from remat.errors import BudgetError
from remat.reporting.model import GraphReport
from remat.units import size_text

MOST_LISTED = 4


def plan_line(graph: GraphReport) -> str:
    budget = "" if graph.budget_bytes is None else f" in a budget of {size_text(graph.budget_bytes)}"
    return (
        f"{graph.name}: peak {size_text(graph.peak_bytes)}{budget} "
        f"({size_text(graph.baseline_peak_bytes)} with nothing recomputed), "
        f"{graph.extra_flops / (graph.flops or 1):.1%} extra FLOPs"
    )


def refusal(budget: int, lowest: int, baseline: int, live: Counter[str], device: str = "") -> BudgetError:
    """`device` says how the budget came from the device's size, if it did."""
    parts = [f"{size_text(size)} in {name}" for name, size in live.most_common(MOST_LISTED)]
    enough = size_text(lowest, round_up=True)
    return BudgetError(
        f"no plan fits a budget of {size_text(budget)}. "
        f"The lowest peak is {enough} ({size_text(baseline)} with nothing recomputed).\n"
        f"Live at that peak: {', '.join(parts)}{', ...' if len(live) > MOST_LISTED else '.'}\n"
        f'Pass options={{"budget": "{enough.replace(" ", "")}"}} or "min", or use a smaller batch.'
        + (device and f"\n{device}"),
        lowest,
    )
