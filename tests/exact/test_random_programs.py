"""Random programs at random budgets give the results of their joint graph run as it is, within the budget.

REMAT_EXAMPLES sets how many, REMAT_COMPILER the compiler, and REMAT_SEED draws other programs than the usual ones.
"""

import copy
import os

import torch
from hypothesis import Phase, given, note, seed, settings
from torch import fx
from torch.utils._pytree import tree_leaves

import remat
from remat.adapter import aot, dynamo
from remat.backend import compile_under
from remat.compilers import Compiler, InductorCompiler
from remat.options import Budget, parse_options
from remat.step.ledger import Ledger
from remat.step.watch import Watch
from tests.exact.checks import assert_close, assert_identical, ignore_overruled
from tests.exact.programs import programs

EXAMPLES = int(os.environ.get("REMAT_EXAMPLES", "12"))
COMPILER = os.environ.get("REMAT_COMPILER", "eager")
# The reference runs op by op, so Inductor must draw its numbers and round its casts. Scalar C++ compiles faster.
LIKE_EAGER = {"fallback_random": True, "emulate_precision_casts": True, "cpp.simdlen": 1}


class LedgerAtTightness(Ledger):
    """Chooses its budget once the graph's range of peaks is known, which saves compiling to find that out."""

    def __init__(self, options, tightness):
        super().__init__(options)
        self.tightness = tightness

    def decide(self, graph, program):
        if self.options.budget.kind == "auto":
            lowest, highest = program.lowest(program.hints).plan.peak_bytes, program.baseline(program.hints).peak_bytes
            budget = lowest + round((1 - self.tightness) * max(highest - lowest, 0))
            self.options = self.options.model_copy(update={"budget": Budget("bytes", budget)})
        self.graph = graph
        super().decide(graph, program)


class BackendWithReference:
    """remat, or while `as_reference` is set, the joint graph as it was before any pass of remat's saw it."""

    def __init__(self, ledger):
        self.watch, self.as_reference, self.joints = Watch(ledger), False, []

    def __call__(self, module, inputs):
        joints = self.joints

        class Recording(InductorCompiler if self.watch.ledger.options.compiler == "inductor" else Compiler):
            def compile(self, module, inputs, partition):
                def recording(joint, *args, **kwargs):
                    joints.append(fx.GraphModule(joint, copy.deepcopy(joint.graph)))
                    return partition(joint, *args, **kwargs)

                return super().compile(module, inputs, recording)

        with dynamo.errors_unwrapped():
            compiled = compile_under(self.watch, module, inputs, Recording)
        joint = joints[-1]
        return lambda *args: run_joint(joint, args) if self.as_reference else compiled(*args)


def run_joint(joint, primals):
    with torch.no_grad(), aot.autocast_off():
        results = fx.Interpreter(joint).run(*primals, torch.ones(()), enable_io_processing=False)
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
        tensors = tree_leaves(arguments)
        return [losses[0], *(t.grad if t.requires_grad else t for t in tensors), torch.get_rng_state()]

    return step, results


def check_program(program, compiler, directory, budget="auto"):
    """Returns the compiled graph."""
    torch.compiler.reset()
    options = {"compiler": compiler, "budget": budget, "offload": directory if program.offload else None}
    options |= {"recompute": "*"} if program.recompute_all else {}
    options |= {"inductor": LIKE_EAGER} if compiler == "inductor" else {}
    ledger = LedgerAtTightness(parse_options(options), program.tightness)
    backend = BackendWithReference(ledger)
    function = torch.compile(program.function(), backend=backend, fullgraph=True)
    for rows in (program.rows, program.rows - 11) if program.dynamic else (program.rows,):
        backend.as_reference = True
        step, expected = run_step(program, function, rows)
        try:
            step()
        except remat.BudgetError as error:
            # Inductor's code can take more than the plan. The budget that the refusal names must then be met.
            assert compiler == "inductor" and budget == "auto"
            return check_program(program, compiler, directory, error.lowest_peak_bytes)
        expected, backend.as_reference = expected(), False
        step, actual = run_step(program, function, rows)
        peak = remat.measure(step).peak_bytes
        if compiler == "eager" and not ledger.graph.choice.variant.tiles:
            assert_identical(actual(), expected)
        else:
            dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if str(dtype) in program.source]
            assert_close(actual(), expected, *dtypes[:1])
        assert peak <= ledger.options.budget.amount, f"{peak} bytes in {ledger.options.budget}"
    return ledger.graph


@ignore_overruled
def test_random_programs_are_exact_and_within_their_budgets(tmp_path):
    @settings(max_examples=EXAMPLES, phases=[Phase.generate])  # each step of shrinking would be a compilation
    @given(programs())
    def check(program):
        note(program.source)
        check_program(program, COMPILER, tmp_path)

    if "REMAT_SEED" in os.environ:
        check = seed(int(os.environ["REMAT_SEED"]))(check)
    check()
