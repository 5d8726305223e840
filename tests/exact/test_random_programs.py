"""Random programs at random budgets give the results of their joint graph run as it is, within the budget.

On a GPU, Inductor draws its own random numbers, so the reference there is its code with nothing recomputed. Under
Inductor each is run a second time, from the cache, and an untiled plan has to give the bits of the fastest one.

REMAT_SEED is the first seed, REMAT_EXAMPLES how many follow, and REMAT_COMPILER the compiler. Each test takes a batch
of seeds, so `pytest -n` shares out a long run.
"""

import copy
import os
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import remat
from remat.adapter import aot, dynamo
from remat.adapter.ops import op_name
from remat.backend import Compilation
from remat.compiler.lowered import Conditions
from remat.options import parse_options
from remat.passes.fx.nodes import producer, val
from remat.plan.budget import Budget
from remat.plan.graph import Action
from remat.runtime.calls import WEIGHT_CHANGED
from remat.step.coordinator import Coordinator
from remat.step.planning import planning
from tests.exact.checks import assert_close_where_finite, default_dtype, ignore_overruled
from tests.exact.programs import EDITABLE, ROW_DIMENSIONS, UNREAD_WEIGHTS, random_program

SEEDS_IN_A_BATCH = 50
FEWEST_THAT_RECOMPUTE = 4  # Among this many seeds in a row, one is sure to recompute.
# Each refusal names the lowest peak known so far: that of the plan, then of its code, then with the graph retained.
MOST_REFUSALS = 3
CHOICES = ("aten.argmax", "aten.max", "aten.sort", "aten.topk")
# The reference runs op by op, so Inductor must draw its numbers and round its casts. Scalar C++ compiles faster.
LIKE_EAGER = {"fallback_random": True, "emulate_precision_casts": True, "cpp.simdlen": 1}
JOINTS = {}  # This has the joint graphs of the program under test, by Dynamo's graph, since a restart traces none.
OTHER_PLANS = []  # For each step that was compared bit for bit, this says whether its plan differed from the fastest.
REFUSED = set()  # These programs have had a write to their weights refused.


class WithReference(Compilation):
    """A compilation that keeps the joint graph from before any pass, and sets a budget within its range of peaks."""

    def on_joint(self, joint, context):
        JOINTS[self.key] = fx.GraphModule(joint, copy.deepcopy(joint.graph))

    def compiled(self, tightness):
        self.key = self.module.print_readable(print_output=False, include_stride=True)
        with dynamo.errors_unwrapped():
            function = self.run()
        coordinator, program = self.coordinator, self.runner.graph.program
        if coordinator.job.budget.kind == "auto":
            with planning():
                candidates = program.candidates(Conditions(program.hints, is_alone=True))
                lowest, highest = candidates.lowest().plan.peak_bytes, candidates.baseline.peak_bytes
            budget = Budget("bytes", lowest + round((1 - tightness) * max(highest - lowest, 0)))
            coordinator.job.budget = budget
        return function


class BackendWithReference:
    """A backend that runs remat or, while `as_reference` is set, the joint graph from before remat's passes."""

    def __init__(self, coordinator, program):
        self.coordinator, self.program, self.as_reference, self.rows = coordinator, program, False, 0

    def __call__(self, module, inputs):
        compilation = WithReference(self.coordinator, module, inputs)
        planned, tangent = compilation.compiled(self.program.tightness), self.program.tangent
        joint = JOINTS[compilation.key]
        return lambda *args: run_joint(joint, args, self.rows, tangent) if self.as_reference else planned(*args)


def check_recomputed_nodes(call):
    """Assert that no discrete choice is made again, and that each recomputed node has an autocast state.

    The numbers seldom show a repeated choice, since it nearly always comes out the same.
    """
    for node in call.graph.program.emit(call.choice, call.conditions)[1].graph.nodes:
        if "remat" in node.meta:
            assert node.meta["remat"].autocast.enabled is not None, f"{node} has no autocast state"
        if node.users and op_name(producer(node).target) in CHOICES:
            assert getattr(val(node), "dtype", None) != torch.int64, f"{node} is chosen again"


