"""The run folder and its checkpoints: claim, save and resume, so that a crash loses nothing.

A checkpoint is the trained weights, the optimizers' state, the KL coefficient, a fork's own state
and, with lag, the replies in flight.

Prompts and random numbers follow from the seed and the step, so they need no saving. Each rank
writes the rows that it holds and reads the rows that it needs, so any number of ranks and any
shard mode can resume. Nothing is pickled, which rules out torch's distributed checkpoints.
"""

import errno
import itertools
import json
import math
import os
import re
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.optim import Optimizer
from transformers.modeling_utils import str_to_torch_dtype

import distributed
import lora
import model
from config import Config, UserError, require, settings
from data import Data
from episodes import Acting
from harness import contents, identity, lag, loading, optimizers
from harness.records import (
    BEST,
    KEEP,
    LOCK,
    LOCKS,
    MARKER,
    check_lock,
    complete_steps,
    first_unused,
    flush,
    folders,
    holds_lock,
    read_json,
    read_marker,
    replacing,
    with_settings,
    write_json,
    write_marker,
)
from support import cli
from support.console import Interrupted, say
from update import Learner

IN_FLIGHT = "in_flight"  # a tensor of bytes: see lag.packed
SAMPLER = "sampler"  # the role of the weights that a batch which was broken off needs
SECONDS_FOR_LOCK = 2  # the ranks of a killed job take a moment to notice
WRITTEN_AT_ONCE = 2**24  # numbers: embeddings can be larger than a rank's share of the weights
OWN_FILE = re.compile(rf"rank-\d+\.safetensors|\.?{MARKER}(\.partial|\.damaged)?|\.tmp\w{{6}}")
CODES = {dtype: code for code, dtype in str_to_torch_dtype.items()}  # in a safetensors file
PLAIN_ADAMW = [{"kind": "AdamW", "groups": [{}]}]  # of a checkpoint that names no optimizers
OPTIMISTIC = "the score that chose it is optimistic: for a fair one, evaluate it on other problems"

Named = Iterator[tuple[str, Tensor]]
Pieces = list[tuple[int, Any]]  # of one tensor: each one's first row, and a view of it on disk


@contextmanager
def claimed(out: str | None, prefix: str) -> Iterator[Path]:
    """`out`, or a new folder, locked against other jobs. A new one that stays empty is removed."""
    with ExitStack() as stack:
        folder = distributed.main_only(claim)(out, prefix, stack)
        try:
            yield folder
        except OSError as error:
            check_lock(folder)
            name = os.fsdecode(error.filename or os.sep)
            is_inside = Path(os.path.abspath(name)).is_relative_to(os.path.abspath(folder))
            if folder.exists() and not is_inside and error.errno != errno.EROFS:
                raise
            cause = f"{name}: {error.strerror}" if folder.exists() else "it has vanished"
            raise UserError(f"out: cannot write to {folder}: {cause}") from None


def claim(out: str | None, prefix: str, stack: ExitStack) -> Path:
    try:
        folder = Path(out).expanduser() if out else new_folder(Path("runs"), prefix)
        require(not folder.is_file(), f"out: {folder} is a file, not a folder")
        is_new = not (out and folder.exists())
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its process ends, however that happens.
        lock = filelock.FileLock(folder / LOCK, timeout=SECONDS_FOR_LOCK)
        lock.acquire()
        LOCKS[folder] = os.stat(folder / LOCK)
        stack.callback(release, folder, lock, is_new)
    except filelock.Timeout:
        raise UserError(f"out: another job is using {folder}") from None
    except OSError as error:
        raise UserError(f"out: cannot write to {error.filename}: {error.strerror}") from None
    return folder


def release(folder: Path, lock: filelock.BaseFileLock, is_new: bool) -> None:
    is_ours = holds_lock(folder)
    del LOCKS[folder]
    lock.release()
    with suppress(OSError):
        if is_new and is_ours and set(os.listdir(folder)) <= {LOCK}:
            (folder / LOCK).unlink(missing_ok=True)
            folder.rmdir()


