"""A Llama of a billion parameters runs, from a cold cache, on a card of exactly the lowest total that remat accepts."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.null_gpu, pytest.mark.slow]


def test_five_steps_fit_the_lowest_total_and_use_nine_tenths_of_it(tmp_path, pytestconfig):
    def job(cache, *arguments):
        command = [sys.executable, "-m", "tests.nullgpu", "-m", "tests.nullgpu.llama_job", *map(str, arguments)]
        settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache)}
        settings.pop("TRITON_CACHE_DIR", None)
        done = subprocess.run(command, env=settings, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert done.returncode == 0 and "over the budget" not in done.stderr, done.stderr
        print(done.stdout)
        return json.loads(done.stdout)

    total = job("refused")["total_bytes"]
    run = job("accepted", total)
    assert run["extra_flops"] > 0 and total <= 1.1 * run["reserved_bytes"]
