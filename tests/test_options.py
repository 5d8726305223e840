import pytest
import torch

import remat
from remat.options import Budget, parse_options
from tests.support import compiled, mlp


@pytest.mark.parametrize(
    ("given", "budget"),
    [
        (1000, Budget("bytes", 1000)),
        ("1000", Budget("bytes", 1000)),
        (6e9, Budget("bytes", 6 * 10**9)),
        ("6GiB", Budget("bytes", 6 * 2**30)),
        (" 6.5 gb\r\n", Budget("bytes", 6_500_000_000)),
        ("200\N{NO-BREAK SPACE}MiB", Budget("bytes", 200 * 2**20)),
        (0.4, Budget("share", 0.4)),
        (1.0, Budget("share", 1)),
        ("0.4", Budget("share", 0.4)),
        ("40 %", Budget("share", 0.4)),
        ("MIN", Budget("min")),
        ("auto ", Budget("auto")),
        ("24 GiB  Total", Budget("total", 24 * 2**30)),
    ],
)
def test_a_budget_is_read_as_people_type_it(given, budget):
    assert parse_options({"budget": given}).budget == budget


@pytest.mark.parametrize(
    "given",
    ["1,5 GB", "6G", "6 GiB each", "lots", "", "0%", "140%", "40% total", -1, 0.0, 40.0, True, None, float("nan")],
)
def test_a_bad_budget_is_quoted_with_what_is_accepted(given):
    with pytest.raises(remat.RematError, match='"6GiB"') as caught:
        parse_options({"budget": given})
    assert repr(given) in str(caught.value)


def test_one_pattern_need_not_be_in_a_list():
    assert parse_options({"keep": " *.mlp "}).keep == ("*.mlp",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgte": "1GiB"}, "unknown option 'budgte'. The options are budget, compiler"),
        ({"compiler": "tvm"}, '\'tvm\'. It takes "inductor" or "eager"'),
        ({"keep": [3]}, r"\[3\]. It takes glob patterns"),
        ({"mode": "reduce-overhead"}, "cannot go with compiler='eager'"),
        ({"compiler": "inductor", "inductor": {"no_such": 1}}, "Inductor has no option 'no_such'"),
    ],
)
def test_a_bad_option_reaches_the_caller_unwrapped(options, message):
    with pytest.raises(remat.RematError, match=message):
        compiled(mlp(1), **options)(torch.randn(4, 32))


def test_the_partitioner_takes_planning_options_only():
    with pytest.raises(remat.RematError, match="unknown option 'compiler'"):
        remat.partitioner(compiler="eager")
