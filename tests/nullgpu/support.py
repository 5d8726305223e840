"""Models at real widths, which cost nothing where kernels do nothing."""

import torch
import transformers

MIB = 2**20


def empty(*shape, dtype=torch.bfloat16):
    """Return zeros on the GPU, which are valid indices on a real card too. Floats require a gradient."""
    return torch.zeros(shape, dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)


def decoder(config=transformers.LlamaConfig, **changes):
    sizes = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 1}
    settings = sizes | {"num_attention_heads": 4, "num_key_value_heads": 1, "use_cache": False} | changes
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config(**settings), dtype=torch.bfloat16).train()


def compiled(function, compiler="inductor", dynamic=None, **options):
    return torch.compile(function, backend="remat", dynamic=dynamic, options={"compiler": compiler, **options})


def backward_of(run, *inputs):
    """Return a step that leaves no gradient behind, so that each run of it starts alike."""
    owner = run.parameters() if isinstance(run, torch.nn.Module) else ()
    leaves = [tensor for tensor in (*inputs, *owner) if tensor.requires_grad]

    def step():
        run(*inputs).backward()
        for tensor in leaves:
            tensor.grad = None

    return step
