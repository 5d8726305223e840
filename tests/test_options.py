from pathlib import Path
from types import SimpleNamespace

import numpy as np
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
        *((typed, Budget("bytes", 6 * 10**9)) for typed in ("6e9", "6E+9", "6_000_000_000", "6G", "6 g", "6e3 MB")),
        *((number(2**20), Budget("bytes", 2**20)) for number in (np.int32, np.int64, np.uint64, np.float32)),
        (np.float32(0.5), Budget("share", 0.5)),
        ("512Mi", Budget("bytes", 2**29)),
        ("24G total", Budget("total", 24 * 10**9)),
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
    [
        *("1,5 GB", "6 GiB each", "lots", "", "0%", "140%", "40% total", "6e", "1e999", "1e999G", "1.2.3G", "_"),
        *(-1, 0.0, 40.0, True, None, float("nan"), float("inf"), np.int64(-1), np.bool_(True)),
    ],
)
def test_a_bad_budget_is_quoted_with_what_is_accepted(given):
    with pytest.raises(remat.RematError, match='"6GiB"') as caught:
        parse_options({"budget": given})
    assert repr(given) in str(caught.value)


@pytest.mark.parametrize(("given", "cause"), [("1,500 MB", "A comma could mark"), (6.5, "Give it a unit")])
def test_an_ambiguous_budget_is_not_guessed(given, cause):
    with pytest.raises(remat.RematError, match=cause):
        parse_options({"budget": given})


@pytest.mark.parametrize("given", ["host", "cpu", " CPU ", torch.device("cpu")])
def test_cpu_means_the_host(given):
    assert parse_options({"offload": given}).offload == "host"


@pytest.mark.parametrize("given", ["spill", "./cpu", "./none", Path("cpu"), Path("off")])
def test_any_other_word_and_any_path_is_a_directory(given):
    assert parse_options({"offload": given}).offload == Path(given).absolute()


@pytest.mark.parametrize("option", ["offload", "capture"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *((word, "Leave the option out") for word in ("none", "None", " off", "TRUE", "false")),
        ("~no-such-user/x", "names no user's home directory"),
        (" ", "is not a path"),
        ("a\0b", "is not a path"),
        (True, "It takes .*a directory"),
    ],
)
def test_what_names_no_directory_is_refused_and_makes_none(tmp_path, monkeypatch, option, given, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(remat.RematError, match=cause):
        compiled(mlp(1), **{option: given})(torch.randn(4, 32))
    assert not list(tmp_path.iterdir())


def test_a_users_home_is_used_only_if_it_exists(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setattr("pwd.getpwnam", lambda _: SimpleNamespace(pw_dir=str(home)))
    with pytest.raises(remat.RematError, match="names no user's home directory"):
        parse_options({"offload": "~nobody/x"})
    home.mkdir()
    assert parse_options({"offload": "~nobody/x"}).offload == home / "x"


@pytest.mark.parametrize("option", ["offload", "capture"])
def test_a_directory_that_cannot_be_made_is_not_a_compiler_error(tmp_path, option):
    (tmp_path / "file").touch()
    with pytest.raises(remat.RematError, match="Not a directory"):
        compiled(mlp(1), **{option: tmp_path / "file" / "x"})(torch.randn(4, 32))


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
