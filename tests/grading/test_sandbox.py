import os
import secrets
import socket
import sys

import pytest
from helpers import is_running, wait_until

from config import RewardConfig, UserError
from grading import sandbox
from reward import NO_ANSWER, Score, grade_code
from support import answers

linux = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap and these limits need Linux")
ASSERTS = {"tests": "assert add(2, 3) == 5\nassert [add(1, 1)] == [2]"}
STDIN = {"tests": {"inputs": ["2 3\n", "1 1"], "outputs": ["5\n", "2"]}}
ADD = "def add(a, b):\n    return a + b\n"
ECHO = "print(sum(map(int, input().split())), end=' \\n\\n')\n"


@pytest.fixture(
    params=[pytest.param(False, marks=[linux, pytest.mark.sandbox]), True],
    ids=["contained", "unsafe"],
)
def config(request):
    return RewardConfig(unsafe_code=request.param, memory_mb=256)


def graded(code, row, config):
    return grade_code(f"Here:\n```python\n{code}\n```\n", row, config=config)


@pytest.mark.parametrize(
    ("code", "row"),
    [
        (ADD, ASSERTS),
        (ADD + "print('chatter')\nif __name__ == '__main__':\n    input()", ASSERTS),
        ("def add(a: Optional[int], b): return sum(deque([a, b]))", ASSERTS),
        ("    return a + b", ASSERTS | {"starter": 'def add(a, b):\n    """Add."""\n'}),
        ("from __future__ import annotations\n" + ADD, ASSERTS | {"starter": "def add(): ...\n"}),
        ("x = bisect.bisect_left([1], 2)", {"tests": "assert x == 1"}),
        (ECHO, STDIN),
        (
            "if __name__ == '__main__':\n    print(sum(map(int, open(0).read().split())))\nexit()",
            STDIN,
        ),
    ],
)
def test_right_programs(code, row, config):
    assert graded(code, row, config) == Score(1.0, True, True)


@pytest.mark.parametrize(
    ("code", "row"),
    [
        ("", ASSERTS),
        ("def add(a, b): return 5", ASSERTS),
        ("def add(a, b): raise SystemExit(0)", ASSERTS),
        ("import os\nprint('passed', flush=True)\nos._exit(0)", ASSERTS),
        ("import atexit, os\natexit.register(os._exit, 0)\nadd = max", ASSERTS),
        ("class Yes:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Yes()", ASSERTS),
        ("f = abs = lambda x: 0", {"tests": "assert abs(f(1) - 2) < 1e-6"}),
        ("print(5)", STDIN),
        ("exit()", STDIN),
        (ECHO + "1 / 0", STDIN),
    ],
)
def test_wrong_programs_and_early_exits_earn_nothing(code, row, config):
    assert graded(code, row, config) == Score(0.0, False, True)


def test_an_endless_loop_is_a_timeout(config):
    config.timeout = 0.5
    assert graded("while True: pass", STDIN, config) == Score(0.0, False, True, "timeout")


@linux
@pytest.mark.parametrize(
    ("code", "reason"),
    [("x = bytearray(2**29)", "MemoryError"), ("while True: print('x' * 9999)", "too large")],
)
def test_a_memory_hog_and_a_flood_meet_their_limits(code, reason, config):
    assert reason in sandbox.failure(f"{code}\n{ECHO}", STDIN, config)


def test_the_environment_is_empty_and_the_folder_is_scratch(config, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    code = "import os; print(dict(os.environ), os.listdir()); open('litter', 'w')"
    for _ in range(2):
        output, problem = sandbox.run({"code": code, "input": ""}, config)
        assert (output.strip(), problem) == ("{} ['input.txt']", None)
    assert not os.path.exists("litter")


@linux
@pytest.mark.parametrize("ending", ["", "time.sleep(60)"])
def test_children_die_with_the_program(ending, config):
    marker, config.timeout = secrets.token_hex(8), 1
    child = f"[sys.executable, '-S', '-c', 'import time; time.sleep(60)', '{marker}']"
    detach = f"start_new_session={not config.unsafe_code}"
    code = f"import subprocess, sys, time\nsubprocess.Popen({child}, {detach})\n{ADD}{ending}"
    assert graded(code, ASSERTS, config).correct == (not ending)
    wait_until(lambda: not is_running(marker), seconds=10)


@linux
def test_files_and_the_network_are_out_of_reach_unless_unsafe(config, tmp_path):
    (tmp_path / "mine").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open({str(tmp_path / 'mine')!r})",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"import socket; socket.create_connection({server.getsockname()})",
        ]
        succeeded = [graded(f"{attempt}\n{ADD}", ASSERTS, config).correct for attempt in attempts]
    assert succeeded == [config.unsafe_code] * 3


def test_without_bubblewrap_only_the_unsafe_option_starts(monkeypatch):
    monkeypatch.setenv("PATH", "")
    sandbox.bubblewrap.cache_clear()
    with pytest.raises(UserError, match=r"not installed.*reward\.unsafe_code=true"):
        sandbox.check(RewardConfig())
    sandbox.check(RewardConfig(unsafe_code=True))


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\na\n```\nor\n```py\nb\n```", "b\n"),
        ("```python\na\n```\nIt prints\n```\n5\n```\n```bash\nls\n```", "a\n"),
        ("```\na\n```", "a\n"),
        ("</think> Here: ```python\na\n```", "a\n"),
        ("1. So:\n   ```Python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("<answer>```python\r\n    a\r\n```</answer>", "    a\n"),
        ("```python\na\n```\n```python\nb", "a\n"),
    ],
)
def test_the_last_python_block_counts(reply, code):
    assert answers.last_code(reply) == code


def test_code_outside_a_block_is_no_answer():
    assert grade_code(ADD, ASSERTS) == NO_ANSWER
