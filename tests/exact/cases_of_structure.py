"""Cases with unusual sizes, uses of autograd, control flow and kinds of tensor."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from tests.exact import custom_ops
from tests.exact.cases import ROWS, WIDTH, backpropagate, batch, case, checkpointed, layers, policy, tower


@case("pytorch#171355")
def experts_of_which_one_gets_no_rows(compile_):
    router, experts, x = nn.Linear(WIDTH, 3), nn.ModuleList(tower(depth=2) for _ in range(3)), batch()
    router.bias.data[-1] = -50

    @compile_
    def mixture(x):
        confidence, chosen = router(x).softmax(1).max(1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows = torch.nonzero(chosen == number)[:, 0]
            mixed = mixed.index_add(0, rows, confidence[rows, None] * expert(x[rows]))
        return mixed

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        return backpropagate(mixture(x), x, router, experts)


@case("pytorch#96653")
def floats_from_sizes_and_from_item(compile_):
    model, results = layers(), []

    def scaled(x):
        for layer in model:
            x = (layer(x) * (7 / len(x) ** 0.5) / x.detach().abs().max().item()).sin()
        return x

    run = compile_(scaled, dynamic=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        # The larger batch comes last, since budgets come from the latest step's peak.
        for x in (batch(31, WIDTH), batch()):
            results += backpropagate(run(x), x, model)
    return results


@case("pytorch#169712")
def nested_region_with_an_unbacked_size(compile_):
    model, x = layers(), batch()
    torch._dynamo.decorators.mark_unbacked(x, 0)

    @torch.compiler.nested_compile_region
    def block(x, weight, bias):
        return F.linear(x, weight, bias).sin()

    @compile_
    def doubled(x):
        x = torch.cat([x, x])
        for layer in model:
            x = block(x, layer.weight, layer.bias)
        return x

    return backpropagate(doubled(x), x, model)


@case("Megatron-LM#3626", recomputes=False)
def batch_of_no_rows(compile_):
    model, x = tower(), batch(0, WIDTH)
    return backpropagate(compile_(model)(x), x, model)


def with_retained_graph(compile_, earlier_steps):
    model, x = tower(lambda: nn.LayerNorm(WIDTH)), batch()
    run = compile_(model)
    for _ in range(earlier_steps):
        backpropagate(run(x))
    output = run(x)
    probes = torch.autograd.grad(output.square().sum(), [x, model[0][0].weight, model[-1][0].weight], retain_graph=True)
    return [*probes, *backpropagate(output, x, model)]


@case("pytorch#91542")
def graph_retained_at_the_first_step(compile_):
    return with_retained_graph(compile_, earlier_steps=0)


@case("RAE#74")
def graph_retained_at_a_later_step(compile_):
    return with_retained_graph(compile_, earlier_steps=1)


@case("fairscale#802")
def dict_of_mixed_outputs(compile_):
    model, x = tower(), batch()

    def mixed(x):
        y = model(x)
        return {"nothing": None, "count": len(x), "choice": y.argmax(1), "unused": y.exp(), "used": y}

    outputs = compile_(mixed, dynamic=True)(x)
    assert (outputs["nothing"], outputs["count"]) == (None, ROWS)
    return [outputs["choice"], outputs["unused"], *backpropagate(outputs["used"], x, model)]


@case("LoRA#120")
def adapters_on_a_frozen_model(compile_):
    frozen = nn.ModuleList([nn.Embedding(16, WIDTH), *layers()]).requires_grad_(False)
    adapters = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 2, False), nn.Linear(2, WIDTH, False)) for _ in range(4))

    @compile_
    def adapted(tokens):
        x = frozen[0](tokens)
        for number, adapter in enumerate(adapters, 1):
            x = F.gelu(frozen[number](x) + adapter(x))
        return x

    return backpropagate(adapted(torch.randint(16, (ROWS,))), adapters, frozen)


@case("pytorch#81296")
def hooks_on_a_tied_weight_and_on_activations(compile_):
    model, x, hooked = layers(), batch(), []
    for layer in model:
        layer.weight = model[0].weight
    model[0].weight.register_hook(lambda gradient: hooked.append(gradient.clone()))

    def amplified(x):
        for layer in model:
            x = layer(x).tanh()
            x.register_hook(lambda gradient: 1.5 * gradient)
        return x

    return [*backpropagate(compile_(amplified, fullgraph=False)(x), x, model), *hooked]


@case("pytorch#116221")
def saved_tensor_hooks_around_the_call(compile_):
    model, x = tower(), batch()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: {"copy": t.detach().clone()}, lambda box: box["copy"]):
        output = compile_(model, fullgraph=False)(x)
    return backpropagate(output, x, model)


@case("fairscale#709")
def evaluation_before_the_backward(compile_):
    model, x = tower(lambda: nn.BatchNorm1d(WIDTH, affine=False), depth=3), batch()
    for linear, *_ in model:
        linear.bias = None
    run = compile_(model)
    output = run(x)
    model.eval()
    with torch.no_grad():
        evaluated = run(x)
    return [evaluated, *backpropagate(output, x, model), *model.buffers()]


@case("pytorch#193143")
def graph_break_inside_a_checkpoint(compile_):
    before, inside, after, x = tower(depth=3), tower(depth=2), tower(depth=3), batch()

    def with_break(x):
        x = inside[0](x)
        torch._dynamo.graph_break()
        return inside[1](x)

    def whole(x):
        return after(checkpoint(with_break, before(x), use_reentrant=False))

    return backpropagate(compile_(whole, fullgraph=False)(x), x, before, inside, after)


@case("pytorch#141684")
def op_that_a_policy_must_save(compile_):
    model, x = layers(), batch()
    save_copies = policy({torch.ops.exact.counting_copy.default: CheckpointPolicy.MUST_SAVE})

    def copying(x):
        for layer in model:
            x = custom_ops.counting_copy(layer(x)).sin()
        return x

    custom_ops.RUNS.clear()
    output = compile_(lambda x: checkpointed(copying, x, context_fn=save_copies))(x)
    return [*backpropagate(output, x, model), torch.tensor(custom_ops.RUNS.total())]


@case("pytorch#141259")
def cond_with_a_constant_branch(compile_):
    before, after, x = tower(depth=2), tower(depth=2), batch()

    @compile_
    def branching(x, flag):
        x = before(x)
        return after(x + torch.cond(flag, lambda x: x * x.sin(), lambda x: torch.ones_like(x), (x,)))

    steps = [backpropagate(branching(x, torch.tensor(flag)), x, before, after) for flag in (True, False)]
    return [*steps[0], *steps[1]]


@case("pytorch#120188")
def jagged_tensor_beside_a_counter(compile_):
    model, values, counter = tower(), batch(), torch.zeros(WIDTH)

    @compile_
    def counting(jagged, counter):
        counter.add_(1)
        return model(jagged)

    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 7, 29, ROWS]))
    return [*backpropagate(counting(jagged, counter).values(), values, model), counter]


@case("pytorch#186799")
def maximum_of_transcendental_values(compile_):
    model, x = layers(3), batch()

    @compile_
    def add_maxima(x):
        for layer in model:
            x = x + layer(x)[:, :3].atan2(x[:, :3].cos()).amax(1, keepdim=True)
        return x

    return backpropagate(add_maxima(x), x, model)
