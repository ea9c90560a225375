"""A run that is ready for its next step, and the moments at which it is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import checkpoint
import distributed
import pretrained
from config import Config
from console import say
from episodes import Actor
from interrupts import Interrupted
from learner import Learner
from lora import merged_weights
from run_folder import replacing


@dataclass
class Run:
    config: Config
    folder: Path
    start: int  # the steps already done
    learner: Learner
    actor: Actor

    def save(self, step: int) -> None:
        fingerprints = self.actor.data.fingerprints
        checkpoint.save(self.folder, step, self.learner, fingerprints, self.config.save.keep)

    @contextmanager
    def saving_if_interrupted(self, step: int) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self.save(step)
            say(f"Saved after step {step}." if step else "No step was done yet.")
            raise

    def save_final(self) -> None:
        self.actor.sampler.sleep()
        policy, is_main = self.learner.policy, distributed.rank() == 0
        weights = {name: w.cpu().float() for name, w in merged_weights(policy) if is_main}

        @distributed.main_only
        def write() -> None:
            with replacing(self.folder / "final") as folder:
                pretrained.save_pretrained(policy, self.actor.sampler.tokenizer, folder, weights)
                checkpoint.write_marker(folder, self.config.steps)

        write()
