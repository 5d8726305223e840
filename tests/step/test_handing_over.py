"""Gradients leave a compiled backward as they are made, and autograd treats them as it does in eager."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import remat
from tests.support import compiled, recomputed_ops

WIDTH, DEPTH, ROWS = 128, 4, 96
WEIGHT = WIDTH * WIDTH * 4
COMPILERS = [
    ("eager", "cpu"),
    pytest.param("inductor", "cpu", marks=pytest.mark.slow),
    pytest.param("eager", "cuda", marks=pytest.mark.gpu),
    pytest.param("inductor", "cuda", marks=[pytest.mark.gpu, pytest.mark.slow]),
]


class Model(nn.Module):
    """A model with a weight used twice, one read through a copy, and one whose gradient has another layout."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.copied, self.permuted = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 12) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).sin()
        x = (x @ self.copied.clone()).tanh() @ self.permuted.view(8, 16, WIDTH).transpose(0, 1).reshape(WIDTH, WIDTH)
        return self.layers[0](x).square().mean()


def stepped_in_hooks(model, run, x):
    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=5)  # Writing through `.data` changes no version counter.
        parameter.grad = None

    handles = [parameter.register_post_accumulate_grad_hook(update) for parameter in model.parameters()]
    for _ in range(3):
        run(x).backward()
    for handle in handles:
        handle.remove()
    return list(model.parameters())


def accumulated(model, run, x):
    for scale in (1, 2, 3):
        run(x * scale).backward()


def with_tensor_hooks(model, run, x):
    seen = []
    handles = [
        p.register_hook(lambda gradient: seen.append(1) or gradient.clamp(-1e-3, 1e-3)) for p in model.parameters()
    ]
    run(x).backward()
    for handle in handles:
        handle.remove()
    return len(seen)


def clipped_and_scaled(model, run, x):
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler(x.device.type)
    scaler.scale(run(x)).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    scaler.step(optimizer)
    return norm, list(model.parameters())


def some_gradients(model, run, x):
    return [torch.autograd.grad(run(x), wanted) for wanted in ([model.copied], [model.layers[1].bias], [x])]


def some_inputs(model, run, x):
    run(x).backward(inputs=[model.layers[2].weight, model.permuted])


def retained(model, run, x):
    loss = run(x)
    first = torch.autograd.grad(loss, model.copied, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    return first


def two_forwards(model, run, x):
    (run(x) * run(x.cos())).backward()


def failing_hook(model, run, x):
    handle = model.layers[2].weight.register_post_accumulate_grad_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(x).backward()
    handle.remove()
    model.zero_grad()
    run(x).backward()


def under_autocast(model, run, x):
    loss = run(x)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=run is not model):
        loss.backward()


LOOPS = [stepped_in_hooks, accumulated, with_tensor_hooks, clipped_and_scaled, some_gradients, some_inputs]
LOOPS += [retained, two_forwards, failing_hook, under_autocast]


@pytest.mark.parametrize(("compiler", "device"), COMPILERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_what_it_does_in_eager(loop, compiler, device):
    plain, x = Model().to(device), torch.randn(ROWS, WIDTH, device=device)
    model, found = copy.deepcopy(plain), []
    for each, run in ((plain, plain), (model, compiled(model, compiler, budget="min", recompute="*"))):
        own = x.clone().requires_grad_()
        found.append([loop(each, run, own), own.grad, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-5)
    assert recomputed_ops()


@pytest.mark.parametrize(("compiler", "device"), COMPILERS)
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_second_micro_batch_holds_few_gradients_at_once(budget, compiler, device):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).to(device)
    run, x = compiled(lambda x: model(x).sum(), compiler, budget=budget), torch.randn(8, 512, device=device)
    for _ in range(3):
        run(x).backward()
    assert remat.measure(lambda: run(x).backward()).peak_bytes < 3.5 * 2**20  # All the gradients together take 8 MiB.


def test_autograd_takes_a_gradient_without_copying_it():
    model, addresses = Model(), {}
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient, key=parameter: addresses.update({key: gradient.data_ptr()}))
    compiled(model, budget="min")(torch.randn(ROWS, WIDTH)).backward()
    assert all(parameter.grad.data_ptr() == address for parameter, address in addresses.items())


def test_an_exception_in_a_hook_frees_the_saved_values():
    model, saved = Model(), []
    model.layers[3].weight.register_post_accumulate_grad_hook(lambda _: 1 / 0)
    run = compiled(model, budget="min", keep="*")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        loss = run(torch.randn(ROWS, WIDTH))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    gc.collect()
    assert saved and not [
        t for t in (reference() for reference in saved) if t is not None and len(t.shape) and len(t) == ROWS
    ]


def test_a_second_derivative_is_refused_and_never_taken_for_zero():
    model, x = Model(), torch.randn(ROWS, WIDTH, requires_grad=True)
    loss = compiled(model, budget="min")(x)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(model(x), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss + gradient.square().sum(), model.layers[1].weight)


def test_a_graph_that_returns_a_view_of_an_input_says_why_its_gradients_wait():
    model, x = Model(), torch.randn(ROWS, WIDTH, requires_grad=True)
    run = compiled(lambda x: (model(x), x.t()), budget="min")
    for _ in range(2):
        loss, view = run(x)
        (loss + view.sum()).backward()
    torch.testing.assert_close(x.grad, 2 * (torch.autograd.grad(model(x), x)[0] + 1))
    assert "returns a view" in " ".join(remat.report().graphs[0].notes)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("offloads", [False, True])
def test_hooks_get_the_right_gradients_as_sizes_change(offloads, compiler, tmp_path):
    plain = Model()
    model = copy.deepcopy(plain)
    run = compiled(model, compiler, dynamic=True, budget="min", offload=tmp_path if offloads else None)
    for x in (torch.randn(rows, WIDTH) for rows in (200, 150)):
        found, expected = stepped_in_hooks(model, run, x), stepped_in_hooks(plain, plain, x)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert recomputed_ops() or offloads


def test_compiled_autograd_passes_through_the_gates():
    model, x = Model(), torch.randn(ROWS, WIDTH)
    loss = compiled(model, budget="min")(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
