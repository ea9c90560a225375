import pytest
from helpers import ROOT

from support.worker import Worker, WorkerError


@pytest.fixture
def worker(tmp_path):
    """It answers 12 / x."""
    source = f"import sys; sys.path.append({str(ROOT)!r}); from support.worker import serve\n"
    (tmp_path / "divide.py").write_text(source + "serve(lambda x: 12 // x)", "utf-8")
    return Worker(tmp_path / "divide.py")


@pytest.mark.parametrize("asked_before", [0, 1], ids=["starting", "answering"])
def test_an_interrupt_shifts_no_later_answer(asked_before, worker, monkeypatch):
    def interrupt(timeout):
        raise KeyboardInterrupt

    assert [worker.ask([1], 60) for _ in range(asked_before)] == [12] * asked_before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker.lines, "get", interrupt)
        worker.ask([2], 60)
    assert [worker.ask([x], 60) for x in (3, 4)] == [4, 3]


def test_a_worker_that_raises_is_kept(worker):
    process = worker.process
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        worker.ask([0], 60)
    assert (worker.ask([6], 60), worker.process) == (2, process)
