import pytest

from remat.plan.cost.devices import DEVICES
from remat.plan.cost.seconds import priced
from remat.plan.fuse import choose_kernels, fuse
from remat.plan.graph import Fusion, Unit
from remat.plan.memory.allocator import MIB
from tests.plan.graphs import graph_of

INLINE, ROOT = {"fusion": Fusion.INLINE}, {"fusion": Fusion.ROOT}


def kernels_of(graph):
    return [" ".join(graph.ops[i].name for i in kernel.members) for kernel in choose_kernels(graph, DEVICES["cpu"])]


def test_an_elementwise_chain_is_one_kernel_and_the_backward_inlines_it_again():
    graph = graph_of(
        ("mm", "x", MIB), ("neg", "mm", MIB, INLINE), ("exp", "neg", MIB, INLINE), ("out", "exp", 4),
        ("d1", "neg mm", MIB, INLINE), ("d0", "d1", 4),
    )  # fmt: skip
    assert kernels_of(graph) == ["mm", "neg exp", "out", "neg d1", "d0"]


def test_a_sum_is_stored_rather_than_keep_its_terms_across_a_library_call():
    graph = graph_of(
        ("a", "x", MIB), ("b", "x", MIB), ("ab", "a b", MIB, INLINE), ("c", "x", MIB), ("abc", "ab c", 4, ROOT),
        ("d0", "abc", 4),
    )  # fmt: skip
    assert "ab" in kernels_of(graph)


def test_a_mask_that_needs_no_gradient_is_made_in_the_forward():
    graph = graph_of(
        ("mm", "x", 4 * MIB), ("out", "mm", 4),
        ("d2", "out", 4 * MIB), ("dmask", "mm", MIB, {**INLINE, "dtype": "bool"}), ("d0", "dmask d2", 4 * MIB, INLINE),
    )  # fmt: skip
    fused = fuse(graph, choose_kernels(graph, DEVICES["cpu"]))
    assert [op.name for op in fused.ops if not op.backward] == ["mm", "dmask", "out"]


def test_a_small_reduction_shares_a_function_with_the_scaling_that_reads_it():
    def fused_forward(reduced_bytes):
        graph = graph_of(
            ("mm", "x", MIB), ("mean", "mm", reduced_bytes, ROOT), ("scaled", "mm mean", MIB, INLINE),
            ("out", "scaled", 4), ("d0", "out mean", 4),
        )  # fmt: skip
        fused = fuse(graph, choose_kernels(graph, DEVICES["cpu"]))
        return [[fused.values[value].name for value in op.outputs] for op in fused.ops if not op.backward]

    assert fused_forward(64) == [["mm"], ["mean", "scaled"], ["out"]]
    assert fused_forward(MIB // 2) == [["mm"], ["mean"], ["scaled"], ["out"]]


def test_a_shared_value_is_stored_before_its_cast_to_a_wider_dtype():
    cast = {**INLINE, "target": "prims.convert_element_type"}
    graph = graph_of(
        ("out", "x", 4), *((f"d{n}", "out", MIB) for n in range(5)), ("dsum", "d0 d1 d2 d3 d4", MIB, INLINE),
        ("dwide", "dsum", 2 * MIB, cast), ("da", "dwide", MIB, ROOT), ("db", "dwide", MIB, ROOT), ("dx", "da db", 4),
    )  # fmt: skip
    assert kernels_of(graph)[-4:] == ["dsum", "dwide da", "dwide db", "dx"]


@pytest.mark.parametrize(
    ("call", "reads", "size", "expected"),
    [
        ({}, "dshared b", MIB, ["db", "dcall"]),
        ({}, "dshared b", 2 * MIB, ["dcall", "db"]),
        ({}, "dshared b dcall", MIB, ["dcall", "db"]),
        ({"ordered": True}, "dshared b", MIB, ["dcall", "db"]),
        ({"mutates": (0,)}, "dshared b", MIB, ["dcall", "db"]),
        ({"unit": Unit.MATMUL}, "dshared b", MIB, ["dcall", "db"]),
    ],
    ids=["frees more", "frees no more", "reads the call", "past an effect", "past a write", "past a product"],
)
def test_a_reader_of_a_shared_gradient_passes_a_convolution_only_if_that_is_safe_and_frees_memory(
    call, reads, size, expected
):
    graph = graph_of(
        ("a", "x", MIB), ("b", "x", MIB), ("dshared", "a b", MIB, ROOT), ("da", "dshared a", MIB, ROOT),
        ("dcall", "da", MIB, {"unit": Unit.CONVOLUTION} | call), ("db", reads, size, ROOT), ("dx", "dcall db", 4),
    )  # fmt: skip
    assert kernels_of(graph) == ["a", "b", "dshared", "da", *expected, "dx"]


def test_an_op_takes_the_longer_of_its_arithmetic_and_its_memory_traffic():
    h100 = DEVICES["h100"]
    graph = priced(graph_of(("mm", "x", 1000, {"flops": 10**12, "dtype": "bfloat16"}), ("d0", "mm", 10**9)), h100)
    assert graph.ops[0].seconds == pytest.approx(1e12 / (h100.prices.tensor_cores * 989e12), rel=0.01)
    assert graph.ops[1].seconds == pytest.approx(1e9 / (h100.prices.bandwidth * 3350e9), rel=0.02)
