"""Random programs at random budgets give the results of their joint graph run as it is, within the budget.

On a GPU, Inductor draws its own random numbers, so the reference there is its code with nothing recomputed. Under
Inductor, every other program is cut into functions at random, and each is run a second time, from the cache.

REMAT_SEED is the first seed, REMAT_EXAMPLES how many follow, and REMAT_COMPILER the compiler. Each test takes a batch
of seeds, so `pytest -n` shares out a long run.
"""

import copy
import os
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import remat
from remat.adapter import aot, dynamo
from remat.adapter.ops import op_name
from remat.backend import compile_under
from remat.compilers import Compiler
from remat.graph_cache import CachingCompiler
from remat.options import Budget, parse_options
from remat.passes.fx.nodes import producer, val
from remat.plan.graph import Action
from remat.runtime.calls import WEIGHT_CHANGED
from remat.step.coordinator import Coordinator
from tests.exact.checks import assert_close_where_finite, default_dtype, ignore_overruled
from tests.exact.programs import EDITABLE, ROW_DIMENSIONS, UNREAD_WEIGHTS, random_program
from tests.support import cut_at_random

SEEDS_IN_A_BATCH = 50
FEWEST_THAT_RECOMPUTE = 4  # seeds in a row, of which one is sure to
MOST_REFUSALS = 3  # each names the lowest peak known so far: of the plan, of its code, and with the graph retained
CHOICES = ("aten.argmax", "aten.max", "aten.sort", "aten.topk")
# The reference runs op by op, so Inductor must draw its numbers and round its casts. Scalar C++ compiles faster.
LIKE_EAGER = {"fallback_random": True, "emulate_precision_casts": True, "cpp.simdlen": 1}
JOINTS = {}  # of the program under test, by Dynamo's graph: a restart traces none
REFUSED = set()  # the programs whose writes to weights have been refused


class AtTightness(Coordinator):
    """Chooses its budget once the graph's range of peaks is known, which saves compiling to find that out."""

    def __init__(self, options, tightness):
        super().__init__(options)
        self.tightness = tightness

    def plan(self, graph, program):
        if self.options.budget.kind == "auto":
            candidates = program.candidates(program.hints)
            lowest, highest = candidates.lowest().plan.peak_bytes, candidates.baseline.peak_bytes
            budget = lowest + round((1 - self.tightness) * max(highest - lowest, 0))
            self.options = self.options.model_copy(update={"budget": Budget("bytes", budget)})
            self.job.budget = self.options.budget
        self.graph = graph
        super().plan(graph, program)


class BackendWithReference:
    """remat, or while `as_reference` is set, the joint graph as it was before any pass of remat's saw it."""

    def __init__(self, coordinator, tangent):
        self.coordinator, self.tangent, self.as_reference, self.rows = coordinator, tangent, False, 0

    def __call__(self, module, inputs):
        key = module.print_readable(print_output=False, include_stride=True)

        class Recording(CachingCompiler if self.coordinator.options.compiler == "inductor" else Compiler):
            def compile(self, module, inputs, partition):
                def recording(joint, *args, **kwargs):
                    JOINTS[key] = fx.GraphModule(joint, copy.deepcopy(joint.graph))
                    forward, backward = partition(joint, *args, **kwargs)
                    check_recomputed_nodes(backward)
                    return forward, backward

                return super().compile(module, inputs, recording)

        with dynamo.errors_unwrapped():
            planned = compile_under(self.coordinator, module, inputs, Recording)
        joint = JOINTS[key]
        return lambda *args: run_joint(joint, args, self.rows, self.tangent) if self.as_reference else planned(*args)


def check_recomputed_nodes(backward):
    """What numbers seldom show: a choice that is made again nearly always comes out the same."""
    for node in backward.graph.nodes:
        if "remat" in node.meta:
            assert node.meta["remat"].autocast.enabled is not None, f"{node} has no autocast state"
        if node.users and op_name(producer(node).target) in CHOICES:
            assert getattr(val(node), "dtype", None) != torch.int64, f"{node} is chosen again"


