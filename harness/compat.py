"""Every name of an earlier release that has moved or gone.

An install adds flatzero-compat.pth, which starts the hook with Python. It answers for a retired
module only if flatzero's folder is on the path and nothing else has that name. A name that has
moved is read from its new home, and assigning to it assigns there. Assigning to a wrapper warns.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, and where its names are looked for now. With none, it is still there.
MODULES = {
    "activations": "support.logprobs model",
    "advantage": "update",
    "answers": "support.answers",
    "attention": "",
    "batching": "distributed",
    "checkpoint": "harness.records harness.checkpoint",
    "cli": "support.cli",
    "clock": "support.console",
    "config": "",
    "console": "support.console",
    "cpu": "support.linear harness.memory",
    "critic": "model",
    "data": "",
    "distributed": "",
    "episodes": "",
    "evaluate": "",
    "fast_paths": "model rollout attention",
    "grading": "reward data",
    "interrupts": "distributed",
    "learner": "update",
    "log": "harness.log harness.metrics",
    "logprobs": "support.logprobs",
    "lora": "model",
    "math_worker": "support.math_worker",
    "memory": "harness.memory",
    "metrics": "harness.metrics harness.records",
    "model": "",
    "networks": "update model",
    "objective": "",
    "passes": "update distributed",
    "plot": "harness.log",
    "pretrained": "model",
    "prompts": "data",
    "puzzles": "data",
    "readers": "support.readers",
    "reward": "",
    "reward_model": "model",
    "rollout": "",
    "rows": "support.rows support.programs data",
    "run": "train",
    "run_folder": "harness.records harness.checkpoint",
    "sandbox": "support.sandbox",
    "sandboxed": "support.sandboxed",
    "startup": "harness.startup",
    "tiny": "harness.tiny",
    "trackers": "harness.log",
    "train": "",
    "update": "",
    "validation": "config",
    "vllm_sampler": "rollout",
    "worker": "support.worker",
}
RENAMED = {
    "advantage.estimate": "update.estimate_advantages",
    "advantage.whiten": "update.whiten_advantages",
    "checkpoint.load": "harness.checkpoint.restore",
    "data.HOLD_OUT_ONE_IN": "data.FILE_HELD_OUT_ONE_IN",
    "data.understand": "data.parse_row",
    "data.load": "data.load_rows",
    "networks.Sampler": "rollout.Sampler",
    "networks.fit_out": "model.prepare_for_training",
    "passes.adapters_off": "model.adapters_off",
    "passes.pack": "distributed.pack",
    "passes.tokens": "update.token_count",
    "pretrained.load": "model.from_pretrained",
    "prompts.plain": "data.plain_text",
    "puzzles.HELD_OUT_ONE_IN": "data.PUZZLES_HELD_OUT_ONE_IN",
    "puzzles.Accept": "data.Fits",
    "puzzles.draw": "data.generate",
    "puzzles.held_out_rows": "data.held_out_puzzles",
    "puzzles.training_row": "data.training_puzzle",
    "reward_model.TOKENS_PER_BATCH": "model.REWARD_BATCH_TOKENS",
    "rollout.pack": "distributed.pack",
    "rows.understand": "data.parse_row",
    "run.merged_weights": "model.merged_weights",
    "run.replacing": "harness.records.replacing",
    "run_folder.check": "harness.checkpoint.check_folder",
    "trackers.check_installed": "harness.log.check_trackers",
    "update.cut": "update.split_minibatches",
    "update.tokens": "update.token_count",
}
START_UP = """\
# Keeps the module names of earlier releases importable: see flatzero/harness/compat.py.
import importlib.util; importlib.util.find_spec("flatzero") and importlib.import_module("flatzero")
"""
WRAPPERS: dict[str, Any] = {}  # filled below
REPLACED: dict[tuple[Any, str], list[Any]] = {}
PREFIX = __name__.removesuffix("harness.compat")  # "flatzero.", or nothing in a checkout


def now(module: str) -> Any:
    return importlib.import_module(PREFIX + module)


def released(name: str) -> Callable[[Any], Any]:
    return lambda function: WRAPPERS.setdefault(name, function)


# Wrappers


class ByTask(MutableMapping[str, Any]):
    """One field of data.TASKS, as the dict that it was."""

    def __init__(self, field: str, with_custom: bool) -> None:
        self.field, self.with_custom = field, with_custom

    def __getitem__(self, task: str) -> Any:
        return getattr(now("data").TASKS[task], self.field)

    def __setitem__(self, task: str, value: Any) -> None:
        from dataclasses import replace

        tasks = now("data").TASKS
        tasks[task] = replace(tasks[task], **{self.field: value})

    def __or__(self, other: Any) -> Any:
        return dict(self) | other

    def __delitem__(self, task: str) -> None:
        raise TypeError("remove the task from data.TASKS")

    def __iter__(self) -> Iterator[str]:
        names = ["countdown", "multiply", "math", "code", "custom"]
        return iter(names if self.with_custom else names[:-1])

    def __len__(self) -> int:
        return 4 + self.with_custom


WRAPPERS |= {
    "cpu.M_MMAP_MAX": -4,
    "cpu.M_TRIM_THRESHOLD": -1,
    "grading.KNOWN": ByTask("check", with_custom=False),
    "networks.Hardware": tuple[Any, Any],
    "prompts.WORDING": ByTask("wording", with_custom=True),
    "rows.FIELDS": ByTask("fields", with_custom=True),
    "rows.SOURCES": ByTask("sources", with_custom=False),
}


@released("cli.load_config")
def load_config(args: Any) -> Any:
    config = now("support.cli").load_config(args)
    now("data").task_named(config.data.task)
    return config


@released("cli.read_command_line")
def read_command_line(args: Any, script: str = "train.py") -> Any:
    return now("support.cli").read_command_line(args, script, now("data").TASKS)


@released("cli.read_text")
def read_text(path: Any) -> str:
    try:
        return now("support.readers").decode(path.read_bytes())
    except OSError as error:
        raise now("config").UserError(error.strerror) from None


@released("cpu.keep_freed_memory")
def keep_freed_memory() -> None:
    mallopt(WRAPPERS["cpu.M_MMAP_MAX"], 0)
    mallopt(WRAPPERS["cpu.M_TRIM_THRESHOLD"], -1)


@released("cpu.mallopt")
def mallopt(parameter: int, value: int) -> None:
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


@released("grading.check")
def check(tasks: Any, config: Any) -> None:
    if config.function:
        now("reward").load_function(config.function)
    else:
        now("data").check_graders(tasks, config)


@released("memory.local_bytes")
def local_bytes(parameters: Any) -> int:
    return sum(now("distributed").local_rows(parameter)[0].nbytes for parameter in parameters)


@released("memory.cache_bytes")
def cache_bytes(policy: Any, config: Any) -> int:
    rollout, ranks = config.rollout, now("distributed").world_size()
    replies = min(-(-rollout.prompts // ranks) * rollout.samples, rollout.max_batch)
    per_token = now("attention").cache_width(policy.lm) * policy.dtype.itemsize
    return replies * rollout.max_tokens * per_token


@released("memory.estimate")
def estimate(learner: Any, config: Any, with_vllm: bool) -> str:
    policy, optimizers = learner.policy, learner.optimizers
    networks = {network for network in (policy, learner.reference, learner.critic) if network}
    sizes = {
        "weights": sum(local_bytes(network.parameters()) for network in networks),
        "gradients": max(local_bytes(network.trainable()) for network in optimizers),
        "optimizer": 2 * sum(local_bytes(learner.own_state(network)) for network in optimizers),
    }
    if not with_vllm:
        sizes["cache"] = cache_bytes(policy, config)
        if config.parallel.shard == "full":
            sizes["sampler's weights"] = policy.lm.num_parameters() * policy.dtype.itemsize
    parts = [f"{name} {now('harness.memory').readable(size)}" for name, size in sizes.items()]
    parts += ["vLLM's own weights and cache"] * with_vllm
    place = " (the first three in host memory)" if config.parallel.offload else ""
    return f"{', '.join(parts)} a rank{place}, and activations"


@released("metrics.summarize_sampling")
def summarize_sampling(drawn: Any, config: Any) -> dict[str, float]:
    metrics = now("harness.metrics").summarize_step(drawn, {"step": 1.0}, config)
    return {key: value for key, value in metrics.items() if key.startswith("sampling/")}


@released("networks.load_policy")
def load_policy(config: Any, source: Any, hardware: Any) -> Any:
    policy = now("model").load_policy(source, *hardware)
    now("model").choose_attention(policy, config.model.attention)
    return policy


@released("networks.load_reward_model")
def load_reward_model(config: Any, hardware: Any) -> Any:
    return now("model").load_reward_model(config, *hardware)


@released("networks.load_sampler")
def load_sampler(config: Any, policy: Any, tokenizer: Any) -> Any:
    return now("rollout").choose_sampler(policy, tokenizer, config.rollout)[0]


@released("puzzles.draw_countdown")
def draw_countdown(config: Any, rng: Any, accept: Any) -> Any:
    return next(filter(accept, now("data").countdown_puzzles(config, rng)), None)


@released("puzzles.draw_product")
def draw_product(config: Any, rng: Any, accept: Any) -> Any:
    return next(filter(accept, now("data").products(config, rng)), None)


@released("puzzles.longest")
def longest(config: Any) -> Any:
    data = now("data")
    return (data.task_named(config.task).longest or data.TASKS["countdown"].longest)(config)


@released("run.Run")
class Run:  # made a dataclass in `restore`
    config: Any
    folder: Any
    start: int
    learner: Any
    actor: Any

    def save(self, step: int) -> None:
        state = self.learner, self.actor.data.fingerprints, self.config.save.keep
        now("harness.checkpoint").save(self.folder, step, *state)

    @contextmanager
    def saving_if_interrupted(self, step: int) -> Iterator[None]:
        try:
            yield
        except now("distributed").Interrupted:
            self.save(step)
            raise

    def save_final(self) -> None:
        self.actor.sampler.sleep()
        model = self.learner.policy, self.actor.sampler.tokenizer
        now("harness.checkpoint").save_final(self.folder, self.config.steps, *model)


@released("startup.prepare")
def prepare(config: Any, device: Any, folder: Any) -> Run:
    actor, learner, start = now("harness.startup").prepare(config, device, folder)
    return WRAPPERS["run.Run"](config, folder, start, learner, actor)


@released("train.loop")
def loop(run: Run, config: Any) -> None:
    now("train").run_steps(config, run.folder, run.actor, run.learner, run.start)


@released("trackers.Trackers")
class Trackers:
    def __init__(self, run: Any, config: Any, start: int) -> None:
        log, is_main = now("harness.log"), now("distributed").rank() == 0
        self.tensorboard = self.wandb = None
        if is_main and config.log.tensorboard:
            self.tensorboard = log.start_tensorboard(run, start)
        if is_main and config.log.wandb:
            self.wandb = log.start_wandb(run, config)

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


@released("run_folder.record")
def record(config: Any, target: Any, header: str | None = None) -> None:
    write = now("distributed").main_only(now("harness.checkpoint").write_config)
    write(config, target, now("support.cli").RUN_HEADER if header is None else header)


@released("update.logprob_gap")
def logprob_gap(episodes: Any) -> float:
    return now("update").gap_to_sampler([(episode, episode.old_logprobs) for episode in episodes])


@released("update.policy_batch_loss")
def policy_batch_loss(learner: Any, counts: Any, config: Any, batch: Any) -> Any:
    update, algo = now("update"), config.algo
    logprobs, entropy = update.policy_pass(learner.policy, batch, config, algo.entropy_coef > 0)
    if not batch[0].old_logprobs:  # a caller's later epochs rely on this
        for episode, own in update.by_episode(batch, logprobs.detach()):
            episode.old_logprobs = own
    old = update.joined((episode.old_logprobs for episode in batch), logprobs.device)
    return update.policy_objective(batch, logprobs, old, entropy, learner.kl_coef, counts, algo)


WRAPPERS |= {"startup.Run": Run, "train.Run": Run, "log.Trackers": Trackers}
WRAPPERS |= dict.fromkeys(("data.FIELDS", "log.FIELDS"), WRAPPERS["rows.FIELDS"])


def restore_config(config: Any) -> None:
    from typing import Literal

    config.Task = Literal["countdown", "multiply", "math", "code"]
    config.DataConfig.has_generator = property(
        lambda self: now("data").task_named(self.task).generate is not None
    )


def restore_rollout(rollout: Any) -> None:
    both = ("load", "sync_weights")  # the same method, whichever of them is defined or assigned

    def use_own_copy(self: Any) -> None:
        self.policy, self.has_copy = now("model").empty_copy(self.policy), True

    rollout.ModelSampler.use_own_copy = use_own_copy

    class WithLoad(type(rollout.Sampler)):  # type: ignore[misc]
        def __new__(cls, name: str, bases: Any, members: Any, **options: Any) -> Any:
            twins = {twin: members[key] for key in both if key in members for twin in both}
            return super().__new__(cls, name, bases, twins | members, **options)

        def __setattr__(cls, name: str, value: Any) -> None:
            for key in both if name in both else [name]:
                super().__setattr__(key, value)

    for kind in vars(rollout).values():
        if isinstance(kind, type) and rollout.Sampler in kind.__mro__:
            kind.__class__ = WithLoad
            if "sync_weights" in vars(kind):
                kind.load = kind.sync_weights  # type: ignore[attr-defined]


def restore_log(log: Any) -> None:
    now("harness.log").Log.baseline = lambda self, metrics: self.write(0, metrics)


MEMBERS = {"config": restore_config, "log": restore_log, "rollout": restore_rollout}


# The hook


@cache
def locate(module: str, name: str) -> tuple[Any, str]:
    if f"{module}.{name}" in RENAMED:
        home, _, new_name = RENAMED[f"{module}.{name}"].rpartition(".")
        return now(home), new_name
    for home in () if name.startswith("__") else MODULES[module].split():
        if name in vars(now(home)):
            return now(home), name
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class Released(ModuleType):
    def place(self, name: str) -> tuple[Any, str]:
        return locate(self.__name__.removeprefix(PREFIX), name)

    def is_elsewhere(self, name: str) -> bool:
        try:
            return name not in vars(self) and bool(self.place(name))
        except AttributeError:
            return False

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [found for found in dir(self) if not found.startswith("_")]
        return getattr(*self.place(name))

    def __setattr__(self, name: str, value: Any) -> None:
        wrapper = WRAPPERS.get(f"{self.__name__.removeprefix(PREFIX)}.{name}", value)
        if value is not wrapper:
            notice = f"flatzero itself no longer uses {self.__name__}.{name}: see {__file__}"
            warnings.warn(notice, stacklevel=2)
        if self.is_elsewhere(name):
            REPLACED.setdefault(self.place(name), []).append(getattr(self, name, None))
            setattr(*self.place(name), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not self.is_elsewhere(name):
            super().__delattr__(name)
        elif earlier := REPLACED.get(self.place(name)):  # this is how mock and pytest undo a patch
            setattr(*self.place(name), earlier.pop())
        else:
            delattr(*self.place(name))

    def __dir__(self) -> list[str]:
        module = self.__name__.removeprefix(PREFIX)
        homes = [name for home in MODULES[module].split() for name in vars(now(home))]
        renamed = [key.partition(".")[2] for key in RENAMED if key.startswith(f"{module}.")]
        return sorted({*vars(self), *renamed, *(n for n in homes if not n.startswith("__"))})


def restore(module: ModuleType) -> None:
    """Give a module its released names."""
    import dataclasses  # not as Python starts: it brings many modules

    if not dataclasses.is_dataclass(Run):
        dataclasses.dataclass(Run)
    name = module.__name__.removeprefix(PREFIX)
    own = {k.partition(".")[2]: v for k, v in WRAPPERS.items() if k.startswith(f"{name}.")}
    vars(module).update(own)
    if name in MEMBERS:
        MEMBERS[name](module)
    if own or MODULES[name] or any(key.startswith(f"{name}.") for key in RENAMED):
        module.__class__ = Released


def is_flatzero(folder: str) -> bool:
    marks = ("harness/compat.py", "support/imports.py")
    return all(os.path.isfile(os.path.join(folder, mark)) for mark in marks)


class Hook:
    """Finds flatzero's modules as they would be found anyway, or else stands in for them."""

    is_flatzeros = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        short = name.removeprefix("flatzero.")
        if short not in MODULES:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.origin is not None:  # a bare folder, as from out=run, is none
            if not is_flatzero(os.path.dirname(spec.origin)) or MODULES[short]:
                return None
            spec.loader = Restoring(spec.loader)  # type: ignore[assignment]
            return spec
        folder = next(filter(is_flatzero, map(os.path.abspath, path or sys.path)), None)
        if folder is None or not MODULES[short]:
            return None
        spec = ModuleSpec(name, Restoring(None), origin=os.path.join(folder, f"{short}.py"))  # type: ignore[arg-type]
        spec.has_location = True
        return spec


