"""Write a checkpoint, a run's final/ or its newest weights as a Hugging Face folder.

    flatzero export runs/mine/checkpoints/step-200 out=model
    flatzero export runs/mine out=model dtype=bf16         # half the size
    flatzero export runs/mine out=adapter adapter=true     # a LoRA run's peft adapter alone

Adapters are added to their weights in fp32. It runs in one process, on the CPU, and writes a layer
at a time. A model's own Python code runs only with model.trust_remote_code=true.
"""

import copy
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from config import Config, require
from distributed import DTYPES
from harness import adapters, contents, loading, records
from harness.checkpoint import Saved, save_model
from harness.loading import Source
from lora import merged_weights
from model import Policy
from support import cli
from support.console import say


@dataclass
class Options:
    out: str | None = None
    dtype: Literal["fp32", "bf16"] = "fp32"
    adapter: bool = False
    trust_remote_code: bool = False


def weights_in(path: Path, adapter: bool) -> Path:
    """A run stands for its newest weights. final/ has adapters merged, and its checkpoint apart."""
    require(path.is_dir(), f"there is no folder {path}")
    if cli.is_run_config(path / "config.yaml"):
        run, path = path, path / "final"
        step = records.newest_marker(run).get("step")
        require(step, f"{run} has no checkpoint or final/ yet")
        if best := records.read_json(run / records.BEST):
            say(f"This is the run's newest model. For its best, name {run / best['checkpoint']}")
    elif adapter and (saved := cli.run_config_of(str(path))):
        run, step = saved.parent, records.read_marker(path).get("step")
    else:
        return path
    return records.folders(run)[step] if step in records.complete_steps(run) else path


def save_adapter(policy: Policy, source: Source, dtype: torch.dtype, folder: Path) -> None:
    """For the model at `source.path`, and so with any adapter that the run began from."""
    base, first = loading.without_weights(source), None
    whole = adapters.whole_model(base, loading.from_pretrained(AutoConfig, source))
    if source.adapter:
        plain = source._replace(adapter=None)
        stored = loading.precision_of_files(plain)
        base, first = (loading.read_weights(AutoModelForCausalLM, plain, stored) for _ in range(2))
        adapters.attached(first, copy.deepcopy(whole), source.adapter)
    path = cli.portable("model.path", source.path)
    adapters.save(policy.lm, base, first, whole, path, dtype, folder)
    if step := records.read_marker(Path(source.path)).get("step"):  # its run may yet be extended
        records.write_json(folder / contents.TRAINED_ON, {"step": step})


def main(args: list[str]) -> None:
    options = Options()
    paths = cli.read_options(args, __doc__, options)
    require(len(paths) == 1, f"name one checkpoint or run to export, not {len(paths)}")
    transformers.logging.disable_progress_bar()
    folder = weights_in(Path(paths[0]).expanduser(), options.adapter)
    require(options.out, "name the new folder, as in out=model")
    out, dtype = Path(str(options.out)).expanduser().absolute(), DTYPES[options.dtype]
    is_free = not out.exists() or (out.is_dir() and not os.listdir(out))
    require(is_free, f"out: {out} holds something already: choose another")

    saved = Saved.at(str(folder), options.trust_remote_code)
    config = saved.config if saved else Config()
    config.model.trust_remote_code = options.trust_remote_code
    source = Source.of(config, "export", saved.base if saved else str(folder))
    if options.adapter:
        require(saved, f"adapter=true: {folder} has any adapters merged in. Name a checkpoint")
        require(config.lora.rank, f"adapter=true: {folder} was not trained with lora.rank")
    tokenizer = loading.load_tokenizer(source)
    stored = loading.precision_of_files(source)
    policy = loading.load_policy(source, torch.device("cpu"), stored, stored)
    if saved and config.lora.rank:
        saved.load_into(policy)
    weights = saved.weights(policy) if saved and not config.lora.rank else merged_weights(policy)

    with records.writing_to(out), records.replacing(out) as partial:
        partial.mkdir(parents=True)
        if options.adapter:
            save_adapter(policy, source, dtype, partial)
            tokenizer.save_pretrained(partial)
        else:
            save_model(policy, tokenizer, partial, weights, dtype)
    kind = f"an adapter for {source.path}" if options.adapter else "a model"
    say(f"{folder} is now {kind}, in {options.dtype}: {out}")


if __name__ == "__main__":
    with cli.plain_errors():
        main(sys.argv[1:])
