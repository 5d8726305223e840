"""Runs Triton kernels, both Inductor's and the user's, with Triton's interpreter on the card's memory."""

import math
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import scipy.special
import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch._inductor.config
import torch.utils._triton
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from tests.emulator import state, streams
from tests.emulator.kernels import on_host

MOST_BLOCK_ELEMENTS = 2**18
AS_IN_NUMPY = "exp exp2 expm1 log log2 log1p sqrt sin cos tanh floor ceil trunc isnan isinf signbit fmod"
LIBDEVICE = {name: getattr(np, name) for name in AS_IN_NUMPY.split()}
LIBDEVICE |= {"atan2": np.arctan2, "erf": scipy.special.erf, "pow": np.power}
LIBDEVICE |= {"nearbyint": np.rint, "rsqrt": lambda x: 1 / np.sqrt(x)}

captured = Counter()  # For each pass, this counts the calls that Inductor would have given to a CUDA graph.
_interpreted = cache(interpreter.InterpretedFunction)
# For the module of each running kernel or helper, this can undo the interpreter's changes to triton.language.
_patches = {}


def _launch(function, grid, args, kwargs, written=None):
    names = function.arg_names
    tensors = {name: value for name, value in [*zip(names, args), *kwargs.items()] if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.device != torch.device("cuda", streams.device_index()):
            state.faults.append(f"illegal address: {name} of {function.__name__} is on {tensor.device}")
    writes = [tensor for name, tensor in tensors.items() if written is None or name in written]
    streams.launch(function.__name__, None, list(tensors.values()), writes)
    if not state.computes:
        return
    try:
        with torch._C._DisableAutocast(), np.errstate(all="ignore"):
            _patches[None] = interpreter._patch_lang(function.fn)
            _interpreted(function.fn)[grid](*map(on_host, args), **{k: on_host(v) for k, v in kwargs.items()})
    finally:
        while _patches:
            _patches.popitem()[1].restore()


def _run_users_kernel(self, *args, grid, warmup=False, **kwargs):
    _launch(self, grid, args, kwargs)


def _run_inductors_kernel(self, *args, stream, **kwargs):
    config = max(self.configs, key=lambda config: math.prod(config.kwargs.values()))
    if not self.custom_kernel:
        config = _with_widest_block(self, config)
    args, grid = self._interpret_args_grid(args, config)
    named = dict(zip((parameter.name for parameter in self.fn.params if not parameter.is_constexpr), args))
    constants = {k: v for k, v in self.triton_meta["constants"].items() if k in self.fn.arg_names and k not in named}
    written = None if self.custom_kernel else [name for name in named if "out_ptr" in name or "ws_ptr" in name]
    _launch(self.fn, grid, (), constants | named | kwargs | config.kwargs, written and written + self.mutated_arg_names)


def _with_widest_block(kernel, config):
    """Return the config with the widest block that the kernel takes, since the interpreter is slow for each program."""
    if set(config.kwargs) - {"XBLOCK", "R0_BLOCK"} or "XBLOCK" not in config.kwargs:
        return config
    others = math.prod(size for name, size in kernel.size_hints.items() if name != "x")
    widest = min(kernel.size_hints["x"], TRITON_MAX_BLOCK["X"], max(MOST_BLOCK_ELEMENTS // others, 1))
    return triton.Config(config.kwargs | {"XBLOCK": widest})


def _call_helper(self, *args, **kwargs):
    if self.fn.__module__ not in _patches:
        _patches[self.fn.__module__] = interpreter._patch_lang(self.fn)
    return _interpreted(self.fn).rewrite()(*args, **kwargs)


def _from_numpy(function):
    def call(*arguments, **_):
        blocks = [argument for argument in arguments if isinstance(argument, tl.tensor)]
        widest = max(blocks, key=lambda block: len(block.shape))
        data = [a.handle.data if isinstance(a, tl.tensor) else getattr(a, "value", a) for a in arguments]
        result = np.asarray(function(*data))
        dtype = tl.int1 if result.dtype == bool else widest.dtype
        result = result if result.dtype == bool else result.astype(widest.handle.data.dtype)
        kind = tl.block_type(dtype, list(result.shape)) if widest.shape else dtype
        return tl.tensor(interpreter.TensorHandle(result, dtype), kind)

    return call


def _cast(self, source, target, cast=interpreter.InterpreterBuilder.cast_impl):
    """Cast with rounding to the nearest, as a GPU does. The interpreter would truncate to bf16."""
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return cast(self, source, target)
    rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _reduce_by_halves(self, blocks):
    """Reduce a block by combining its halves, since the interpreter combines only one element at a time."""
    blocks, axis = self.unravel(blocks, self.axis)
    while blocks[0].handle.data.shape[axis] > 1:
        halves = zip(*([self.to_tensor(h, b.dtype) for h in np.split(b.handle.data, 2, axis)] for b in blocks))
        blocks = self.combine_fn(*(block for half in halves for block in half))
        blocks = blocks if isinstance(blocks, tuple) else (blocks,)
    return [self.to_tensor(b.handle.data if self.keep_dims else b.handle.data.squeeze(axis), b.dtype) for b in blocks]


def _without_capture(function, *_, is_backward, **__):
    def run(inputs):
        captured["backward" if is_backward else "forward"] += 1
        return function(inputs)

    return run


def install():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=streams.device_index,
        get_current_stream=torch._C._cuda_getCurrentRawStream,
        get_benchmarker=lambda: lambda kernel, quantiles, **_: [0.0] * len(quantiles),
    )
    triton.runtime.driver.set_active(driver)
    torch.utils._triton.triton_hash_with_backend = lambda: "emulated"
    triton_helpers.set_driver_to_gpu = lambda: None
    # These load a compiled kernel or time one. remat pads products by its own pass, which does run here.
    for option in ("use_static_cuda_launcher", "bundle_triton_into_fx_graph_cache", "shape_padding"):
        setattr(torch._inductor.config, option, False)
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _run_inductors_kernel
    torch._inductor.compile_fx.cudagraphify = _without_capture
    triton.JITFunction.run = _run_users_kernel
    triton.JITFunction.__call__ = _call_helper
    interpreter.InterpreterBuilder.cast_impl = _cast
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    for name, function in LIBDEVICE.items():
        setattr(triton_helpers.libdevice, name, _from_numpy(function))
