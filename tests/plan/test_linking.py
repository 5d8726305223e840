"""Cutting a sequence at its repeats, and running the functions that come of it."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from remat.plan.linking import Call, Linker, Operand
from remat.plan.memory.audit import Event, Trace, audit_forward
from remat.plan.memory.gradients import Segment
from remat.plan.repeats import cuts_at_repeats


def stretches(text, required=()):
    cuts = cuts_at_repeats(text, [30] * len(text), required)
    return cuts and [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def test_equal_layers_become_equal_stretches_though_they_repeat_an_item_inside():
    assert stretches("xy" + "aaabcd" * 8 + "z") == ["xy", *["aaabcd"] * 8, "z"]


def test_layers_that_differ_in_one_item_share_the_rest():
    assert sum(map(len, set(stretches("abcdXefgh" * 8 + "abcdYefgh" * 8)))) <= 2 * 9


def test_a_sequence_with_little_repeated_stays_whole():
    assert stretches("abcdefghijklmnabc") is None


@given(st.text("abc", min_size=1, max_size=6), st.integers(12, 20), st.sets(st.integers(0, 11), max_size=1))
def test_the_stretches_make_up_the_sequence_and_start_where_they_must(layer, count, required):
    if found := stretches(layer * count, required):
        assert "".join(found) == layer * count and all(found)
        assert required <= {len("".join(found[:n])) for n in range(len(found))}


def call(arguments, outputs):
    return Call(tuple(Operand(name, name) for name in arguments), tuple(outputs))


def results(names):
    return [Operand(name, name) for name in names]


NEW = Trace(["x"], [Event("allocate", "y", 100), Event("free", "x")], ["y"])
VIEW = Trace(["x"], [], ["x"])
CONSTANT = Trace(["x"], [], ["constant"])


def donations(calls, traces, returned, donated=()):
    linker, found = Linker(["a"], donated, calls, results(returned)), []
    for trace in traces:
        found.append(linker.donated())
        linker.add(0, trace)
    return found


def test_a_function_may_write_over_what_nothing_else_refers_to():
    chain = [call("a", "b"), call("b", "c"), call("c", "d")]
    assert donations(chain, [NEW, NEW, NEW], "d") == [(), (0,), (0,)]
    assert donations(chain, [NEW, NEW, NEW], "bd", donated=[0]) == [(0,), (), (0,)]
    assert donations(chain, [VIEW, NEW, NEW], "d") == [(), (), (0,)]
    assert donations(chain, [NEW, VIEW, NEW], "bd") == [(), (), ()]
    assert donations(chain, [NEW, CONSTANT, NEW], "d") == [(), (0,), ()]


def test_a_chain_holds_two_values_at_a_time_and_gives_each_function_the_last_reference():
    linker = Linker(["a"], (), [call("a", "b"), call("b", "c"), call("c", "d")], results("d"))
    for _ in range(3):
        linker.add(0, NEW)
    source, trace = linker.finish(())
    alive = []

    class Value:
        def __init__(self):
            alive.append(id(self))

        def __del__(self):
            alive.remove(id(self))

    def function(arguments):
        arguments.clear()
        assert not alive
        return [Value()]

    exec(source, scope := {"remat_functions": [function]})
    assert len(scope["call"]([Value()])) == 1
    assert audit_forward(trace).peak_bytes == 200


def test_a_gradient_leaves_after_the_last_read_of_its_parameter_under_any_name():
    calls = [call("w", "v"), call("t", "g"), call("v", "u"), call("u", "h")]
    linker, order = Linker(["w", "t"], (), calls, results("gh")), []
    for trace in (VIEW, NEW, NEW, NEW):
        linker.add(0, trace)
    source, _ = linker.finish([Segment((0,), (0,))])
    exec(source, scope := {"remat_functions": [lambda _: [order.append("call")]]})
    for handed in scope["call"]([None, None]):
        order.append(list(handed))
    assert order == ["call", "call", "call", [0], "call"]
