"""The text of the line that is logged for a plan, of warnings about memory, and of a refusal."""

from collections import Counter
from collections.abc import Iterable

from remat.errors import BudgetError
from remat.plan.budget import Capacity
from remat.reporting.model import GraphReport
from remat.util.units import size_text

MOST_LISTED = 4  # A message lists this many parts of a peak, so that they fit on a line.
WORTH_TELLING = 0.01  # A gain of less than this share of the device is not worth a change to the user's set-up.
COMPILE_MORE = "Compile the whole model with its loss, and see TORCH_LOGS=graph_breaks for code that Dynamo skips."
NOTHING_REACHED = "No part of the model reached remat"
SMALLER_BATCH = "Use a smaller batch or a larger budget."


def plan_line(graph: GraphReport) -> str:
    extra_flops = graph.extra_flops / (graph.flops or 1)
    return f"{graph.name}: {plan_figures(graph.peak_bytes, graph.budget_bytes, graph.baseline_peak_bytes, extra_flops)}"


def plan_figures(peak: int, budget: int | None, baseline: int, extra_flops: float) -> str:
    """Return a plan's figures in under 100 characters. Trainer's progress bar would leave out a longer text."""
    within = "" if budget is None else f" {'in' if peak <= budget else 'over'} a budget of {size_text(budget)}"
    return (
        f"peak {size_text(peak)}{within} ({size_text(baseline)} with nothing recomputed), {extra_flops:.1%} extra FLOPs"
    )


def mostly_uncompiled(held: float, cure: str) -> str:
    return (
        f"Most of this step's memory, about {size_text(held)}, is held by code that remat did not compile, "
        f"where it cannot be fitted to the budget. {cure}"
    )


def over_the_budget(budget: int, measured: int, live: Counter[str], mostly: bool, cure: str) -> str:
    """Return the warning for a step that no plan can fit. `mostly` says that uncompiled code holds the most."""
    return (
        f"No plan keeps this step within the budget of {size_text(budget)}. It was measured at {size_text(measured)}, "
        f"with up to {_listed(live)} "
        + ("Most of this step's memory is out of remat's reach. " if mostly else "")
        + cure
    )


def step_over_the_budget(budget: int, peak: int) -> str:
    return (
        f"This step needs {size_text(peak)}, which is over the budget of {size_text(budget)}. It runs on the lowest "
        "plans that are open to it. The next one like it will keep the budget, or be refused with a budget that holds."
    )


def expected_over_the_budget(budget: int, peak: int) -> str:
    return (
        f"This step is expected to take {size_text(peak)}, over the budget of {size_text(budget)}, since the code that "
        "remat did not compile grows with its inputs. Compile the whole model with its loss, or use a smaller batch."
    )


def output_over_the_budget(budget: int, size: int) -> str:
    return (
        f"This step may go over the budget of {size_text(budget)}, because it reads a lazy output of {size_text(size)} "
        "whole. remat has dropped what it could, and will measure the next step and plan for the read."
    )


def measured_over_the_budget(budget: int, measured: int) -> str:
    return (
        f"A step was measured at {size_text(measured)}, over the budget of {size_text(budget)}, because code that "
        "remat did not compile took more than before. Later steps are planned for that."
    )


def blocks_over_the_budget(budget: int, peak: int) -> str:
    return (
        f"A step took {size_text(peak)}, over the budget of {size_text(budget)}, with the model's blocks compiled one "
        "by one. From the next step on, the model is compiled whole."
    )


def dynamos_reason(obstacle: tuple[str, str]) -> str:
    return f"Dynamo could not compile {obstacle[0]}. Its reason:\n{obstacle[1]}"


def not_one_graph(obstacle: tuple[str, str]) -> str:
    return f"{obstacle[0]} is compiled in parts. Dynamo could not trace it whole: {obstacle[1].splitlines()[0]}"


def checkpointed_instead(obstacle: tuple[str, str], is_checkpointed: bool) -> str:
    instead = "is checkpointed" if is_checkpointed else "runs as it is, since a checkpoint might change its arguments"
    return f"Each {obstacle[0]} {instead}. Dynamo could not compile it: {obstacle[1].splitlines()[0]}"


def no_backward_over_the_budget(graph: GraphReport) -> str:
    start = (
        f"{graph.name} has no backward, and needs {size_text(graph.peak_bytes)}, which is over the budget of "
        f"{size_text(graph.budget_bytes or 0)}. It runs all the same. "
        f"Live at that peak: {_listed(graph.live_at_peak())}"
    )
    return " ".join([start, *graph.advice])


def gradients_stayed(budget: int, peak: int) -> str:
    return (
        f"This step took up to {size_text(peak)}, over the budget of {size_text(budget)}, because it kept gradients "
        "that were expected to be freed as they left the backward. Later steps are planned for that."
    )


