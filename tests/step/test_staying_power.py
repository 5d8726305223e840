import gc
import weakref

import pytest
import torch
import torch._functorch.config
import torch._inductor.config

import remat
from remat.adapter.version import require_supported_torch
from remat.passes.lowering import Lowering
from tests.support import WithLoss, compiled, mlp, recomputed_ops


def configs():
    return [
        module.get_config_copy() for module in (torch._functorch.config, torch._inductor.config, torch._dynamo.config)
    ]


def test_memory_does_not_grow_over_500_steps():
    run, x = compiled(WithLoss(mlp()), budget="min"), torch.randn(64, 32)

    def objects_after(steps):
        for _ in range(steps):
            run(x).backward()
        gc.collect()
        return len(gc.get_objects())

    warm = objects_after(20)
    assert objects_after(500) - warm < 100
    assert recomputed_ops()


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_nothing_of_a_model_outlives_a_reset(compiler):
    model, x = WithLoss(mlp(8)), torch.randn(512, 32)
    compiled(model, compiler, budget="min")(x).backward()
    alive = [weakref.ref(thing) for thing in (model, x, *model.parameters(), remat.report().graphs[0].graph)]
    del model, x
    torch.compiler.reset()
    gc.collect()
    assert not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_compilation_leaves_no_patched_state(monkeypatch, compiler, error):
    def fail(*_):
        raise error("stopped")

    model, x = WithLoss(mlp()), torch.randn(64, 32)
    before = configs()
    with monkeypatch.context() as patch, pytest.raises((RuntimeError, KeyboardInterrupt), match="stopped"):
        patch.setattr(Lowering, "at", fail)
        compiled(model, compiler, budget="70%")(x)
    assert configs() == before
    assert torch.equal(compiled(model, budget="70%")(x), model(x))


def test_an_old_torch_is_refused_and_a_new_one_is_warned_of(monkeypatch):
    with pytest.raises(remat.RematError, match=r"needs torch 2\.11 to 2\.14, and this is torch 2\.9"):
        require_supported_torch((2, 9))
    with pytest.warns(UserWarning, match=r"this is torch 2\.15"):
        require_supported_torch((2, 15))
    monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    with pytest.raises(remat.RematError, match=r"no longer has torch\.autograd\._enable_profiler_legacy"):
        require_supported_torch((2, 15))