def run_joint(joint, primals, rows, tangent):
    """Run a joint graph, set the gradients of the loss, and return the forward's outputs."""
    tangents = []
    for like in map(val, joint.graph.find_nodes(op="placeholder")[len(primals) :]):
        shape = (rows, int(like.shape[1])) if like.ndim else ()
        tangents.append(torch.full(shape, 0 if like.ndim else tangent, dtype=like.dtype, device=like.device))
    with torch.no_grad(), aot.autocast_off():
        results = tree_leaves(fx.Interpreter(joint).run(*primals, *tangents, enable_io_processing=False))
    for primal, gradient in zip(primals, results[-len(primals) :], strict=True):
        if gradient is not None:
            primal.grad = gradient
    return results[: -len(primals)]


class Step:
    """One call of a program on fresh inputs, with its backward."""

    def __init__(self, program, function, parameters, rows):
        self.program, self.function, self.arguments = program, function, parameters | program.arguments(rows)
        self.clear_gradients()
        for name, dimension in ROW_DIMENSIONS.items() if program.dynamic else ():
            torch._dynamo.maybe_mark_dynamic(self.arguments[name], dimension)

    def clear_gradients(self):
        for tensor in tree_leaves(self.arguments):
            tensor.grad = None

    def run(self):
        self.outputs = self.function(**self.arguments)
        for tensor in [*map(self.arguments.get, EDITABLE), *self.outputs[1:]] if self.program.edits else ():
            (tensor.data if self.program.edits == ".data" else tensor.detach()).neg_()
        self.backward(self.program.retains)
        return self

    def backward(self, retain_graph):
        if self.outputs[0].requires_grad:  # The reference's joint graph has already run its backward.
            self.clear_gradients()
            loss = self.outputs[0]
            backward = partial(loss.backward, torch.full_like(loss, self.program.tangent), retain_graph)
            with default_dtype(self.program.backward_dtype):
                if not (self.program.writes_weights and self.passes_with_other_weights(backward)):
                    backward()

    def passes_with_other_weights(self, backward):
        """Run the backward with weights negated, and return whether it ran. Only a large weight's write is refused."""
        weights = tree_leaves(list(map(self.arguments.get, UNREAD_WEIGHTS)))
        try:
            torch._foreach_neg_([weight.data for weight in weights])
            backward()
            return True
        except (remat.RematError, RuntimeError) as error:
            if WEIGHT_CHANGED not in str(error) or "twin" not in self.program.source.partition("\n")[2]:
                raise
            REFUSED.add(self.program.source)
            return False
        finally:
            torch._foreach_neg_([weight.data for weight in weights])

    def results(self):
        tensors, generator = tree_leaves(self.arguments), torch.cuda if self.program.device == "cuda" else torch
        return [*self.outputs, *(t.grad if t.requires_grad else t for t in tensors), generator.get_rng_state()]


def check_at_budget(program, compiler, offload, budget):
    """Check a program at one budget, and return the call that its last step made, with its plan."""
    torch.compiler.reset()
    options = {"compiler": compiler, "budget": budget, "offload": offload if program.offload else None}
    options |= {"recompute": "*"} if program.recompute_all else {}
    own_draws = compiler == "inductor" and program.device == "cuda"
    if compiler == "inductor":
        options["inductor"] = LIKE_EAGER | {"fallback_random": not own_draws}
    coordinator = Coordinator(parse_options(options))
    backend = BackendWithReference(coordinator, program)
    function = torch.compile(program.function(), backend=backend, fullgraph=True)
    reference = function
    if own_draws:
        keeping = {"keep": "*", "inductor": options["inductor"]}
        reference = torch.compile(program.function(), backend="remat", fullgraph=True, options=keeping)

    def latest_call():
        return coordinator.history.latest.latest[0]

    def compare(step, expected):
        if compiler == "eager" and not latest_call().lowered.tiles:
            torch.testing.assert_close(step.results(), expected, rtol=0, atol=0, equal_nan=True)
        else:
            dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if str(dtype) in program.source]
            assert_close_where_finite(step.results(), expected, *dtypes[:1])

    # Every step uses the same parameters, since remat forgets a model once it is freed.
    parameters = program.parameters()
    for rows in (program.rows, program.rows - 11) if program.dynamic else (program.rows,):
        backend.as_reference, backend.rows = True, rows
        expected = Step(program, reference, parameters, rows).run().results()
        backend.as_reference = False
        # Compiling must be over before measuring. A first step runs on plans that hold little.
        # AOTAutograd also watches a graph's first run through a dispatch mode, which wraps each scalar once more.
        for _ in range(2 if program.retains else 1):
            compare(Step(program, function, parameters, rows).run(), expected)
        step = Step(program, function, parameters, rows)
        peak = remat.measure(step.run).peak_bytes
        compare(step, expected)
        if program.retains:
            step.backward(retain_graph=False)
            compare(step, expected)
        limit = coordinator.job.budget.amount
        assert peak <= limit, f"the peak is {peak} bytes, in a budget of {limit}"
        call = latest_call()
        if compiler == "inductor" and not call.lowered.tiles:
            found = [tensor if tensor is None else tensor.clone() for tensor in step.results()]
            with roomy(coordinator):
                fastest = Step(program, function, parameters, rows).run()
            if not latest_call().lowered.tiles:
                torch.testing.assert_close(found, fastest.results(), rtol=0, atol=0, equal_nan=True)
                OTHER_PLANS.append(latest_call().plan.schedule != call.plan.schedule)
    if all(action is not Action.STORE for action, _ in call.plan.schedule):  # No FX graph can offload.
        with planning():
            check_recomputed_nodes(call)
    return call


