"""Stands in for ATen's CUDA kernels with the CPU's, which run on the card's memory and use CUDA's layouts."""

import threading
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.emulator import attention, runtime, state, streams

aten = torch.ops.aten
# Tensors up to this many elements are computed even when only allocating, since Python may branch on masks and counts.
MOST_COMPUTED = 2**17
# On an H100, each thread that multiplies takes this much (see torch's CublasHandlePool.cpp).
BLAS_WORKSPACE_BYTES = 32 * 2**20
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# On CUDA these work in fp32, and their results' dtypes or strides differ from the CPU's.
UNLIKE_THE_CPU = ("convolution", "attention", "batch_norm", "layer_norm", "softmax")
ON_THE_CPU = {
    "_softmax": lambda x, dim, _: aten._softmax(x, dim, False),
    "_log_softmax": lambda x, dim, _: aten._log_softmax(x, dim, False),
    "_softmax_backward_data": lambda *args: aten._softmax_backward_data(*args[:3], args[0].dtype),
    "_log_softmax_backward_data": lambda *args: aten._log_softmax_backward_data(*args[:3], args[0].dtype),
    "cudnn_batch_norm": lambda *args: (*aten.native_batch_norm(*args), None),
    "cudnn_batch_norm_backward": lambda x, incoming, *args: aten.native_batch_norm_backward(
        incoming, x, *args[:5], True, args[5], [True] * 3
    ),
}
WITHOUT_A_CPU_KERNEL = ["addmm.dtype", "addmm.dtype_out"]
WITHOUT_A_CPU_KERNEL += ["convolution", "convolution_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"] + [
    f"_scaled_dot_product_{kind}_attention{direction}"
    for kind in ("flash", "efficient", "cudnn")
    for direction in ("", "_backward")
]

_library = torch.library.Library("aten", "IMPL")
_plain_dispatch = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
_blas_workspaces = {}


def on_host(value):
    if isinstance(value, torch.Tensor):
        return torch.ops.emulator.on_host(value.detach()) if value.is_cuda else value
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


_fake_mode = cache(FakeTensorMode)


def _allocate_results(op, args, kwargs):
    with torch._C._ForceDispatchKeyGuard(*_plain_dispatch), torch.no_grad(), _fake_mode():
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, _like, (args, kwargs))
        fakes = op(*fake_args, **fake_kwargs)
    if op is aten._scaled_dot_product_efficient_attention.default:
        fakes = (*fakes[:2], torch.tensor(0), torch.tensor(0))  # The real kernel's seed and offset are on the host.
    return tree_map_only(torch.Tensor, _like, fakes)


