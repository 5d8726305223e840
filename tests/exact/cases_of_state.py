"""Cases in which the forward depends on state that the backward lacks: autocast, generators and written tensors."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

from tests.exact import custom_ops
from tests.exact.cases import (
    MANY_ROWS,
    ROWS,
    WIDTH,
    backpropagate,
    batch,
    case,
    checkpointed,
    layers,
    low_precision,
    policy,
    tower,
)


@case("pytorch#71124", dtype=torch.bfloat16)
def backward_outside_autocast(compile_):
    model, x = tower(), batch()
    with low_precision():
        output = compile_(model)(x)
    return backpropagate(output, x, model)


@case("pytorch#179804")
def fp32_island_under_autocast(compile_):
    model, x = tower(), batch()

    def island(x):
        with low_precision(enabled=False):
            return model(x)

    with low_precision():
        output = compile_(island)(x)
    return backpropagate(output, x, model)


@case("pytorch#194329", dtype=torch.float16)
def backward_inside_autocast_with_dynamic_sizes(compile_):
    model, x = tower(), batch()
    for linear, _ in model:
        nn.utils.parametrizations.weight_norm(linear)
    with low_precision(torch.float16):
        return backpropagate(compile_(model, dynamic=True)(x), x, model)


@case("pytorch#193338", dtype=torch.bfloat16)
def one_weight_cast_in_three_checkpoints(compile_):
    shared, x = tower(depth=2), batch()
    save_products = policy({torch.ops.aten.addmm.default: CheckpointPolicy.MUST_SAVE})

    def thrice(x):
        for _ in range(3):
            x = x + checkpointed(shared, x, context_fn=save_products)
        return x.bfloat16()

    with low_precision():
        output = compile_(thrice)(x)
    return backpropagate(output, x, shared)


class AutocastProduct(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@case("TransformerEngine#70", dtype=torch.bfloat16)
def function_that_relies_on_autocast(compile_):
    model, x = layers(bias=False), batch()

    def products(x):
        for layer in model:
            x = AutocastProduct.apply(x, layer.weight).tanh()
        return x

    with low_precision():
        output = compile_(products, fullgraph=False)(x)
    return backpropagate(output, x, model)


def dropout():
    return nn.Dropout(0.4)


@case("pytorch#190717", random=True)
def dropout_in_every_block(compile_):
    model, x = tower(dropout), batch(MANY_ROWS, WIDTH)
    return backpropagate(compile_(model)(x), x, model)


@case("pytorch#14253", random=True)
def draws_after_two_checkpointed_steps(compile_):
    model, x = tower(dropout), batch(MANY_ROWS, WIDTH)

    @compile_
    def by_block(x):
        for block in model:
            x = checkpointed(block, x)
        return x

    return [*backpropagate(by_block(x), x, model), *backpropagate(by_block(x), x, model), torch.rand(3)]


@case("pytorch#143431", random=True)
def draw_that_nothing_reads(compile_):
    model, x = tower(), batch()

    @compile_
    def wasteful(x):
        unread = torch.rand(ROWS, WIDTH)
        return model(x) + torch.rand(unread.shape)

    return [*backpropagate(wasteful(x), x, model), torch.rand(3)]


def through_layers(compile_, step, *extras):
    """Run `x = step(layer, x, *its extras)` for four layers, and return a function that runs the backward."""
    model, x = layers(), batch()

    @compile_
    def run(x):
        for layer, *own in zip(model, *extras):
            x = step(layer, x, *own)
        return x

    output = run(x)
    return lambda: backpropagate(output, x, model)


@case("pytorch#190758", random=True)
def custom_op_declared_random(compile_):
    return through_layers(compile_, lambda layer, x: (layer(x) * custom_ops.declared_noise(x.detach())).tanh())()


@case("pytorch#190758", random=True)
def custom_op_secretly_random(compile_):
    return through_layers(compile_, lambda layer, x: (layer(x) * custom_ops.secret_noise(x.detach())).tanh())()


def causal_attention(compile_, dropout_p):
    model, x = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(3)), batch(4, ROWS // 4, WIDTH)

    @compile_
    def attend(x):
        for projection in model:
            heads = torch.unflatten(projection(x), 2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
            x = x + F.scaled_dot_product_attention(*heads, None, dropout_p, True).transpose(1, 2).flatten(2)
        return x

    return backpropagate(attend(x), x, model)


@case("pytorch#187985")
def fused_attention(compile_):
    return causal_attention(compile_, 0.0)


@case("pytorch#99905", random=True)
def attention_with_dropout(compile_):
    return causal_attention(compile_, 0.3)


@case("pytorch#96136")
def batch_norm_over_two_steps(compile_):
    model, x = tower(lambda: nn.BatchNorm1d(WIDTH)), batch()
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        linear.bias = None  # The norm would cancel the bias, and leave it a gradient that is all rounding.
    run = compile_(model)
    backpropagate(run(x))
    return [*backpropagate(run(x), x, model), *model.buffers()]


@case("YOLO-Master#262")
def batch_norm_in_a_checkpoint(compile_):
    blocks = [[nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.SiLU()] for _ in range(3)]
    model, x = nn.Sequential(*(module for block in blocks for module in block)), batch(4, 3, 6, 6)
    return [*backpropagate(compile_(lambda x: checkpointed(model, x))(x), x, model), *model.buffers()]


@case("pytorch#197039")
def buffer_overwritten_after_it_is_read(compile_):
    centres = list(map(torch.randn, [WIDTH] * 4))

    def centre_and_track(layer, x, centre):
        x = (layer(x) - centre).sin()
        centre.lerp_(x.detach().mean(0), 0.5)
        return x

    return [*through_layers(compile_, centre_and_track, centres)(), *centres]


def with_buffer_edited(compile_, edit):
    centre = torch.randn(WIDTH)
    finish = through_layers(compile_, lambda layer, x: (layer(x) - centre).sin())
    edit(centre)
    return finish()


@case("pytorch#197039")
def buffer_edited_before_the_backward(compile_):
    return with_buffer_edited(compile_, lambda buffer: buffer.add_(1))


@case("pytorch#197039")
def buffer_edited_behind_its_version_counter(compile_):
    return with_buffer_edited(compile_, lambda buffer: buffer.data.add_(1))


@case("pytorch#197039", recomputes=False)
def outputs_edited_before_the_backward(compile_):
    model, x = layers(), batch()

    @compile_
    def every_product(x):
        products = [model[0](x)]
        for layer in model[1:]:
            products.append(layer(products[-1].tanh()))
        return products

    return backpropagate(sum(product.mul_(3) for product in every_product(x)), x, model)


@case("pytorch#185497")
def differentiable_input_overwritten(compile_):
    model, x = tower(), batch()
    victim = x.clone()
    return [*backpropagate(compile_(lambda x: model(x.sin_()))(victim), x, model), victim]


@case("functorch#565")
def writes_through_views_of_activations(compile_):
    def edit(layer, x):
        x = layer(x)
        x[:, 1::2] *= 2
        x.T[0].sub_(1)
        return x.tanh_()

    return through_layers(compile_, edit)()


def with_tally(compile_, in_forward, in_backward):
    class Tally(torch.autograd.Function):
        @staticmethod
        def forward(context, x, tally):
            if in_forward:
                tally.add_(in_forward)
            context.tally = tally
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            context.tally.add_(in_backward(gradient))
            return gradient, None

    model, x, tally = tower(), batch(), torch.zeros(WIDTH)
    first, second = model[:2], model[2:]
    output = compile_(lambda x: second(Tally.apply(first(x), tally)))(x)
    return [tally.clone(), *backpropagate(output, x, model), tally]


@case("pytorch#154820")
def buffer_written_by_both_passes(compile_):
    return with_tally(compile_, 1, lambda gradient: gradient.sum(0))


@case("pytorch#155242")
def backward_write_that_needs_no_gradient(compile_):
    return with_tally(compile_, 0, lambda gradient: torch.full((WIDTH,), 10.0))


@case("pytorch#134468")
def custom_op_that_writes_to_scratch(compile_):
    def gated(layer, x):
        gate = torch.ones_like(x)
        custom_ops.accumulate_sine_(gate, x.detach())
        return (layer(x) * gate).tanh()

    return through_layers(compile_, gated)()


@case("torchtitan#4568")
def custom_op_with_a_declared_effect(compile_):
    custom_ops.RUNS.clear()
    results = through_layers(compile_, lambda layer, x: custom_ops.effectful_copy(layer(x)).sin())()
    return [*results, torch.tensor(custom_ops.RUNS.total())]
