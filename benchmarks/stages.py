"""Pipeline stages beside full sharding: a rank's peak memory, the bytes sent, and the time idle.

    python benchmarks/stages.py [SETTINGS]

Each layout takes two GRPO steps with a KL term on the CPU, at one thread a rank. It needs Linux,
and a machine on which nothing else uses the cores or the loopback interface.

  peak    the highest resident size of any rank, less what it had before loading
  sent    over loopback in the second step: for the update, and to give the sampler its weights
  idle    the share of that update's passes in which a rank used no core, as a mean over the ranks.
          It is left out if there are more ranks than cores
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import distributed
import episodes
import train
import update
from config import Config
from harness import memory
from support.console import say
from update import accumulate_gradient, micro_batches

JOB = "smollm2 algo/grpo model.path=HuggingFaceTB/SmolLM2-360M-Instruct model.device=cpu steps=2 "
JOB += "rollout.prompts=8 rollout.samples=2 rollout.max_tokens=16 optim.micro_batch_tokens=128 "
JOB += "algo.minibatches=1 eval.every=0 save.every=0"
LAYOUTS = [(1, "parallel.pipeline=1")]
LAYOUTS += [(n, own) for n in (2, 4) for own in (f"parallel.pipeline={n}", "parallel.shard=full")]


def loopback_bytes() -> int:
    distributed.gather([])  # all have sent what they had to
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text("ascii"))


def measure(settings: list[str]) -> None:
    """On each rank. The last step's figures replace the first's."""
    seen: dict[str, float] = {}

    def before_loading(config: Config, job: memory.Job) -> None:
        seen.update(bare=memory.process_bytes(), estimate=memory.forecast(config, job).peak)

    def counted(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def counting(*args: Any) -> Any:
            before, result = loopback_bytes(), work(*args)
            seen[name] = loopback_bytes() - before
            return result

        return counting

    def timed(network: Any, groups: update.Examples, loss_function: Any, config: Config) -> Any:
        seen["batches"] = sum(distributed.gather([len(micro_batches(network, groups, config))]))
        began, used = time.perf_counter(), time.thread_time()
        result = accumulate_gradient(network, groups, loss_function, config)
        seen["idle"] = 1 - (time.thread_time() - used) / (time.perf_counter() - began)
        return result

    def report(*_: object, **__: object) -> None:
        ranks = distributed.world_size()
        peak = max(distributed.gather([memory.process_bytes() - seen["bare"]]))
        idle = sum(distributed.gather([seen["idle"]])) / ranks
        say(
            f"RESULT {ranks} rank(s), {settings[-1]}, {seen['batches']} micro-batches: "
            f"peak {peak / 1e9:.2f} GB (estimate {seen['estimate'] / 1e9:.2f}), "
            f"sent {(seen['annotate'] + seen['update']) / 1e9:.2f} + {seen['sync'] / 1e9:.2f} GB"
            + (f", idle {idle:.0%}" if ranks <= (os.cpu_count() or 1) else "")
        )

    with (
        mock.patch("harness.memory.report", before_loading),
        mock.patch("train.annotate", counted("annotate", update.annotate)),
        mock.patch("train.update", counted("update", update.update)),
        mock.patch("episodes.Actor.sync_weights", counted("sync", episodes.Actor.sync_weights)),
        mock.patch("update.accumulate_gradient", timed),
        mock.patch("harness.checkpoint.save_final", report),
    ):
        train.train(settings)


def launch(settings: list[str]) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # for Gloo: see sizing.py
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    for ranks, layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            job = [__file__, *JOB.split(), *settings, f"out={folder}/run", layout]
            command = [*torchrun, f"--nproc-per-node={ranks}", *job]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    (measure if "RANK" in os.environ else launch)(sys.argv[1:])
