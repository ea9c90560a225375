"""What flatzero's code asks of a GPU: kernels, bytes, waits and memory, counted without one.

    python benchmarks/gpu_cost.py [--model 1.5B] [key=value ...]

It runs on the simulated card of tests/simulated_gpu, at Qwen2.5's sizes and with no arithmetic. An
operator is one kernel, which reads its inputs and writes its outputs once. Compiled code has the
kernels that Inductor generates for an H100. A decoding pass's bytes leave out the cached keys and
values that it reads. key=value changes the `countdown` recipe's settings.
"""

import argparse
import gc
import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
if "SIMULATED_GPU_SHIM" not in os.environ:
    os.execv(sys.executable, [sys.executable, str(ROOT / "tests" / "simulated_gpu"), *sys.argv])

import torch
from simulated_gpu import card
from simulated_gpu.graphs import CUDAGraph
from simulated_gpu.kernels import on_meta
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen2Config

import model
import update
from config import Config
from episodes import Episode
from harness import fast_paths, loading, memory, tiny
from rollout import Reply, Request, Sampler
from support import cli, logprobs

SHAPE = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SHAPE += ["num_key_value_heads", "vocab_size"]
MODELS = {
    "tiny": (128, 384, 2, 4, 2, 20_000),
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936),
    "3B": (2048, 11008, 36, 16, 2, 151_936),
}
PROMPT, REPLY, SAMPLES = 140, 494, 8  # such a group fills a pass of 4,096 tokens
OPENING = 60  # tokens that all prompts share
STEPS = [(140, 372), (150, 211), (131, 455), (144, 290)]  # tokens of their prompts and replies
SMALL = 20_000  # numbers
READS = {"_local_scalar_dense", "equal"}
KINDS = ["Products", "Attention", "Elementwise or fused", "Casts and gradient sums", "Output layer"]
PRODUCTS, ATTENTION, ELEMENTWISE, CASTS, OUTPUT = KINDS
GATHERS = {"index_select", "index", "gather", "embedding", "searchsorted"}
SCATTERS = {"index_copy_", "scatter_add_", "index_put_", "_index_put_impl_", "index_add_"}
OVERWRITES = {"copy_", "fill_", "zero_"}
EVENTS = ["waits", "captures", "compilations"]

Cost = Counter[str]  # kernels, bytes by kind, events and the peak of memory


# --- No arithmetic --------------------------------------------------------------------------------
def tensors(*values: Any) -> list[Tensor]:
    return card.tensors(values)