def new_folder(parent: Path, prefix: str) -> Path:
    parent.mkdir(exist_ok=True)
    name = prefix + time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def settings_with_effect(config: Config) -> dict[str, Any]:
    """For a marker, since anyone can edit config.yaml."""
    listed = [(key, value) for key, spec, value in settings(config) if spec.metadata["has_effect"]]
    return {key: cli.portable(key, value) for key, value in listed if key != "steps"}


def write_config(config: Config, target: Path, header: str = cli.RUN_HEADER) -> None:
    values = asdict(config)
    del values["out"]
    for section, name in (key.split(".") for key in cli.PATH_KEYS):
        values[section][name] = cli.portable(f"{section}.{name}", values[section][name])
    with replacing(target) as path:
        path.write_text(f"{header}\n{yaml.safe_dump(values, sort_keys=False)}", "utf-8")


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(2**24):
            total = zlib.crc32(piece, total)
    return total


class Checkpoints:
    """Those of one run. Every rank calls the methods."""

    def __init__(
        self, run: Path, config: Config, learner: Learner, actor: Acting, marks: identity.Marks
    ) -> None:
        self.run, self.config, self.learner, self.actor = run, config, learner, actor
        self.origin = {"data": marks, "settings": settings_with_effect(config)}
        self.first_settings = {
            role: optimizers.settings_of(learner.optimizers[network])
            for role, network in learner.trained().items()
        }

    def check_can_save(self) -> None:
        """After each step, so that a fork does not learn of it only at its first checkpoint."""
        problem, state = None, self.learner.state
        try:
            require(optimizers.is_json(state), "Learner.state is not JSON, with text for keys")
            for own in self.learner.optimizers.values():
                optimizers.check(own)
        except UserError as error:
            problem = str(error)
        everyone = distributed.gather([(problem, problem or json.dumps(state))])
        for problem, _ in everyone:
            require(problem is None, f"this run cannot be saved: {problem}")
        require(len(set(everyone)) == 1, "Learner.state must be the same on all ranks")

    def save(self, step: int) -> None:
        folder, learner = self.run / "checkpoints" / f"step-{step}", self.learner
        distributed.main_only(check_lock)(folder)
        if step == 0 or distributed.main_only(read_marker)(folder):
            return
        state: dict[str, Any] = {"kl_coef": learner.kl_coef, "state": learner.state}
        state["optimizers"] = {
            role: optimizers.described(learner.optimizers[network], self.first_settings[role])
            for role, network in learner.trained().items()
        }
        if isinstance(self.actor, lag.Remote) and self.actor.broken_off:
            state["broken_off"] = self.actor.broken_off
        if isinstance(self.actor, lag.Ahead) and self.actor.rounds:
            state["rounds"] = self.actor.rounds
        files = write_tensors(folder, self.tensors)
        complete(self.run, step, self.config, files=files, **self.origin, **state)

    def tensors(self) -> Named:
        yield from my_tensors(self.learner)
        if isinstance(self.actor, lag.Ahead) and (in_flight := lag.packed(self.actor.in_flight)):
            yield f"{IN_FLIGHT}@0", torch.frombuffer(bytearray(in_flight), dtype=torch.uint8)
        if isinstance(self.actor, lag.Remote) and self.actor.broken_off:
            for name, parameter in self.learner.policy.named_parameters():
                if parameter.requires_grad and distributed.rank() == 0:
                    yield f"{SAMPLER}/{name}/weight@0", self.actor.samplers_weight(name)

    @contextmanager
    def saved_if_stopped(self, step: int) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self.save(step)
            say(f"Saved after step {step}." if step else "No step was done yet.")
            raise

    def keep_if_best(self, step: int, scores: dict[str, float]) -> None:
        score = {n: scores[f"eval/{n}"] for n in ("accuracy", "reward") if f"eval/{n}" in scores}
        if self.config.save.best and is_best(self.run, step, score):
            self.save(step)
            mark_best(self.run, step, score, self.config)

    def save_final(self, tokenizer: Any) -> None:
        save_final(self.run, self.config.steps, self.learner.policy, tokenizer, **self.origin)

    def restore(self, step: int, dataset: Data) -> None:
        folder, learner = folders(self.run)[step], self.learner
        marker = read_marker(folder)
        learner.kl_coef, learner.state = marker["kl_coef"], marker.get("state", {})
        if isinstance(self.actor, lag.Ahead):
            self.restore_in_flight(self.actor, folder, marker, dataset)
        with opened(folder) as saved:
            for role, network in learner.trained().items():
                own = learner.optimizers[network]
                optimizers.restore_groups(own, marker.get("optimizers", {}).get(role, PLAIN_ADAMW))
                fill_state(own, fill_weights(network, role, saved, folder), saved)

    def restore_in_flight(
        self, actor: lag.Ahead, folder: Path, marker: dict[str, Any], dataset: Data
    ) -> None:
        with opened(folder) as saved:
            texts = [piece[:].numpy().tobytes() for _, piece in saved[IN_FLIGHT]]
            actor.in_flight, actor.rounds = lag.unpacked(texts, dataset), marker.get("rounds", [])
            if "broken_off" not in marker:
                return
            fill_weights(self.learner.policy, SAMPLER, saved, folder)
        self.actor.sync_weights(self.learner.policy)
        actor.sample_ahead(*marker["broken_off"])