def optimizer_peaks(name: str, gradients: int, temporaries: int) -> str:
    return (
        f"The optimizer's own step is this job's peak, which no plan can lower: {name} took {size_text(temporaries)} "
        f"of temporaries beside {size_text(gradients)} of gradients. With fused=True, torch's Adam, AdamW and SGD "
        "take none. Stepping each parameter in a register_post_accumulate_grad_hook also frees the gradients."
    )


def tensors_not_found() -> str:
    return (
        "remat cannot find this process's tensors, so the total leaves some of them out. That happens after "
        "gc.freeze(). Give a budget in bytes instead."
    )


def nothing_planned(obstacle: tuple[str, str] | None) -> str:
    start = (
        "remat has not planned a training graph. torch.compile works at the first call, so run a step first, with "
        "gradients enabled. If you have:"
    )
    if obstacle:
        return f"{start} {dynamos_reason(obstacle)}"
    return (
        f"{start} model.compile() compiles nothing for torch's own containers, such as nn.Sequential; use "
        "remat.compile(model), or torch.compile(model, backend='remat') and call what it returns."
    )


def nothing_compiled(of_a_block: tuple[str, str] | None, of_the_model: tuple[str, str] | None) -> str:
    """Return the warning for a model of which nothing was compiled.

    Each argument names code that Dynamo could not compile, with its reason. A block with such code is checkpointed.
    """
    how = "no budget, and with its blocks checkpointed" if of_a_block else "no budget and no checkpointing"
    obstacle = of_a_block or of_the_model
    why = dynamos_reason(obstacle) if obstacle else "Its blocks were never called, or torch.compile is turned off."
    return f"{NOTHING_REACHED}, so it trains with {how}. {why}"


def own_checkpointing() -> str:
    return (
        "This model still has its own gradient checkpointing on. It recomputes every block whatever the budget, "
        "and can keep blocks from reaching remat. Call model.gradient_checkpointing_disable(), or use remat.compile."
    )


def near_the_limit(name: str) -> str:
    return (
        f"Dynamo has nearly reached its limit of compilations for {name}. Past it, new inputs run "
        "eagerly, with no budget. Declare sizes with torch._dynamo.mark_dynamic(tensor, dim, max=...), or raise "
        "torch._dynamo.config.recompile_limit."
    )


def not_measurable() -> str:
    return (
        "remat cannot measure a step whose forward and backward are called on different threads. The budget covers "
        "its compiled graphs, and not the code around them."
    )


def _listed(live: Counter[str]) -> str:
    parts = [f"{size_text(size)} in {name}" for name, size in live.most_common(MOST_LISTED)]
    return ", ".join(parts) + (", ..." if len(live) > MOST_LISTED else ".")


def capacity_note(capacity: Capacity) -> str:
    reserves = ", ".join(f"{size_text(size)} {use}" for use, size in capacity.reserves.items())
    state = "" if capacity.has_run else "An optimizer's state is counted once it exists."
    start = f"The budget is the device's {size_text(capacity.total)}, less {reserves}."
    return " ".join(filter(None, [start, state, slack_advice(capacity)]))


def slack_advice(capacity: Capacity) -> str:
    gain = capacity.gain_from_expandable_segments()
    if gain < max(WORTH_TELLING * capacity.total, 1):
        return ""
    return f"PYTORCH_ALLOC_CONF=expandable_segments:True would cut the allocator's slack by {size_text(gain)}."


def refusal(
    budget: int,
    lowest: int,
    baseline: int,
    live: Counter[str],
    capacity: Capacity | None = None,
    advice: Iterable[str] = (),
) -> BudgetError:
    """Return the error for a budget that no plan fits. `capacity` is what the budget was derived from, if it was."""
    enough = size_text(lowest, round_up=True)
    cure = f'Pass options={{"budget": "{enough.replace(" ", "")}"}} or "min", or use a smaller batch.'
    if capacity:  # A larger budget would only run out of memory.
        total = size_text(capacity.total_for(lowest), round_up=True).replace(" ", "")
        cure = f'{capacity_note(capacity)} The lowest peak needs a device of "{total} total".'
        cure += "\nFree memory on the device, or use a smaller batch."
    # accelerate's `find_executable_batch_size` tries a smaller batch after an error that has these words.
    return BudgetError(
        f"no plan fits a budget of {size_text(budget)}{', so the step would run out of memory' * bool(capacity)}. "
        f"The lowest peak is {enough} ({size_text(baseline)} with nothing recomputed).\n"
        f"Live at that peak: {_listed(live)}\n" + "".join(f"{line}\n" for line in advice) + cure,
        lowest,
    )