def run_joint(joint, primals, rows, tangent):
    """Returns the forward's outputs, and sets the gradients of the loss."""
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
        if self.outputs[0].requires_grad:  # the joint graph has run its own
            self.clear_gradients()
            loss = self.outputs[0]
            backward = partial(loss.backward, torch.full_like(loss, self.program.tangent), retain_graph)
            with default_dtype(self.program.backward_dtype):
                if not (self.program.writes_weights and self.passes_with_other_weights(backward)):
                    backward()

    def passes_with_other_weights(self, backward):
        """Only a write to a large weight may be refused."""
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
    """Returns the compiled graph."""
    torch.compiler.reset()
    options = {"compiler": compiler, "budget": budget, "offload": offload if program.offload else None}
    options |= {"recompute": "*"} if program.recompute_all else {}
    own_draws = compiler == "inductor" and program.device == "cuda"
    if compiler == "inductor":
        options["inductor"] = LIKE_EAGER | {"fallback_random": not own_draws}
    coordinator = AtTightness(parse_options(options), program.tightness)
    backend = BackendWithReference(coordinator, program.tangent)
    function = torch.compile(program.function(), backend=backend, fullgraph=True)
    reference = function
    if own_draws:
        keeping = {"keep": "*", "inductor": options["inductor"]}
        reference = torch.compile(program.function(), backend="remat", fullgraph=True, options=keeping)

    def compare(step, expected):
        if compiler == "eager" and not coordinator.graph.choice.variant.tiles:
            torch.testing.assert_close(step.results(), expected, rtol=0, atol=0, equal_nan=True)
        else:
            dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if str(dtype) in program.source]
            assert_close_where_finite(step.results(), expected, *dtypes[:1])

    parameters = program.parameters()  # the same in every step: what remat learns of a model goes when that is freed
    for rows in (program.rows, program.rows - 11) if program.dynamic else (program.rows,):
        backend.as_reference, backend.rows = True, rows
        expected = Step(program, reference, parameters, rows).run().results()
        backend.as_reference = False
        # Compiling must be over before measuring. One step shows that the graph is retained, and the next replans.
        # AOTAutograd also watches a graph's first run through a dispatch mode, which wraps each scalar once more.
        for _ in range(2 if program.retains else 1):
            compare(Step(program, function, parameters, rows).run(), expected)
        step = Step(program, function, parameters, rows)
        peak = remat.measure(step.run).peak_bytes
        compare(step, expected)
        if program.retains:
            step.backward(retain_graph=False)
            compare(step, expected)
        limit = coordinator.options.budget.amount
        assert peak <= limit, f"the peak is {peak} bytes, in a budget of {limit}"
    return coordinator.graph


def check_program(program, compiler, offload):
    """The budget comes from the first graph's plans. Inductor's code, a retained graph and a graph that is compiled
    for other sizes can need more. The budget that is named must then be met.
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
            with cut_at_random(seed) if seed % 2 else nullcontext():
                for _ in range(2 if compiler == "inductor" else 1):
                    variant, plan = check_program(program, compiler, "host" if device == "cuda" else tmp_path).choice
        except Exception:  # a long run should report every seed that fails
            failures.append(f"seed {seed}: {program}\n{program.source}\n{traceback.format_exc(limit=-3)}")
            continue
        actions = {action for action, _ in plan.schedule}
        counts.update(recomputed=Action.RERUN in actions, offloaded=Action.STORE in actions)
        counts.update(copied=Action.COPY in actions, tiled=bool(variant.tiles))
        counts.update(wrote_weights=program.writes_weights, refused=program.source in REFUSED)
        counts.update(zero_or_infinite=program.tangent != 1, hoisted="in the forward" in "".join(variant.tiles))
    print(f"of {len(seeds)} programs: {dict(counts)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert counts["recomputed"] or len(seeds) < FEWEST_THAT_RECOMPUTE
