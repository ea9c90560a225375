import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_compiling_saves_kernels_and_bytes_and_later_steps_prepare_nothing(simulator):
    command = [sys.executable, "benchmarks/gpu_cost.py", "--model=tiny"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    totals, _, kinds, _, steps = (
        [line.strip("|").split("|") for line in part.splitlines()[2:]]
        for part in result.stdout.strip().split("\n\n")
    )

    def cell(table, name, setting, column):
        (row,) = (row for row in table if (row[0].strip(), row[1].strip()) == (name, setting))
        return float(row[2 + column].replace(",", ""))

    def eager_and_compiled(table, name, column):
        return (cell(table, name, setting, column) for setting in ("off", "on"))

    for name, column in ("Decoding, 256 rows", 0), ("Training pass", 0), ("Training pass", 1):
        eager, compiled = eager_and_compiled(totals, name, column)  # kernels, or bytes
        assert 0 < compiled < 0.8 * eager
    eager, compiled = eager_and_compiled(kinds, "Training pass", 0)  # products stay cuBLAS's
    assert eager == compiled > 0

    eager, compiled = ([tuple(map(int, x.split(","))) for x in row[1:]] for row in steps)
    assert eager[0][1] == 0 < compiled[0][1]
    assert [compilations for _, compilations in compiled[1:]] == [0] * 4
    assert eager[-1] == compiled[-1] == (0, 0)
