"""Tests that cards, counts and configs are accepted in the forms in which people have them."""

import json

import pytest

from remat.cli import _parser
from remat.errors import RematError
from remat.offline.configs import is_config, read_config
from remat.offline.device import device_named
from tests.offline.jobs import analyze

CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "note": "é"}


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("4090", "rtx4090"),
        (" RTX 5090 ", "rtx5090"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("nvidia  h100 80gb hbm3\n", "h100"),
        ("NVIDIA RTX A6000", "a6000"),
        ("A10G", "a10g"),
    ],
)
def test_a_card_is_known_by_any_of_its_names(given, name):
    assert device_named(given).name == name


@pytest.mark.parametrize("given", ["8192", "8k", " 8 K", "8,192", "8_192"])
def test_a_length_is_read_as_people_write_it(given):
    assert _parser().parse_args(["analyze", "hf:x", "--seq", given]).seq == 8192


@pytest.mark.parametrize("given", ["0k", "8,19", "1.5", "k"])
def test_any_other_length_is_refused(given, capsys):
    with pytest.raises(SystemExit):
        _parser().parse_args(["analyze", "hf:x", "--seq", given])
    assert "such as 1024 or 8k" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_found_and_read_in_any_encoding(tmp_path, encoding):
    (file := tmp_path / "config.json").write_text(json.dumps(CONFIG, ensure_ascii=False), encoding)
    assert all(is_config(path) and read_config(path) == CONFIG for path in (file, tmp_path))
    (tmp_path / "graph-0.json").touch()
    assert not is_config(tmp_path)


def test_a_syntax_error_gets_its_line(capsys, tmp_path):
    (file := tmp_path / "model.json").write_text('{\n"model_type": "llama",\n"hidden_size": 32\n"vocab_size": 8}')
    for target in (file, f"hf:{file}"):
        status, _, err = analyze(capsys, target, "--seq", 8)
        assert status == 2 and "line 4, column 1" in err


def test_other_json_is_no_config(tmp_path):
    (file := tmp_path / "config.json").write_text("[]")
    with pytest.raises(RematError, match="model_type"):
        read_config(file)