def without_arithmetic(known: dict[Any, Any], op: Any, args: Any, kwargs: Any, run: Any) -> Any:
    """Small integers are computed, since some are lengths. Other results only get their shapes."""
    given, is_in_place = tensors(args, kwargs), op._schema.is_mutable
    is_needed = is_in_place or op._opname in READS or not any(x.is_floating_point() for x in given)
    if is_needed and all(x.numel() <= SMALL for x in given):
        return run(*args, **kwargs)
    if is_in_place:
        return None
    key = op, repr(card.each(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
    if key not in known:
        args, kwargs = card.each(on_meta, (args, kwargs))
        known[key] = card.each(zeros_if_small, op(*args, **kwargs))
    return known[key]


def zeros_if_small(x: Tensor) -> Tensor:
    """The host reads some, such as a loss. The memory of the others is never touched."""
    return torch.zeros_like(x, device="cpu") if x.numel() <= SMALL else x


# --- Counting -------------------------------------------------------------------------------------
def size(*parts: Tensor) -> int:
    """In bytes. What is broadcast is read once."""
    total = 0
    for x in parts:
        lengths = [n for n, stride in zip(x.shape, x.stride(), strict=True) if stride or not n]
        total += x.itemsize * torch.Size(lengths).numel()
    return total


def bytes_moved(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    name, given, made = op._opname, tensors(args, kwargs), tensors(result)
    if name == "fused":  # by Inductor
        return args[1]
    if name in GATHERS:
        return 2 * size(*made)
    if name in SCATTERS:
        return 2 * size(given[-1])
    if name in OVERWRITES:
        return size(*given) if all(x.is_cuda for x in given) else 0
    if kwargs.get("seqused_k") is not None:  # what it reads of the cache depends on the replies
        return size(args[0], *made)
    if name == "_fused_adamw_":  # it writes all but the gradients, and returns nothing
        made = tensors(args[0], args[2:])
    return size(*given, *made)


class Meter:
    """Adds up the kernels that the card launches."""

    def __init__(self, lm: Any) -> None:
        self.vocabulary = lm.config.vocab_size
        self.matrices = {weight.shape for weight in lm.parameters() if weight.dim() == 2}
        self.in_output_layer = False
        self.cost: Cost = Counter()

    def watch(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, given = op._opname, tensors(args, kwargs)
        if name.startswith(("fused", "_fused")) or any(x.numel() for x in tensors(result)):
            moved = bytes_moved(op, args, kwargs, result)
            self.cost.update({"kernels": 1, self.kind(name, given): moved})

    def kind(self, name: str, given: list[Tensor]) -> str:
        if self.in_output_layer or any(x.shape[-1:] == (self.vocabulary,) for x in given):
            return OUTPUT
        if name in ("mm", "addmm", "bmm"):
            return PRODUCTS
        if "attention" in name:
            return ATTENTION
        if name in OVERWRITES or (name in ("add_", "add") and given[0].shape in self.matrices):
            return CASTS
        return ELEMENTWISE

    def marked(self, function: Callable[..., Any], *args: Any) -> Any:
        with mock.patch.object(self, "in_output_layer", True):
            return function(*args)

    def attach(self) -> None:
        card.hooks.watch = self.watch
        vars(torch.cuda)["CUDAGraph"] = partial(CountedGraph, self)
        for name in ("forward", "backward"):
            setattr(logprobs.Sliced, name, partial(self.marked, getattr(logprobs.Sliced, name)))

    def measure(self, work: Callable[[], object]) -> Cost:
        self.cost, before = Counter(), card.counts.copy()
        torch.cuda.reset_peak_memory_stats()
        work()
        events = {key: card.counts[key] - before[key] for key in EVENTS}
        return Counter({**self.cost, **events, "peak": torch.cuda.max_memory_allocated()})


class CountedGraph(CUDAGraph):
    """What it captures is counted at each replay instead, and not run."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self.meter, self.cost = meter, Cost()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        super().capture_begin(*args, **kwargs)
        self.outer, self.meter.cost = self.meter.cost, self.cost

    def capture_end(self) -> None:
        self.meter.cost = self.outer
        super().capture_end()
        self.captured.calls.clear()

    def replay(self) -> None:
        super().replay()  # it still refuses freed memory
        self.meter.cost.update(self.cost)


def difference(more: Cost, less: Cost, times: int = 1) -> Cost:
    """For each of the `times` that `more` has done something more often. The peak is its own."""
    each: Any = {key: (more[key] - less[key]) / times for key in more}
    return Counter(each | {"peak": more["peak"]})


# --- The work -------------------------------------------------------------------------------------
class Run(NamedTuple):
    config: Config
    learner: update.Learner
    sampler: Sampler


def build(shape: dict[str, int]) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(Qwen2Config(**shape, tie_word_embeddings=True))


def start(config: Config, shape: dict[str, int]) -> Run:
    """As a run starts, but for the comparisons, which need arithmetic."""
    lm = build(shape).to_empty(device="cuda")
    lm.tie_weights()
    with (
        mock.patch("model.measure_head", return_value=model.Head(1.0, float("inf"))),
        mock.patch("harness.fast_paths.compare_with_stock"),
        mock.patch("harness.fast_paths.say"),
    ):
        policy = model.Policy(lm, torch.bfloat16)
        policy.use("varlen")
        loading.prepare_for_training(policy, config)
        settings = config.rollout, config.optim.micro_batch_tokens, config.model.compile
        tokenizer = tiny.build_tokenizer(config.data)
        sampler, _ = fast_paths.choose_sampler(policy, tokenizer, *settings)
    return Run(config, update.make_learner(policy, None, None, None, config), sampler)


def random_ids(count: int) -> list[int]:
    return random.choices(range(1000, 9000), k=count)


def random_prompt(length: int) -> list[int]:
    return [5] * OPENING + random_ids(length - OPENING)


def sample(run: Run, prompts: list[list[int]], length: Callable[[Request], int]) -> None:
    """Without arithmetic no reply would end, so each is told its length."""

    def extend(request: Request, token: int, logprob: float) -> bool:
        request.reply.ids.append(token)
        request.reply.stopped = len(request.reply.ids) >= length(request)
        return request.goes_on

    run.sampler.sync_weights(run.learner.policy)
    with mock.patch.object(run.sampler, "extend", extend):
        run.sampler.sample(prompts, range(len(prompts)), SAMPLES, run.config.rollout.temperature)
    run.sampler.sleep()


def examples(prompts: list[list[int]], length: int) -> update.Examples:
    """Replies differ from their first token, so that only prompts are shared."""
    groups = []
    for index, prompt in enumerate(prompts):
        replies = [Reply([n, *random_ids(length - 1)], [0.0] * length) for n in range(SAMPLES)]
        episodes = [Episode(index, n, {}, "", prompt, x, "") for n, x in enumerate(replies)]
        groups.append([update.Example(e, advantages=torch.ones(length)) for e in episodes])
    return groups


def learn(run: Run, groups: update.Examples) -> None:
    with mock.patch.object(run.config.optim, "max_grad_norm", -1.0):  # so that a norm of 0 is cut
        metrics = update.update(run.learner, groups, [], run.config, step=1)
    assert metrics["updates"] and not metrics["skipped_updates"], "Adam's step was not counted"


def decoding_pass(run: Run, meter: Meter, rows: int) -> Cost:
    prompts = [random_prompt(PROMPT) for _ in range(rows // SAMPLES)]
    sample(run, prompts, lambda _: 2)  # for its captures
    short = meter.measure(lambda: sample(run, prompts, lambda _: 17))
    long = meter.measure(lambda: sample(run, prompts, lambda _: 33))
    return difference(long, short, times=16)


def passes(run: Run, meter: Meter) -> dict[str, Cost]:
    policy, config = run.learner.policy, run.config
    groups = examples([random_prompt(PROMPT) for _ in range(2)], REPLY)
    one, two = (meter.measure(partial(learn, run, groups[:n])) for n in (1, 2))
    training = difference(two, one)
    return {
        "Decoding, 256 rows": decoding_pass(run, meter, 256),
        "Decoding, 8 rows": decoding_pass(run, meter, 8),
        "Training pass": training,
        "Once an update": difference(one, training),
        "No gradient": meter.measure(lambda: update.logprobs_under(policy, groups[:1], config)),
    }


def step(run: Run, prompt: int, reply: int) -> None:
    """Sampled replies are short, since that takes long, and uneven, so that rows dwindle."""
    prompts = [random_prompt(prompt - n % 20) for n in range(run.config.rollout.prompts)]
    sample(run, prompts, lambda request: 2 + 96 // (1 + request.place[0]))
    learn(run, examples(prompts[:2], reply))


def count(
    config: Config, shape: dict[str, int], meter: Meter
) -> tuple[list[Cost], dict[str, Cost]]:
    """Of the start-up and each step, and then of each kind of pass."""
    gc.collect()  # the run before
    torch.cuda.empty_cache()
    runs = []
    steps = [meter.measure(lambda: runs.append(start(config, shape)))]
    steps += [meter.measure(partial(step, runs[0], *lengths)) for lengths in STEPS]
    return steps, passes(runs[0], meter)


def forecast(config: Config, shape: dict[str, int]) -> float:
    lm, device = build(shape), torch.device("cuda")
    policy, room = memory.shape_of(lm, lm, config.lora), card.memory.total
    job = memory.Job(
        policy, None, None, PROMPT, device, torch.bfloat16, 1, 1, room, room, False, False
    )
    return memory.forecast(config, job).peak


# --- The report -----------------------------------------------------------------------------------
def print_table(columns: list[str], rows: list[list[str]]) -> None:
    for row in [columns, ["---"] * len(columns), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", help="key=value")
    parser.add_argument("--model", choices=MODELS, default="1.5B")
    args = parser.parse_args()
    shape = dict(zip(SHAPE, MODELS[args.model], strict=True))
    card.hooks.compute, card.memory.poison = partial(without_arithmetic, {}), False
    meter = Meter(build(shape))
    meter.attach()
    random.seed(0)

    totals, kinds, events = [], [], []
    for setting in ("off", "on"):
        words = ["countdown", "rollout.backend=shared", f"model.compile={setting}", *args.settings]
        config = cli.load_config(words)
        steps, costs = count(config, shape, meter)
        events.append([setting, *(f"{x['captures']}, {x['compilations']}" for x in steps)])
        for name, cost in costs.items():
            moved = gigabytes(sum(cost[kind] for kind in KINDS))
            counts = f"{cost['kernels']:,.0f}", moved, f"{cost['waits']:.3g}"
            totals.append([name, setting, *counts, gigabytes(cost["peak"])])
            kinds.append([name, setting, *(gigabytes(cost[kind]) for kind in KINDS)])
    print_table(["", "Compile", "Kernels", "GB moved", "Waits", "Peak GB"], totals)
    print(f"The forecast is a peak of {gigabytes(forecast(config, shape))} GB.\n")
    print_table(["GB moved", "Compile", *KINDS], kinds)
    print("Captures and compilations:\n")
    print_table(["Compile", "Start-up", *(f"Step {n + 1}" for n in range(len(STEPS)))], events)


if __name__ == "__main__":
    main()
