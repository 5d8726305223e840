"""An op's seconds are predicted by a roofline over its FLOPs and the bytes that it moves."""

from dataclasses import replace

from remat.plan.cost.devices import DISK_BYTES_PER_SECOND, Device
from remat.plan.cost.flops import padding
from remat.plan.graph import Graph, Kind, Op, Unit, Work

# No timings of convolutions were fitted, so on a GPU they are taken to reach this share of a product's rate.
CONVOLUTION_SHARE = 0.93
CAUSAL_SHARE = 0.5  # A GPU skips the scores that a causal mask hides.
# A CPU's convolution computes at nearly its full rate, but waits for its memory traffic on top of that.
CPU_CONVOLUTION_EFFICIENCY = 0.95
# Elementwise code has no fused multiply-adds to count twice, and waits on its loads.
ELEMENTWISE_EFFICIENCY = 0.25
# A transfer that compute hides still costs launches and memory bandwidth.
LEAST_EXPOSED_SHARE = 0.1
SUMS = ("add", "addmm", "baddbmm", "addmm_in_fp32")  # A loop over tiles runs these in place.


def bytes_read(graph: Graph, op: Op) -> tuple[int, ...]:
    return op.reads or tuple(graph.values[value].bytes for value in op.inputs)


def arithmetic_seconds(arithmetic: int, device: Device) -> float:
    return arithmetic / (device.single_flops * ELEMENTWISE_EFFICIENCY)


def _dtype(graph: Graph, op: Op) -> str:
    """Return the dtype that an op computes in: its result's, unless it is a product of narrower operands."""
    operands = [graph.values[value].dtype for value in op.inputs if op.flops]
    narrow = [dtype for dtype in operands if dtype == "int8" or dtype.startswith("float8")]
    narrow += [dtype for dtype in operands if dtype in ("float16", "bfloat16")]
    return narrow[0] if narrow else graph.values[op.outputs[0]].dtype if op.outputs else ""


def work_of(graph: Graph, op: Op) -> Work:
    read, written = bytes_read(graph, op), sum(graph.values[value].bytes for value in op.outputs)
    if read and not written and op.target.rpartition(".")[2] in SUMS:
        written = read[0]  # A sum in place has no memory of its own, and writes back all that it read of its total.
    is_product = op.flops and op.unit is Unit.MATMUL and op.outputs
    padded = padding(op.flops, graph.values[op.outputs[0]].shape) if is_product else 0
    return Work(op.flops, op.unit, op.arithmetic, sum(read) + written, _dtype(graph, op), padding=padded)


def op_seconds(graph: Graph, op: Op, device: Device) -> float:
    return sum(work.runs * kernel_seconds(work, device) for work in op.body or [work_of(graph, op)])


def kernel_seconds(work: Work, device: Device) -> float:
    prices, rate = device.prices, device.flops(work.unit, work.dtype)
    traffic = work.bytes / (device.bytes_per_second * prices.bandwidth)
    slowdown = device.single_flops / device.double_flops if work.dtype == "float64" else 1
    other, nominal = slowdown * arithmetic_seconds(work.arithmetic, device), work.flops / rate
    if work.unit is Unit.CONVOLUTION and device.type == "cpu":
        return prices.launch_seconds + nominal / CPU_CONVOLUTION_EFFICIENCY + traffic
    if work.unit in (Unit.ATTENTION, Unit.CAUSAL_ATTENTION):
        nominal *= CAUSAL_SHARE if work.unit is Unit.CAUSAL_ATTENTION and device.type == "cuda" else 1
        compute = nominal / prices.attention + other + prices.attention_passes * traffic
        return prices.launch_seconds + max(compute, traffic)
    share = prices.single
    if device.type == "cuda" and rate > device.single_flops:
        share, nominal = prices.tensor_cores, (work.flops + work.padding) / rate
    compute = nominal / (share * (CONVOLUTION_SHARE if work.unit is Unit.CONVOLUTION else 1)) + other
    return prices.launch_seconds + (_norm(compute, traffic, prices.overlap) if work.flops else max(compute, traffic))


def _norm(first: float, second: float, power: float) -> float:
    """Return the p-norm of two numbers. Dividing by the larger keeps a high power from underflowing."""
    larger = max(first, second)
    return float(larger * (1 + (min(first, second) / larger) ** power) ** (1 / power))


def timed(graph: Graph, device: Device) -> Graph:
    """Return the graph with every op's seconds set for a device."""
    return replace(graph, ops=tuple(replace(op, seconds=op_seconds(graph, op, device)) for op in graph.ops))


def priced(graph: Graph, device: Device, offload_to_host: bool = False) -> Graph:
    """Return the graph with every op's seconds, and the price of offloading, set for a device."""
    return with_offload_priced(timed(graph, device), device, offload_to_host)


def with_offload_priced(graph: Graph, device: Device, offload_to_host: bool) -> Graph:
    """Return the graph with the price of offloading set. Its ops must have their seconds already."""
    ops = graph.ops
    # Each offloaded byte moves twice: out, and back.
    if not offload_to_host or not device.link_bytes_per_second:
        return Graph(graph.values, ops, 2 / DISK_BYTES_PER_SECOND)
    # Transfers overlap with compute, so only the part that the forward is too short to hide is paid for.
    saved = sum(value.bytes for value in graph.values if value.offloadable and value.kind is Kind.ACTIVATION)
    transfer = saved / device.link_bytes_per_second
    hidden = sum(op.seconds for op in ops if not op.backward) / transfer if transfer else 1
    return Graph(graph.values, ops, 2 * max(LEAST_EXPOSED_SHARE, 1 - hidden) / device.link_bytes_per_second)
