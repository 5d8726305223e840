"""`remat.verify` finds a wrong recomputation, and leaves no trace."""

import random
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remat
from remat.plan.graph import Action
from tests.exact import custom_ops
from tests.exact.cases import ROWS, WIDTH, batch, gradients, layers, low_precision, tower
from tests.exact.checks import assert_identical, both_compilers, step
from tests.support import WithLoss, compiled


def verify(model, inputs, **options):
    return remat.verify(model, inputs, **{"compiler": "eager", **options})


def reruns(report):
    return [g.graph.ops[i].target for g in report.graphs for action, i in g.plan.schedule if action is Action.RERUN]


def stateful():
    return tower(lambda: nn.BatchNorm1d(WIDTH), lambda: nn.Dropout(0.3), depth=2)


class Noisy(nn.Module):
    """A model in which only the gradients of `first` pass through the noise."""

    def __init__(self, wrap=lambda function, x: function(x)):
        super().__init__()
        self.last, self.first, self.wrap = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), wrap

    def gated(self, x):
        return self.first(x) * custom_ops.secret_noise(x)

    def forward(self, x):
        return self.wrap(self.gated, x) + self.last(x)


@both_compilers
def test_without_a_budget_all_that_can_be_is_recomputed_and_nothing_is_warned_of(compiler):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(overruled|matches no)")
        report = verify(stateful(), batch(), compiler=compiler)
    assert reruns(report).count("aten.addmm") >= 2


def test_a_budget_is_that_of_the_plan_checked():
    assert not reruns(verify(tower(depth=2), batch(), budget="100%"))


@both_compilers
def test_the_first_tensor_that_differs_is_named(compiler):
    with pytest.raises(remat.RematError, match=r"changes the result: the gradient of first\.(weight|bias) differs"):
        verify(Noisy(), torch.randn(ROWS, WIDTH), pure="exact::secret_noise", compiler=compiler)


def test_the_reference_ignores_the_models_own_checkpoints():
    model = Noisy(lambda function, x: checkpoint(function, x, use_reentrant=False))
    with pytest.raises(remat.RematError, match="changes the result"):
        verify(model, torch.randn(ROWS, WIDTH), pure="exact::secret_noise", budget="auto")


def test_a_model_that_is_compiled_already_is_verified_all_the_same():
    model, x = Noisy(), torch.randn(ROWS, WIDTH)
    model.compile(backend="aot_eager")
    model(x)
    with pytest.raises(remat.RematError, match="changes the result"):
        verify(model, x, pure="exact::secret_noise")


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor


RESULTS = {
    "a loss": lambda y: y.square().mean(),
    "tensors": lambda y: (y, {"more": y.sin(), "choice": y.argmax(1), "none": None}),
    "an object with a loss": lambda y: Output(y, y.square().mean()),
    "a dict with a loss": lambda y: {"loss": y.square().mean(), "logits": y},
}


@pytest.mark.parametrize("result", RESULTS)
def test_any_form_of_result_is_differentiated(result):
    model = Noisy()
    with pytest.raises(remat.RematError, match="the gradient of"):
        verify(lambda x: RESULTS[result](model(x)), torch.randn(ROWS, WIDTH), pure="exact::secret_noise")


@pytest.mark.parametrize("pack", [lambda x, y: (x, y), lambda x, y: {"y": y, "x": x}], ids=["tuple", "dict"])
def test_inputs_are_neither_written_to_nor_given_gradients(pack):
    x, y = batch(), torch.ones(WIDTH)
    assert reruns(verify(lambda x, y: (x.cos() + y.add_(1)).sin(), pack(x, y)))
    assert x.grad is None and (y == 1).all()


@pytest.mark.parametrize("hide", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_the_model_its_gradients_and_the_generators_are_left_as_they_were(hide):
    model, x = stateful(), batch()
    step(model, x, model)

    def state():
        return [*(t.clone() for t in model.state_dict().values()), *gradients(model), torch.get_rng_state()]

    before, python = state(), random.getstate()
    verify(hide(model), x)
    assert_identical(state(), before)
    assert random.getstate() == python


def test_a_buffer_that_the_forward_replaces_is_put_back_even_after_a_difference():
    class Counting(Noisy):
        def forward(self, x):
            self.count = self.count + 1
            return super().forward(x)

    model, count = Counting(), torch.zeros(())
    model.register_buffer("count", count)
    with pytest.raises(remat.RematError):
        verify(model, torch.randn(ROWS, WIDTH), pure="exact::secret_noise")
    assert model.count is count and count == 0


@pytest.mark.filterwarnings("ignore:Dynamo has nearly reached")
def test_compiled_code_its_report_and_its_limit_of_compilations_are_left_as_they_were():
    model, x = WithLoss(tower(depth=1)), batch()
    run = compiled(model)
    run(x).backward()
    peak = remat.report().peak_bytes
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        verify(model, batch(7, WIDTH))
        assert remat.report().peak_bytes == peak
        with torch.compiler.set_stance("fail_on_recompile"):
            run(x).backward()
        with torch.no_grad():
            run(x)


def test_a_step_with_graph_breaks_under_autocast_is_verified():
    first, second = tower(depth=2), tower(depth=2)

    def broken(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    with low_precision():
        report = verify(broken, batch())
    assert len(report.graphs) == 2 and reruns(report)


def test_patterns_are_relative_to_the_model():
    report = verify(WithLoss(tower(nn.SiLU, depth=2)), batch(), keep="body.*.0", budget="min")
    assert reruns(report) and "aten.addmm" not in reruns(report)


def test_a_tiled_plan_is_judged_to_a_tolerance():
    head, labels = nn.Linear(WIDTH, 2100), torch.randint(2100, (160,))
    report = verify(lambda x: F.cross_entropy(head(x), labels), batch(160, WIDTH))
    assert any(note.startswith("Tiled") for note in report.graphs[0].notes)


def test_a_model_that_never_repeats_itself_is_not_blamed_on_recomputation():
    model = layers(1)
    with pytest.raises(remat.RematError, match="even with nothing recomputed"):
        verify(lambda x: (custom_ops.jittery_copy(model[0](x)) * 2**20).sin(), batch())


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(remat.RematError, match="no backward to verify"):
        verify(tower(depth=1).requires_grad_(False), torch.randn(ROWS, WIDTH))