class Restoring:
    """Runs a module with its own loader, if it still has one, and then restores its names."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, folder = module.__name__, os.path.dirname(str(module.__file__))
        prefix = "flatzero." if name.startswith("flatzero.") else ""
        try:
            if self.loader is not None:
                self.loader.exec_module(module)
            if sys.modules.get(name, module) is module:  # by the tables of that module's flatzero
                importlib.import_module(f"{prefix}harness.compat").restore(module)
        except (ImportError, AttributeError):
            if not prefix:
                explain_collision(folder)
            raise


def explain_collision(folder: str) -> None:
    from importlib.util import find_spec

    for name in ["harness", "support", *(name for name in MODULES if not MODULES[name])]:
        origin = getattr(find_spec(name), "origin", None)
        own = (os.path.join(folder, f"{name}.py"), os.path.join(folder, name, "__init__.py"))
        if origin and origin not in own:
            raise ImportError(
                f"{origin} hides flatzero's own {name}. Rename it, or take flatzero's folder off "
                "the path and write `from flatzero.train import train`"
            ) from None


def install() -> None:
    """Once in a process. It also serves those of flatzero's modules that are imported already."""
    if any(hasattr(finder, "is_flatzeros") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, Hook())
    for name in MODULES:
        module = sys.modules.get(PREFIX + name)
        if module is not None and is_flatzero(os.path.dirname(vars(module).get("__file__") or "")):
            restore(module)


def __getattr__(name: str) -> Any:
    """pyproject.toml's build step, made on demand so that only a build imports setuptools."""
    if name != "BuildWithHook":
        raise AttributeError(name)
    build_py: Any = importlib.import_module("setuptools.command.build_py").build_py

    class BuildWithHook(build_py):
        def run(self) -> None:
            super().run()
            install = self.get_finalized_command("install")
            top = install.install_lib if self.editable_mode else self.build_lib
            with open(os.path.join(top, "flatzero-compat.pth"), "w", encoding="utf-8") as file:
                file.write(START_UP)

    return BuildWithHook