@contextmanager
def roomy(coordinator):
    """Run the same trace under a budget that any plan fits."""
    budget = coordinator.job.budget
    try:
        coordinator.job.budget = Budget("bytes", 2**40)
        coordinator.history.forget_plans()
        yield
    finally:
        coordinator.job.budget = budget
        coordinator.history.forget_plans()


def check_program(program, compiler, offload):
    """Check a program at a budget that comes from its first graph's plans, or else at the one that a refusal names.

    Inductor's code, a retained graph and a graph that is compiled for other sizes can each need more than the first
    budget.
    """
    budget = "auto"
    for _ in range(MOST_REFUSALS if compiler == "inductor" or program.retains or program.dynamic else 0):
        try:
            return check_at_budget(program, compiler, offload, budget)
        except remat.BudgetError as error:
            budget = error.lowest_peak_bytes
    return check_at_budget(program, compiler, offload, budget)


def batches(device, compiler, examples, *marks):
    first, compiler = int(os.environ.get("REMAT_SEED", 0)), os.environ.get("REMAT_COMPILER", compiler)
    seeds = range(first, first + int(os.environ.get("REMAT_EXAMPLES", examples)))
    for start in range(0, len(seeds), SEEDS_IN_A_BATCH):
        batch = seeds[start : start + SEEDS_IN_A_BATCH]
        yield pytest.param(device, compiler, batch, marks=marks, id=f"{device}-{compiler}-{batch[0]}-{batch[-1]}")


@ignore_overruled
@pytest.mark.parametrize(
    ("device", "compiler", "seeds"),
    [
        *batches("cpu", "eager", 12),
        *batches("cpu", "inductor", 4, pytest.mark.slow),
        *batches("cuda", "eager", 4, pytest.mark.gpu),
        *batches("cuda", "inductor", 2, pytest.mark.gpu),
    ],
)
def test_random_programs_are_exact_and_within_their_budgets(device, compiler, seeds, tmp_path):
    counts, failures = Counter(), []
    for seed in seeds:
        program = random_program(seed, device)
        JOINTS.clear()
        try:
            for _ in range(2 if compiler == "inductor" else 1):
                OTHER_PLANS.clear()
                variant, plan = check_program(program, compiler, "host" if device == "cuda" else tmp_path).choice
        except Exception:  # A long run should report every seed that fails.
            failures.append(f"seed {seed}: {program}\n{program.source}\n{traceback.format_exc(limit=-3)}")
            continue
        actions = {action for action, _ in plan.schedule}
        counts.update(recomputed=Action.RERUN in actions, offloaded=Action.STORE in actions)
        counts.update(same_bits_as_another_plan=any(OTHER_PLANS))
        counts.update(copied=Action.COPY in actions, tiled=bool(variant.tiles))
        counts.update(wrote_weights=program.writes_weights, refused=program.source in REFUSED)
        counts.update(zero_or_infinite=program.tangent != 1, hoisted="in the forward" in "".join(variant.tiles))
    print(f"of {len(seeds)} programs: {dict(counts)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert counts["recomputed"] or len(seeds) < FEWEST_THAT_RECOMPUTE