def my_tensors(learner: Learner) -> Named:
    """What this rank writes, as ROLE/PARAMETER/KIND@FIRST_ROW. Every rank must go through it."""
    for role, network in learner.trained().items():
        own = learner.optimizers[network]
        state = optimizers.own_state(own)
        splits_state = optimizers.inner(own[0]) is not own[0]
        for name, parameter in network.named_parameters():
            kinds = {"weight": parameter.detach()} if parameter.requires_grad else {}
            for kind, value in state.get(parameter, {}).items():
                kind = optimizers.marked(parameter, kind, value)
                kinds[kind] = optimizers.as_tensor(kind, value)
            for kind, tensor in kinds.items():
                rows, first = distributed.local_rows(tensor)
                is_mine = distributed.holds_first_copy(parameter)
                is_mine |= kind != "weight" and splits_state
                if rows.shape[1:] != tensor.shape[1:]:  # parallel.tensor has split its columns
                    ranks = tensor.device_mesh.size()  # type: ignore[attr-defined]
                    count = math.ceil(len(tensor) / ranks)
                    first, is_mine = distributed.rank() % ranks * count, True
                    rows = distributed.whole(tensor, network.device)[first : first + count]
                if is_mine and len(rows):
                    yield f"{role}/{name}/{kind}@{first}", rows


def write_tensors(folder: Path, tensors: Callable[[], Named]) -> dict[str, int]:
    """This rank's file. Returns the checksums of all ranks' files."""
    path, written, problems = folder / f"rank-{distributed.rank()}.safetensors", [], []
    # Some are gathered from other ranks. To fetch those twice is better than to hold them all.
    shapes, values = {name: tensor.to("meta") for name, tensor in tensors()}, tensors()
    try:
        folder.parent.mkdir(exist_ok=True)  # but not the run's own, if that has vanished
        folder.mkdir(exist_ok=True)
        if shapes:
            stream_safetensors(path, shapes, values)
            flush(path)
            written.append((path.name, checksum(path)))
    except OSError as error:
        problems.append(str(error))
    deque(values, 0)  # if this rank has failed, the others are still gathering
    if problems := distributed.gather(problems):
        distributed.main_only(delete)(folder)
        raise UserError(
            f"cannot write {folder}: {problems[0]}. Earlier checkpoints are intact, and the same "
            "command goes on from the newest"
        )
    return dict(distributed.gather(written))


