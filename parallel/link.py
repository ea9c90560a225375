"""What joins the trainers and the sampler ranks, each of which are a world of their own.

Only a run with parallel.sampler_ranks has a Link. harness/lag.py says what goes over it.
"""

import pickle
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from config import UserError
from support.console import Interrupted, end_now

LONGEST_WAIT = timedelta(hours=2)  # for the rank with the longest replies, or for a slow disk
PULSE = 0.25  # seconds between two looks at whether all ranks of a Link are alive
GRACE = 2  # seconds that a rank has to end by itself, once another has failed
LONGEST_SILENCE = timedelta(minutes=5)  # of a node that is down, or of a call that holds the GIL
BUSY, DONE = "busy", "done"
LOST_PEER = re.compile(r"Connection (closed|reset) by peer")
ANOTHER_ENDED = "another rank has ended: see its error"


class Link:
    """The first trainer tells all samplers, and each sampler answers each trainer."""

    def __init__(self, store: Any, me: int, trainers: int, ranks: int, has_nccl: bool):
        def group(kind: Any, name: str, members: Sequence[int], wait: timedelta) -> Any:
            own = dist.PrefixStore(name, store)
            return kind(own, members.index(me), len(members), wait) if me in members else None

        self.me, self.trainers, self.samplers = me, trainers, range(trainers, ranks)
        self.is_sampler = me in self.samplers
        self.messages = group(dist.ProcessGroupGloo, "messages", range(ranks), LONGEST_WAIT)
        self.pulse = group(dist.ProcessGroupGloo, "pulse", range(ranks), LONGEST_SILENCE)
        self.has_nccl = has_nccl
        kind = dist.ProcessGroupNCCL if self.has_nccl else dist.ProcessGroupGloo
        self.weights = group(kind, "weights", [0, *self.samplers], LONGEST_WAIT)
        self.has_left = threading.Event()
        self.stop = threading.Event()  # once any rank has set it, it is soon set on all
        self.problem: str | None = None  # this rank's, or one that it has heard of

    def send(self, message: Any, to: int) -> None:
        body = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for tensor in torch.tensor([len(body)]), body:
            self.messages.send([tensor], to, 0).wait()

    def receive(self, source: int) -> Any:
        size = torch.tensor([0])
        self.messages.recv([size], source, 0).wait()
        body = torch.empty(int(size), dtype=torch.uint8)
        self.messages.recv([body], source, 0).wait()
        return pickle.loads(body.numpy().data)

    def tell(self, message: Any) -> None:
        if self.me == 0:
            for sampler in self.samplers:
                self.send(message, sampler)

    def hear(self) -> Any:
        message = self.receive(0)
        if isinstance(message, Interrupted):
            raise message
        return message

    def answer(self, message_for: Callable[[int], Any]) -> None:
        for trainer in range(self.trainers):
            self.send(message_for(trainer), trainer)

    def answers(self) -> list[Any]:
        return [self.receive(sampler) for sampler in self.samplers]

    def broadcast(self, tensor: Tensor) -> None:
        """From the first trainer's device to the samplers'."""
        if self.weights is not None:
            sent = tensor if self.has_nccl else tensor.cpu()
            self.weights.broadcast(sent, 0).wait()
            tensor.copy_(sent)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """End this rank soon after any other, however long the work or the NCCL call it is in."""
        watcher = threading.Thread(target=self.watch, daemon=True)
        watcher.start()
        try:
            yield
        except Interrupted:  # all ranks raise it together
            raise
        except BaseException as error:
            if isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
                watcher.join(2 * PULSE)
                raise UserError(self.problem or ANOTHER_ENDED) from None
            cause = error if isinstance(error, UserError) else repr(error)
            self.problem = self.problem or f"rank {self.me}: {cause}"
            raise
        finally:
            self.has_left.set()
            watcher.join(GRACE if self.problem else None)
            del self.messages  # which wakes the ranks that wait for one
            if not self.problem and self.weights is not None:
                self.weights.shutdown()

    def watch(self) -> None:
        """All ranks share their state, until all are done or one has failed."""
        states = [BUSY]
        try:
            while set(states) - {DONE} == {BUSY}:
                mine = (self.problem or DONE) if self.has_left.wait(PULSE) else BUSY
                rows = torch.zeros(self.samplers.stop, 1024, dtype=torch.uint8)
                flag_and_text = [int(self.stop.is_set()), *mine.encode(errors="replace")[:1023]]
                rows[self.me, : len(flag_and_text)] = torch.tensor(flag_and_text)
                self.pulse.allreduce([rows]).wait()
                if rows[:, 0].any():
                    self.stop.set()
                texts = map(bytes, rows[:, 1:].numpy())
                states = [text.rstrip(b"\0").decode(errors="ignore") for text in texts]
        except RuntimeError as error:
            is_lost = LOST_PEER.search(str(error))
            states = [ANOTHER_ENDED if is_lost else f"a rank has been silent for {LONGEST_SILENCE}"]
        self.problem = next((state for state in states if state not in (BUSY, DONE)), None)
        if self.problem and not self.has_left.wait(GRACE):
            end_now(self.problem)
