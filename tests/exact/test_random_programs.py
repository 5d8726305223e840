"""Random programs at random budgets give the results of their joint graph run as it is, within the budget.

On a GPU, Inductor draws its own random numbers, so the reference there is its code with nothing recomputed.

REMAT_EXAMPLES sets how many, REMAT_COMPILER the compiler, and REMAT_SEED draws other programs than the usual ones.
"""

import copy
import os

import pytest
import torch
from hypothesis import Phase, given, note, seed, settings
from torch import fx
from torch.utils._pytree import tree_leaves

import remat
from remat.adapter import aot, dynamo
from remat.backend import compile_under
from remat.compilers import Compiler, InductorCompiler
from remat.options import Budget, parse_options
from remat.plan.graph import Action
from remat.step.coordinator import Coordinator
from tests.exact.checks import assert_close, assert_identical, ignore_overruled
from tests.exact.programs import programs
from tests.support import compiled

# The reference runs op by op, so Inductor must draw its numbers and round its casts. Scalar C++ compiles faster.
LIKE_EAGER = {"fallback_random": True, "emulate_precision_casts": True, "cpp.simdlen": 1}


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
        self.graph = graph
        super().plan(graph, program)


class BackendWithReference:
    """remat, or while `as_reference` is set, the joint graph as it was before any pass of remat's saw it."""

    def __init__(self, coordinator):
        self.coordinator, self.as_reference, self.joints = coordinator, False, []

    def __call__(self, module, inputs):
        joints = self.joints

        class Recording(InductorCompiler if self.coordinator.options.compiler == "inductor" else Compiler):
            def compile(self, module, inputs, partition):
                def recording(joint, *args, **kwargs):
                    joints.append(fx.GraphModule(joint, copy.deepcopy(joint.graph)))
                    return partition(joint, *args, **kwargs)

                return super().compile(module, inputs, recording)

        with dynamo.errors_unwrapped():
            planned = compile_under(self.coordinator, module, inputs, Recording)
        joint = joints[-1]
        return lambda *args: run_joint(joint, args) if self.as_reference else planned(*args)


def run_joint(joint, primals):
    device = next(primal.device for primal in primals if isinstance(primal, torch.Tensor))
    with torch.no_grad(), aot.autocast_off():
        results = fx.Interpreter(joint).run(*primals, torch.ones((), device=device), enable_io_processing=False)
    loss, *gradients = tree_leaves(results)
    for primal, gradient in zip(primals, gradients, strict=True):
        if gradient is not None:
            primal.grad = gradient
    return (loss,)


def run_step(program, function, rows):
    """The step's results and its measured peak."""
    arguments, losses = program.arguments(rows), []
    if program.dynamic:
        for name in ("v0", "mask", "labels"):
            torch._dynamo.maybe_mark_dynamic(arguments[name], 0)

    def step():
        losses.append(function(**arguments))
        if losses[0].requires_grad:
            losses[0].backward()

    def results():
        tensors, generator = tree_leaves(arguments), torch.cuda if program.device == "cuda" else torch
        return [losses[0], *(t.grad if t.requires_grad else t for t in tensors), generator.get_rng_state()]

    return step, results


def check_program(program, compiler, offload, budget="auto"):
    """Returns the compiled graph."""
    torch.compiler.reset()
    options = {"compiler": compiler, "budget": budget, "offload": offload if program.offload else None}
    options |= {"recompute": "*"} if program.recompute_all else {}
    own_draws = compiler == "inductor" and program.device == "cuda"
    if compiler == "inductor":
        options["inductor"] = LIKE_EAGER | {"fallback_random": not own_draws}
    coordinator = AtTightness(parse_options(options), program.tightness)
    backend = BackendWithReference(coordinator)
    function = torch.compile(program.function(), backend=backend, fullgraph=True)
    reference = (
        compiled(program.function(), compiler, keep="*", inductor=options["inductor"]) if own_draws else function
    )
    for rows in (program.rows, program.rows - 11) if program.dynamic else (program.rows,):
        backend.as_reference = True
        step, expected = run_step(program, reference, rows)
        try:
            step()
            expected, backend.as_reference = expected(), False
            if own_draws:
                run_step(program, function, rows)[0]()
        except remat.BudgetError as error:
            # Inductor's code can take more than the plan. The budget that the refusal names must then be met.
            assert compiler == "inductor" and budget == "auto"
            return check_program(program, compiler, offload, error.lowest_peak_bytes)
        step, actual = run_step(program, function, rows)
        peak = remat.measure(step).peak_bytes
        if compiler == "eager" and not coordinator.graph.choice.variant.tiles:
            assert_identical(actual(), expected)
        else:
            dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if str(dtype) in program.source]
            assert_close(actual(), expected, *dtypes[:1])
        assert peak <= coordinator.options.budget.amount, f"{peak} bytes in {coordinator.options.budget}"
    return coordinator.graph


@ignore_overruled
@pytest.mark.parametrize(
    ("device", "compiler", "examples"),
    [
        ("cpu", "eager", 12),
        pytest.param("cuda", "eager", 4, marks=pytest.mark.gpu),
        pytest.param("cuda", "inductor", 4, marks=pytest.mark.gpu),
    ],
)
def test_random_programs_are_exact_and_within_their_budgets(device, compiler, examples, tmp_path):
    examples, recomputing = int(os.environ.get("REMAT_EXAMPLES", examples)), []

    @settings(max_examples=examples, phases=[Phase.generate])  # each step of shrinking would be a compilation
    @given(programs(device))
    def check(program):
        note(program.source)
        offload = "host" if device == "cuda" else tmp_path
        graph = check_program(program, os.environ.get("REMAT_COMPILER", compiler), offload)
        recomputing.append(any(action is Action.RERUN for action, _ in graph.choice.plan.schedule))

    if "REMAT_SEED" in os.environ:
        check = seed(int(os.environ["REMAT_SEED"]))(check)
    check()
    print(f"{sum(recomputing)} of {len(recomputing)} programs recomputed something")
    assert any(recomputing)