def save_final(run: Path, step: int, policy: model.Policy, tokenizer: Any, **origin: Any) -> None:
    """`origin` goes into the marker, as it does into a checkpoint's."""
    weights = lora.merged_weights(policy)

    @distributed.main_only
    def write() -> None:
        with ExitStack() as after:
            after.callback(deque, weights, 0)  # if it fails, the others are still gathering
            folder = after.enter_context(replacing(run / "final"))
            folder.mkdir()  # transformers would make a run folder that has vanished
            try:
                save_model(policy, tokenizer, folder, weights, torch.float32)
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot write {run / 'final'}: {error}") from None
            files = {"model.safetensors": checksum(folder / "model.safetensors")}
            write_marker(folder, step, files=files, **origin)
            earlier = set_aside(run, step)
        for path in earlier.iterdir() if earlier else ():
            is_users = not path.name.startswith(("model", *contents.TOKENIZER_FILES))
            if is_users and not (run / "final" / path.name).exists():
                with suppress(OSError):  # on another disk, it stays with its model
                    path.rename(run / "final" / path.name)

    if distributed.rank() > 0:
        deque(weights, 0)  # gathering a shard takes every rank
    write()


def set_aside(run: Path, step: int) -> Path | None:
    """Any model in final/, even one that seems damaged. In one move, so that it stays whole."""
    final, was = run / "final", read_marker(run / "final").get("step", step)
    if not any(final.glob("model*")):
        return None
    check_lock(final)
    earlier = run / contents.FINALS / f"step-{was}"
    if was == step or os.path.lexists(earlier):
        earlier = first_unused(earlier.parent, "replaced-")
    earlier.parent.mkdir(exist_ok=True)
    if final.is_symlink():  # a relative one would break
        earlier.symlink_to(final.resolve())
        final.unlink()
    else:
        final.rename(earlier)
    return earlier


def save_model(
    policy: model.Policy,
    tokenizer: Any,
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
) -> None:
    """A Hugging Face folder, of which only a layer's weights are in memory at a time."""
    lm = policy.lm
    loading.save_pretrained(policy, tokenizer, folder, {})
    lm.config.dtype = dtype  # transformers has recorded that of the model's own weights
    lm.config.save_pretrained(folder)
    stock = lora.stock_parameters(lm).items()
    empty = ((name, torch.empty(p.shape, dtype=dtype, device="meta")) for name, p in stock)
    stored = lora.as_in_files(lm, ((name, weight.to(dtype)) for name, weight in weights))
    stream_safetensors(folder / "model.safetensors", dict(lora.as_in_files(lm, empty)), stored)


