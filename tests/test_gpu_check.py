"""The command's own logic. `.ci/run` runs the whole of it."""

import sys

import pytest
from helpers import is_running, wait_until

from benchmarks import gpu_check
from benchmarks.gpu_check import Part, check


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
def test_it_goes_on_past_a_part_that_fails_or_hangs(tmp_path):
    sleeper = f"import time; time.sleep(99)  # {tmp_path}"
    start = f"subprocess.run([sys.executable, '-c', {sleeper!r}])"
    hangs = f"import subprocess, sys; print('so far'); {start}"
    first = [Part("A", ["-c", "1 / 0"], 60), Part("B", ["-c", hangs], 3)]
    falls_back = "import sys; print(6 * 7); sys.stderr.write('step 1\\nwarning: no graphs')"
    last = [Part("C", ["-c", falls_back], 60)]
    assert not check([first, last], "# A card", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text("utf-8")
    expected = ["# A card", "A: failed", "ZeroDivisionError", "B: ran out", "    so far"]
    expected += ["C: passed", "    42", "    warning: no graphs"]
    assert [text for text in expected if text not in report] == []
    assert "    step 1" not in report
    wait_until(lambda: not is_running(sleeper))
    assert check([last], "", tmp_path / "report.md")


@pytest.mark.parametrize("obstacle", [None, "it needs a compiler"])
def test_without_a_gpu_it_says_whether_one_is_simulated(obstacle, monkeypatch, tmp_path):
    monkeypatch.setattr("simulated_gpu.why_not", lambda: obstacle)
    (tests, job), _ = gpu_check.stages(False, tmp_path)
    for part in (tests, job):
        assert (part.arguments[0] == gpu_check.SIMULATOR) == (obstacle is None)
    assert (obstacle or "No time here is a GPU's") in gpu_check.heading(False)


def test_ci_may_not_skip_the_gpu_tests(monkeypatch):
    monkeypatch.setattr("simulated_gpu.why_not", lambda: "it needs a compiler")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    monkeypatch.setenv("CI", "true")
    with pytest.raises(SystemExit, match="it needs a compiler"):
        gpu_check.main()
