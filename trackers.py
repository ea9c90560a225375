"""Optional copies of the metrics in TensorBoard and Weights & Biases. Only rank 0 writes."""

import importlib.util
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

import distributed
from config import Config, require


def check_installed(config: Config) -> None:
    for name, is_on in {"tensorboard": config.log.tensorboard, "wandb": config.log.wandb}.items():
        require(not is_on or importlib.util.find_spec(name), f"log.{name}: pip install {name}")


class Trackers:
    def __init__(self, run: Path, config: Config, start: int) -> None:
        self.tensorboard: Any = None
        self.wandb: Any = None
        if config.log.tensorboard and distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            # What was logged after the checkpoint is about to be redone, and is hidden.
            self.tensorboard = SummaryWriter(
                str(run / "tensorboard"), purge_step=start and start + 1
            )
        if config.log.wandb and distributed.rank() == 0:
            self.wandb = start_wandb(run, config)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if self.tensorboard:
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **metrics})

    def close(self, failed: bool) -> None:
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(failed))


def start_wandb(run: Path, config: Config) -> Any:
    import wandb

    saved = run / "wandb" / "id"  # so that a resumed run goes on in the same charts
    if not saved.is_file():
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(secrets.token_hex(8), "utf-8")
    tracker = wandb.init(
        project=config.log.wandb,
        name=run.resolve().name,
        id=saved.read_text("utf-8") or None,
        resume="allow",
        dir=run,
        config=asdict(config),
        allow_val_change=True,
    )
    tracker.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint
    return tracker