def stream_safetensors(
    path: Path, shapes: dict[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """A piece at a time. The library would hold all tensors in host memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, like in sorted(shapes.items(), key=lambda item: -item[1].itemsize):  # so, aligned
        offsets = [end, end + like.nbytes]
        end += like.nbytes
        header[name] = {"dtype": CODES[like.dtype], "shape": like.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            for piece in tensor.flatten().split(WRITTEN_AT_ONCE):
                file.write(piece.cpu().contiguous().view(torch.uint8).numpy().data)


def reader(path: Path) -> Any:
    """Linux refuses the library's usual mapping of a file that is larger than the host's memory."""
    return safe_open(path, "pt", backend="pread")


@distributed.main_only
def complete(run: Path, step: int, config: Config, **state: Any) -> None:
    check_lock(run)
    for name in ("metrics.jsonl", "samples.jsonl"):  # no checkpoint may be ahead of the logs
        flush(run / name)
    write_marker(folders(run)[step], step, **state)
    prune(run, step, config)


def prune(run: Path, step: int, config: Config) -> None:
    kept = [*complete_steps(run)[-(config.save.keep or KEEP) :], read_json(run / BEST).get("step")]
    if config.lora.rank:  # a finished model's adapters are apart nowhere else
        kept += [*folders(run, contents.FINALS), read_marker(run / "final").get("step")]
    for old, folder in folders(run).items():
        if old < step and old not in kept:
            delete(folder)


@distributed.main_only
def is_best(run: Path, step: int, score: dict[str, float]) -> bool:
    """Among the checkpoints; step 0 has none. Of equals, the earliest stays."""
    best = read_json(run / BEST)
    is_kept = best.get("step") in complete_steps(run) and best["step"] < step
    name = "accuracy" if "accuracy" in best.keys() & score else "reward"  # a judge gives no other
    return step > 0 and not (is_kept and best.get(name, -math.inf) >= score[name])


@distributed.main_only
def mark_best(run: Path, step: int, score: dict[str, float], config: Config) -> None:
    best = {"step": step, "checkpoint": f"checkpoints/step-{step}", **score}
    write_json(run / BEST, best | {"note": OPTIMISTIC})
    prune(run, step, config)


def delete(folder: Path) -> None:
    """Only what a run writes, and the marker first, so that a part is never taken for the whole."""
    check_lock(folder)
    with suppress(OSError):  # at the latest, if a user has put files of their own there
        (folder / MARKER).unlink(missing_ok=True)
        for path in folder.iterdir():
            if OWN_FILE.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


def damage(folder: Path) -> str | None:
    """Of a checkpoint."""
    marker = read_marker(folder)
    if not marker.keys() >= {"files", "data", "kl_coef"}:
        return f"{MARKER} cannot be read"
    return wrong_checksum(folder, marker["files"])


def wrong_checksum(folder: Path, files: dict[str, int]) -> str | None:
    for name, expected in files.items():
        if not (folder / name).is_file() or checksum(folder / name) != expected:
            return f"{name} is missing, cut short or corrupt"
    return None


def damage_of_model(folder: Path) -> str | None:
    """Of a final/. Its settings may have been edited, and format 1 has no checksum of it."""
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        is_there = (folder / name).exists() or name != "tokenizer.json"
        if is_there and not contents.as_json(folder / name):
            return f"{name} is missing or cut short"
    for path in list(folder.glob("model*.safetensors")) or [folder / "model.safetensors"]:
        try:
            reader(path)
        except (OSError, SafetensorError):
            return f"{path.name} is missing or cut short"
    return wrong_checksum(folder, read_marker(folder).get("files", {}))


@distributed.main_only
def newest_intact(run: Path) -> int:
    """The step to resume after, or 0."""
    damaged: list[Path] = []
    for step, folder in reversed(folders(run).items()):
        if not (folder / MARKER).exists():
            continue
        if problem := damage(folder):
            say(f"warning: {folder} is passed over: {problem}")
            damaged.append(folder)
            continue
        for bad in damaged:
            (bad / MARKER).replace(bad / f"{MARKER}.damaged")
        return step
    require(not damaged, f"{run} has no intact checkpoint. Delete its checkpoints/ to start over")
    return 0


@contextmanager
def opened(folder: Path) -> Iterator[dict[str, Pieces]]:
    saved: dict[str, Pieces] = defaultdict(list)
    with ExitStack() as stack, torch.no_grad():
        for name in read_marker(folder)["files"]:
            file = stack.enter_context(reader(folder / name))
            for key in file.keys():  # noqa: SIM118
                tensor, _, first = key.rpartition("@")
                saved[tensor].append((int(first), file.get_slice(key)))
        yield saved


def fill_weights(
    network: model.Network, role: str, saved: dict[str, Pieces], folder: Path
) -> dict[str, Tensor]:
    """Fill the trained parameters, and return them by their keys."""
    own = set(network.trainable())
    trained = {f"{role}/{name}": p for name, p in network.named_parameters() if p in own}
    for key, parameter in trained.items():
        fill_weight(parameter, key, saved, folder)
    return dict(trained)


def fill_weight(weight: Tensor, key: str, saved: dict[str, Pieces], folder: Path) -> None:
    require(
        shape(saved[f"{key}/weight"]) == (list(weight.shape) or [1]),
        f"{folder} does not fit {key}: the model has changed since the run began",
    )
    fill(weight, saved[f"{key}/weight"])


def fill_state(
    own: list[Optimizer], parameters: dict[str, Tensor], saved: dict[str, Pieces]
) -> None:
    """Of the optimizers of one network, whose trained parameters these are."""
    state = optimizers.own_state(own)
    for name, pieces in list(saved.items()):
        key, _, kind = name.rpartition("/")
        parameter = parameters.get(key)
        if parameter is None or parameter not in state or kind == "weight":
            continue
        _, piece = pieces[0]
        if optimizers.is_like_parameter(kind):
            value = torch.zeros_like(parameter, dtype=str_to_torch_dtype[piece.get_dtype()])
            fill(value, pieces)
        else:
            value = optimizers.from_row(kind, piece[:][0], parameter.device)
        state[parameter][kind.partition(":")[0]] = value


def shape(pieces: Pieces) -> list[int]:
    shapes = [piece.get_shape() for _, piece in pieces]
    return [sum(rows for rows, *_ in shapes), *shapes[0][1:]] if shapes else []


def fill(tensor: Tensor, pieces: Pieces) -> None:
    rows, mine, left = distributed.local_block(tensor)
    columns = [slice(left, left + width) for width in rows.shape[1:2]]
    for first, piece in pieces:
        start, end = max(first, mine), min(first + piece.get_shape()[0], mine + len(rows))
        if start < end:
            rows[start - mine : end - mine] = piece[start - first : end - first, *columns]


# --- A checkpoint's policy alone, to evaluate or export -------------------------------------------
class Saved(NamedTuple):
    folder: Path
    config: Config  # as it was trained
    base: str  # the model that has the shapes, the tokenizer and any frozen weights

    @classmethod
    def at(cls, path: str, trusted: bool) -> "Saved | None":
        """None if `path` is no checkpoint, and so may be a model. `trusted`: its code may run."""
        if not cli.is_checkpoint(path):
            return None
        folder, saved = Path(path).expanduser(), cli.run_config_of(path)
        problem = damage(folder)
        require(not problem, f"the checkpoint {folder} is damaged or unfinished: {problem}")
        marker, run = read_marker(folder), saved.parent if saved else folder
        require(
            saved or marker.get("settings"), f"{folder} needs its run's config.yaml: move it back"
        )
        config = with_settings(cli.load_config([str(saved)]) if saved else Config(), marker)
        config.model.trust_remote_code = trusted
        final, marks = run / "final", identity.recorded(run, marker)
        if not config.lora.rank:  # all weights are replaced, so final/ is as good a mould
            if read_marker(final) and not damage_of_model(final):
                return cls(folder, config, str(final))
            for name in ("model.path weights", "model.path"):  # the second is format 1's
                marks.pop(name, None)
        first = config.model.path = config.model.path or str(run / "init")
        base = identity.find(config, "model.path", marks)
        cli.check_model_path(f"the model that {folder} began from", base or first)
        require(base, f"{folder} holds weights or adapters for another model than {first} is now")
        return cls(folder, config, base)

    def load_into(self, policy: model.Policy) -> None:
        """`policy` holds the base. Under LoRA it gains the adapters, apart as in training."""
        if self.config.lora.rank:
            lora.add_adapters(policy, self.config.lora, seed=0)
        with opened(self.folder) as saved:
            fill_weights(policy, "policy", saved, self.folder)

    def weights(self, policy: model.Policy) -> Named:
        """Of a run without LoRA, one at a time. `policy` holds the base, and stays as it is."""
        with opened(self.folder) as saved:
            for name, base in policy.lm.named_parameters():
                weight = torch.empty(base.shape) if base.requires_grad else base
                if base.requires_grad:
                    fill_weight(weight, f"policy/lm.{name}", saved, self.folder)
                yield name, weight
