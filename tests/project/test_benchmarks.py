"""The benchmarks take hours, so this only shows that `make bench` finds them, and that they can start."""

import math
import shutil
import subprocess
import sys

import pytest

from actserve_cli.main import COMMANDS
from actserve_trainer.catalogue import ALGORITHMS
from benchmarks.__main__ import FOLDER, SHORT, modules
from benchmarks.commands.__main__ import CASES
from benchmarks.commands.cases import grows_faster
from tests.commands import ROOT


def test_every_benchmark_imports():
    assert {name for name, *_ in SHORT} < set(modules())
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules().values())}"], cwd=ROOT, check=True)


def test_a_benchmark_that_fails_does_not_hide_the_others(tmp_path):
    (folder := tmp_path / "benchmarks").mkdir()
    shutil.copy(FOLDER / "__main__.py", folder)
    for name, body in {"first": "1 / 0", "second": "print('a figure')", "on_gpu": "1 / 0"}.items():
        (folder / f"{name}.py").write_text(f'if __name__ == "__main__":\n    {body}\n')
    (folder / "helper.py").write_text("1 / 0")
    done = subprocess.run([sys.executable, "-m", "benchmarks", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "== first\n== second\na figure\n"
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "failed: first")


def test_every_command_is_timed():
    assert {case.name.split()[1].strip(",") for case in CASES if case.name.startswith("actserve ")} >= set(COMMANDS)
    assert {case.name.split()[2] for case in CASES if case.name.startswith("actserve train ")} >= set(ALGORITHMS)


@pytest.mark.parametrize("start_up", [0, 1])
def test_growth_beyond_the_input_is_flagged_whatever_the_start_up(start_up):
    def flagged(cost):
        return grows_faster(*(start_up + cost(size) / cost(1000) for size in (100, 1000, 10_000)))

    assert [flagged(cost) for cost in (lambda n: 1, lambda n: n, lambda n: n * math.log(n))] == [False] * 3
    assert [flagged(cost) for cost in (lambda n: n**1.5, lambda n: n**2)] == [True] * 2