@torch._disable_dynamo  # After a graph break, Dynamo would trace this as the model's own code.
def _kernel(op, *args, **kwargs):
    name, schema = op._schema.name.removeprefix("aten::"), op._schema.arguments
    given = {a.name: a.default_value for a in schema} | dict(zip((a.name for a in schema), args)) | kwargs
    written = [given[a.name] for a in schema if a.alias_info and a.alias_info.is_write]
    on_card = [tensor for tensor in _tensors(given) if tensor.is_cuda]
    device = on_card[0].device if on_card else given["device"]
    if len({tensor.device for tensor in on_card}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    skipped = not state.computes and any(tensor.numel() > MOST_COMPUTED for tensor in on_card)
    returns_written = written and all(result.alias_info for result in op._schema.returns)
    by_rule = not returns_written and (skipped or any(word in name for word in UNLIKE_THE_CPU))
    results = _allocate_results(op, args, kwargs) if by_rule else None
    _take_workspace(name, device, given)
    if not skipped:
        computed = _compute(op, name, device, given, args, kwargs)
        if not returns_written:
            results = _to_card(computed, results, device)
    elif by_rule:
        for tensor in _tensors(results):  # Two sums of one large weight then agree, as its fingerprints have to.
            if tensor.is_cuda and not tensor.is_floating_point() and tensor.numel() <= MOST_COMPUTED:
                on_host(tensor).zero_()
    streams.launch(name, device, on_card, [tensor for tensor in _tensors((written, results)) if tensor.is_cuda])
    if returns_written:
        return (None, written[0], tuple(written))[min(len(op._schema.returns), 2)]
    return results


def _take_workspace(name, device, given):
    if name in PRODUCTS and (handle := (threading.get_ident(), device)) not in _blas_workspaces:
        _blas_workspaces[handle] = torch.empty(BLAS_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    if "_attention" in name:
        attention.check(name, given)
        _ = [torch.empty(size, dtype=torch.uint8, device=device) for size in attention.scratch_bytes(name, given)]


def _compute(op, name, device, given, args, kwargs):
    if "_attention" in name:
        return attention.run(name, device, tree_map(on_host, given))
    args, on_cpu = tree_map(on_host, (args, kwargs))
    if name in PRODUCTS or (any(word in name for word in UNLIKE_THE_CPU) and not op._schema.is_mutable):
        return _in_single_precision(op, name, args, on_cpu)
    unsized = [a.name for a in op._schema.arguments if a.is_out and not _tensors(kwargs[a.name])[0].numel()]
    on_cpu |= {argument: torch.empty(0, dtype=kwargs[argument].dtype) for argument in unsized}
    draws = torch.Tag.nondeterministic_seeded in op.tags
    # A scalar that was wrapped as a tensor arrives as a number, which only the op's overload for scalars may take.
    has_number = any(
        a.type == torch.TensorType.get() and not torch.is_tensor(v) and v is not None
        for a, v in zip(op._schema.arguments, args)
    )
    with runtime.drawing_from(*runtime.next_philox_state(device)) if draws else nullcontext():
        computed = (op.overloadpacket if has_number else op)(*args, **on_cpu)
    for argument in unsized:
        on_host(kwargs[argument].resize_(on_cpu[argument].shape)).copy_(on_cpu[argument])
    return computed


def _in_single_precision(op, name, args, kwargs):
    halves = (torch.float16, torch.bfloat16)
    widened = tree_map_only(torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in halves else tensor, args)
    if name not in PRODUCTS:
        computed = ON_THE_CPU.get(name, op)(*widened, **kwargs)
        if "batch_norm" in name:  # It updates its running statistics, and its schema does not say so.
            for tensor, wide in zip(_tensors(args), _tensors(widened)):
                if tensor.ndim == 1 and tensor is not wide:
                    tensor.copy_(wide)
        return computed
    out = args[0] if op._schema.is_mutable and "out" not in kwargs else kwargs.pop("out", None)
    product = getattr(aten, name)(*_tensors(widened), **kwargs)  # An `out_dtype` is that of the first argument.
    return product.to(args[0].dtype) if out is None else out.copy_(product)


def _to_card(computed, results, device):
    if results is None:
        results = tree_map_only(torch.Tensor, partial(torch.empty_like, device=device), computed)
    pairs = [(results, computed)] if isinstance(results, torch.Tensor) else zip(*map(tree_leaves, (results, computed)))
    for result, value in pairs:
        if isinstance(result, torch.Tensor) and value is not None and result.numel() and value.numel():
            on_host(result).copy_(value.reshape(result.shape))
    return results


def _copy(target, source, non_blocking=False):
    """Copy a tensor. Only a copy within a card, or a non-blocking one with pinned memory, returns before it is done."""
    device = (target if target.is_cuda else source).device
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    waits = (host is not None and not (non_blocking and host.is_pinned())) or (
        host is None and target.device != source.device
    )
    if waits:
        streams.current_stream(source.device if source.is_cuda else device).synchronize()
    elif host is not None and host.numel():
        streams.unprotect(host)
    if state.computes or target.numel() <= MOST_COMPUTED:
        on_host(target).copy_(on_host(source))
    reads, writes = ([tensor] if tensor.is_cuda or not waits else [] for tensor in (source, target))
    streams.launch("a copy", device, reads, writes)
    if waits:
        streams.current_stream(device).synchronize()
    return target


def _item(tensor):
    streams.launch("item", tensor.device, [tensor], [])
    streams.current_stream(tensor.device).synchronize()
    return on_host(tensor).item()


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    torch.ops.emulator.set_storage(tensor, storage, offset, size, stride or torch.empty(size, device="meta").stride())
    return tensor


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return _set(tensor, tensor.new_empty(size).untyped_storage(), 0, size)


def install():
    own = {
        "copy_": _copy,
        "resize_": _resize,
        "set_.source_Storage": _set,
        "set_.source_Storage_storage_offset": _set,
        "_local_scalar_dense": _item,
    }
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or has_kernel(qualified, "CUDA"):
            continue
        if name in own:
            _library.impl(name, torch._disable_dynamo(own[name]), "CUDA")
        elif has_kernel(qualified, "CPU") or name in WITHOUT_A_CPU_KERNEL:
            packet, _, overload = name.partition(".")
            _library.impl(name, partial(_kernel, getattr(getattr(aten, packet), overload or "default")), "CUDA")
