"""Choose the attention kernel, the sampler and what is compiled, by comparing each with stock.

`auto` takes the first that agrees with stock transformers on every rank, and says why the others
did not. An explicit choice that does not agree is an error.
"""

import gc
import importlib.util
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

import attention
import distributed
import layer_kinds
from attention import FLASH_KERNELS, Unsupported
from config import Config, RolloutConfig, require
from decode import SharedSampler
from hf_sampler import HFSampler, UncachedSampler, UnforkedSampler
from layer_kinds import CHUNK
from model import Network, Pair, Policy
from rollout import ModelSampler, Request, Sampler, Sampling, make_requests
from support.console import say
from support.linear import fp32_linear, replaced
from support.precision import LINEAR, rounded_once
from vllm_sampler import VllmSampler, check_adapters, import_vllm, shut_down

TOLERANCE = 5e-5  # a fast path may always differ by this; a wrong mask or position lands above
FOREIGN_TOLERANCE = 1e-3  # or by this, where a library computes it in ways of its own
SLACK = 4  # or by this many times the stock path's own noise
GRADIENT_SLACK = 12  # a gradient's noise comes from a few near ties, and so varies more
CEILING = 0.2  # but its results by no more than this: those of unrelated weights differ by about 1
PACKAGE_TOLERANCE = 0.03  # for one layer's results and gradients in bf16: a few rounding errors
NUDGE = {torch.float32: 2**-18, torch.bfloat16: 2**-8}  # relative: a rounding error or a few
LEAK = 1e-5  # of the gradient. It is 0, but for what a kernel's running sums leave behind
SHORT_WINDOW = 4  # tokens. One more or fewer then changes much, and every probe is longer
WIDENED_ROWS = 2**13  # of the output layer, at a time
KERNELS = {"flash": "flash", "varlen": "torch's flash", "sdpa": "sdpa"}  # in order of preference
TUNING_TOKENS = 4096  # at most, in the pass for which compiled kernels are tuned
WORTH_COMPILING = 1e8  # parameters. A smaller model's passes wait for Python, compiled or not


def choose_attention(network: Network, requested: str) -> str:
    """Take the first kernel that agrees with stock attention on every rank, and say why."""
    rejected: list[str] = []
    for kernel in {"auto": KERNELS, "flash": FLASH_KERNELS, "sdpa": ["sdpa"]}[requested]:
        # First by itself: this can fail on one rank, and a comparison may need them all.
        problem = problem_on_any_rank(
            attention.check_can_run, kernel, network.device, network.dtype
        )
        problem = problem or problem_on_any_rank(check_kernel, network, kernel)
        if problem is None:
            network.use(kernel)
            choice = f"{KERNELS[kernel]}, prompts shared (agrees with stock attention)"
            if kernel in FLASH_KERNELS and (count := layer_kinds.unsuited(network.lm, kernel)):
                choice += f", but for {count} layers that it cannot compute"
            return "; ".join([choice, *rejected, *choose_packages(network)])
        if kernel != "varlen" or problem not in rejected[-1]:  # or "not flash" has said it
            rejected.append(f"not {KERNELS[kernel]}: {problem}")
    reasons = "; ".join(rejected)
    require(requested == "auto", f"model.attention={requested} cannot be used: {reasons}")
    return "; ".join(["stock, on padded rows", reasons, *choose_packages(network)])


def choose_packages(network: Network) -> list[str]:
    """For recurrent layers, take each package's kernels if they agree with plain torch."""
    notes = []
    for name in layer_kinds.functions_of(network.lm):
        package = layer_kinds.PACKAGES[name]
        problem = problem_on_any_rank(try_package, network, name)
        if problem:
            layer_kinds.PASSED.discard(package)
        notes.append(f"not {package}'s kernels: {problem}" if problem else f"{package}'s kernels")
    return notes


def try_package(network: Network, name: str) -> None:
    """On one layer's shapes. In a whole model, bf16's noise would hide a state's lost gradient."""
    package = layer_kinds.PACKAGES[name]
    layer_kinds.PASSED.discard(package)
    attention.check_varlen_can_run(network.device, network.dtype)
    if importlib.util.find_spec(package) is None:
        raise Unsupported("it is not installed")
    if package in layer_kinds.FAILED:
        raise Unsupported("they have failed for another network")
    layer_kinds.FAILED.add(package)  # until it has passed
    texts = [[0] * (CHUNK + 2) + [reply] * CHUNK for reply in (1, 2)]
    trial = partial(layer_kinds.trial, network.lm, name)
    plain = trial(attention.pack(texts, network.device, "sdpa"))
    layer_kinds.PASSED.add(package)
    found = trial(attention.pack(texts, network.device, "sdpa"))
    for error in map(distance, found, plain):
        if not error <= PACKAGE_TOLERANCE:
            raise Unsupported(f"they differ from plain torch by {error:.1g}")
    layer_kinds.FAILED.remove(package)


def problem_on_any_rank(check: Callable[..., object], *args: Any) -> str | None:
    problems = []
    try:
        check(*args)
    except Unsupported as error:
        problems.append(str(error))
    except Exception as error:  # a model or library that does not fit can fail in any way
        if distributed.is_out_of_memory(error):
            raise  # a slower path would need more
        cause = getattr(error, "inner_exception", error)  # torch.compile's first line says nothing
        problems.append(f"{type(cause).__name__}: {cause}".splitlines()[0])
    is_awaited = problems and any(
        isinstance(x, Network) and distributed.is_in_pieces(x) for x in args
    )
    with distributed.unless_alone(problems[0]) if is_awaited else nullcontext():
        return next(iter(distributed.gather(problems)), None)


def check_kernel(network: Network, kernel: str) -> None:
    attention.check_can_run(kernel, network.device, network.dtype)
    attention.check_architecture(network.lm)
    if not network.lm._can_set_attn_implementation():
        raise Unsupported("the model has attention code of its own")
    has_cap = getattr(network.lm.config.get_text_config(), "attn_logit_softcapping", None)
    if network.lm._supports_sdpa and not has_cap:  # as it is loaded; eager rounds scores to bf16
        network.stock_attention = "sdpa"
    with frozen(network), short_windows(network):
        for dtype in precisions(network):
            with widened(network, dtype):
                compare_probe(network, dtype, probe(network, kernel_in(dtype, kernel), dtype))


@contextmanager
def frozen(network: Network) -> Iterator[None]:
    with ExitStack() as after:
        for parameter in network.trainable():  # their own gradients would take memory
            after.callback(parameter.requires_grad_(False).requires_grad_)
        yield


def compare_probe(network: Network, dtype: torch.dtype, found: dict[str, Tensor]) -> None:
    run_stock = partial(probe, network, None, dtype)
    compare_with_stock(network, dtype, found, run_stock, tolerance=TOLERANCE)
    if found.get("leak", 0) > LEAK:
        raise Unsupported("a reply sees its neighbours in a packed row")


def kernel_in(dtype: torch.dtype, kernel: str | None) -> str | None:
    return "sdpa" if kernel and dtype == torch.float32 else kernel  # flash has no fp32


def probe_ids(network: Network) -> range:
    return range(1, min(network.vocab_size, 1000) - 1)  # the id on either side is a neighbour's


def probe_pairs(network: Network) -> list[Pair]:
    """Three prompts of different lengths, two that begin alike, with two uneven replies each."""
    rng, ids = random.Random(0), probe_ids(network)
    opening = rng.choices(ids, k=3)
    prompts = [opening + rng.choices(ids, k=6), opening + rng.choices(ids, k=2), [ids[-1]] * 2]
    return [(prompt, rng.choices(ids, k=length)) for prompt in prompts for length in (5, 2)]


def probe(
    network: Network, kernel: str | None, dtype: torch.dtype, pairs: list[Pair] | None = None
) -> dict[str, Tensor]:
    """The output for a small batch, and a gradient that has come back through every layer.

    A packed row also holds neighbours: replies that nothing should read. In any precision their
    embeddings get no gradient, so no noise can hide a leak from them.
    """
    pairs, ids = pairs or probe_pairs(network), probe_ids(network)
    batches = [pairs]
    if layer_kinds.DELTA_RULE in layer_kinds.functions_of(network.lm):
        # A prompt and a reply of over a chunk each. Apart, or stock would pad all rows to that.
        text = random.Random(1).choices(ids, k=2 * CHUNK + 4)
        batches.append([(text[: CHUNK + 2], text[CHUNK + 2 :])])
    count = sum(len(reply) for _, reply in chain(*batches))
    if kernel:  # the lowest and the highest id are packed before and after a prompt's other replies
        prompts = pairs[0][0], batches[-1][-1][0]
        neighbours = [(prompt, [token] * 3) for prompt in prompts for token in (0, ids.stop)]
        batches = [[*chain(*batches), *neighbours]]
    embeddings = network.lm.get_input_embeddings()
    offsets = torch.zeros(2, embeddings.weight.shape[1], device=network.device, requires_grad=True)

    def add_offsets(_: nn.Module, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        is_neighbour = (inputs[0] == 0) | (inputs[0] == ids.stop)
        return (x + torch.where(is_neighbour[..., None], offsets[1], offsets[0])).to(x)

    with network.using(kernel, dtype), embeddings.register_forward_hook(add_offsets):
        if isinstance(network, Policy):
            name, outputs = "log-probs", [network(batch)[0] for batch in batches]
        else:  # not its values: a new critic's are all 0
            name, outputs = "states", [network.reply_states(b)[:, :8].float() for b in batches]
        output = torch.cat(outputs)[:count]
        if not torch.is_grad_enabled():
            return {name: output}
        learning = [p for p in network.layers()[0].parameters() if p.requires_grad]
        (own, leak), *others = torch.autograd.grad(
            output.sum(), [offsets, *learning], materialize_grads=True
        )
    gradients = torch.cat([gradient.flatten() for gradient in [own, *others]])
    found = {name: output.detach(), "gradients": gradients}
    return found | {"leak": leak.norm() / own.norm()} if kernel else found


def compare_with_stock(
    network: Network,
    dtype: torch.dtype,
    found: dict[str, Tensor],
    run_stock: Callable[[], dict[str, Tensor]],
    rounds_alike: bool = True,
    tolerance: float = FOREIGN_TOLERANCE,
) -> None:
    """Within a few times stock's own noise: how far it moves if nudged by a rounding error."""
    stock = run_stock()
    bounds, by_layer = dict.fromkeys(stock, tolerance), rounds_alike and dtype != torch.float32
    # One sample of the noise can be small by chance. Each is also tried in reverse, to tip any
    # near tie between experts that the fast path's rounding has tipped.
    for seed, sign in product((0, 1), (1, -1)):
        agree = [distance(found[name], stock[name]) <= bounds[name] for name in stock]
        if all(distributed.gather(agree) if distributed.is_in_pieces(network) else agree):
            return
        with nudged(network, sign * NUDGE[dtype], seed, by_layer):
            for name, noisy in run_stock().items():
                noise, is_gradient = distance(noisy, stock[name]), name == "gradients"
                ceiling = max(CEILING, noise) if by_layer else CEILING  # as in deep mixtures
                bound = GRADIENT_SLACK * noise if is_gradient else min(SLACK * noise, ceiling)
                bounds[name] = max(bounds[name], bound)
    if not distributed.is_in_pieces(network):
        compare(found, stock, bounds)
    elif problem := problem_on_any_rank(compare, found, stock, bounds):
        raise Unsupported(problem)


@contextmanager
def nudged(network: Network, size: float, seed: int, by_layer: bool) -> Iterator[None]:
    """Adds relative noise to each product, or `by_layer` to what each layer adds to its input.

    The distance from fp32 would be no measure of noise. Large biases put bf16 far from fp32, by
    rounding the first layer's queries and keys. Paths that round those alike must still agree, so
    `by_layer` leaves them alone. In fp32, the rounding of scores is what differs.
    """
    generator = torch.Generator().manual_seed(seed)

    def noise(x: Tensor) -> Tensor:
        return x * (size * torch.randn(x.shape, generator=generator)).to(x)

    def after(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        x = output[0] if isinstance(output, tuple) else output
        x = x + noise(x - inputs[0] if by_layer else x)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] + noise(inputs[0]), *inputs[1:]

    with ExitStack() as hooks:
        for layer in network.layers():
            products = [module for module in layer.modules() if type(module) in LINEAR]
            for module in [layer] if by_layer else products:
                hooks.enter_context(module.register_forward_hook(after))
            for module in layer.modules():
                if hasattr(module, "experts"):  # its router reads what attention has rounded
                    hooks.enter_context(module.register_forward_pre_hook(before))
        yield


def distance(found: Tensor, expected: Tensor) -> float:
    """The mean difference, relative to the values' spread. Squares would stress a few near ties."""
    return ((found - expected).abs().mean() / expected.std().clamp(min=1e-6)).item()


def compare(found: dict[str, Tensor], exact: dict[str, Tensor], bounds: dict[str, float]) -> None:
    for name, bound in bounds.items():
        error = distance(found[name], exact[name])
        if not error <= bound:  # NaN fails too
            raise Unsupported(f"{name} differ from stock attention's by {error:.1g}")


def compile_setting(network: Network, requested: str) -> str:
    """model.compile, with `auto` turned `off` where it would not pay."""
    is_worth_it = network.kernel in FLASH_KERNELS and network.lm.num_parameters() >= WORTH_COMPILING
    return "off" if requested == "auto" and not is_worth_it else requested


def choose_compiled(network: Network, config: Config) -> None:
    """Compile training's passes if they then agree with stock attention's, and say which."""
    budget = distributed.token_budget(config.optim.micro_batch_tokens, network.device)
    problem = problem_on_any_rank(check_compiled, network, min(budget, TUNING_TOKENS))
    network.is_compiled = problem is None
    if problem is None:
        say("training   compiled (agrees with stock attention)")
    else:
        require(config.model.compile == "auto", f"model.compile=on cannot be used: {problem}")
        say(f"training   not compiled: {problem}")


def check_compiled(network: Network, tokens: int) -> None:
    if network.kernel is None:
        raise Unsupported("it needs shared-prompt attention")
    network.is_compiled, kernel, dtype = True, network.kernel, network.dtype
    # Kernels are tuned for the first size that they meet, so that must not be a small one.
    rng, ids = random.Random(0), probe_ids(network)
    many = [(rng.choices(ids, k=2), rng.choices(ids, k=15)) for _ in range(1 + tokens // 16)]
    with rounded_once(network, dtype):  # as in an update
        probe(network, kernel, dtype, many)
        compare_probe(network, dtype, probe(network, kernel, dtype))


@torch.no_grad()
def last_layer_states(network: Network) -> dict[str, Tensor]:
    """For a small batch. Unlike its values, they tell something of a new critic too."""

    def one_pass(pairs: list[Pair]) -> Tensor:
        seen = []
        with network.layers()[-1].register_forward_hook(lambda _, __, output: seen.append(output)):
            network(pairs)
        states = seen[0][0] if isinstance(seen[0], tuple) else seen[0]  # (rows, L, width)
        return nn.functional.normalize(states[: len(pairs)].float(), dim=-1)

    return {"states": own_pass(network, probe_pairs(network), one_pass)}


def own_pass(
    network: Network, pairs: list[Pair], one_pass: Callable[[list[Pair]], Tensor]
) -> Tensor:
    """Of a network that may be split, so that other ranks compute it."""
    return distributed.in_lockstep(network, [pairs], one_pass, list)[0].to(network.device)


def wants_vllm(config: RolloutConfig) -> bool:
    if config.backend != "auto" or config.static == "on":
        return config.backend == "vllm"
    return any(distributed.gather([importlib.util.find_spec("vllm") is not None]))


def choose_sampler(
    policy: Policy, tokenizer: Any, config: RolloutConfig, budget: int | None, compile: str
) -> tuple[Sampler, str]:
    """The first that agrees with stock transformers, and the reasons. It has no weights yet."""
    if wants_vllm(config):
        vllm, problem = start_vllm(policy, tokenizer, config)
        if vllm is not None:
            share = "" if policy.device.type == "cpu" else f", in {config.vllm_memory:.0%} of a GPU"
            engines = f"{config.ranks_per_engine} rank(s) an engine{share}"
            return vllm, f"vllm, {engines} (agrees with stock)"
        require(config.backend == "auto", f"rollout.backend=vllm cannot be used: {problem}")
        say(f"warning: sampling with the transformers model, not vLLM: {problem}")
    reason = "as set"
    if config.backend != "hf":
        shared, reason = SharedSampler(policy, tokenizer, config, budget), ""
        if shared.is_static:
            problem = problem_on_any_rank(check_shared, shared, policy)
            if problem is None:
                how = graphs_of(shared)
                choice = f"shared, in fixed shapes {how} (agrees with stock attention)"
                return shared, choice + compile_steps(shared, policy, compile)
            require(config.static == "auto", f"rollout.static=on cannot be used: {problem}")
            shared = SharedSampler(policy, tokenizer, replace(config, static="off"), budget)
            reason = f"; not static: {problem}"
        problem = problem_on_any_rank(check_shared, shared, policy)
        if problem is None:
            reason += compile_steps(shared, policy, compile)
            return shared, f"shared (agrees with stock attention){reason}"
        require(config.backend == "auto", f"rollout.backend=shared cannot be used: {problem}")
        reason = f"not shared: {problem}"
    for kind, lack in (HFSampler, ""), (UnforkedSampler, "; each reply prefills its prompt"):
        for limit, note in (budget, ""), (sys.maxsize, "; generate cannot prefill in pieces"):
            hf = kind(policy, tokenizer, config, limit)
            problem = problem_on_any_rank(check_sampler, hf, policy)
            if problem is None:
                return hf, f"hf ({reason}{lack}{note})"
    uncached = UncachedSampler(policy, tokenizer, config, budget)
    return uncached, f"hf without a cache, slow ({reason}; not generate: {problem})"


def start_vllm(policy: Policy, tokenizer: Any, config: RolloutConfig) -> tuple[Any, str | None]:
    """The sampler or the problem. The ranks agree after each stage, so that none waits alone."""
    started: list[Sampler] = []

    def start() -> None:
        try:
            started.append(VllmSampler(policy, tokenizer, config))
        except Exception as error:
            advice = "To do without it, set rollout.backend=shared"
            failed.enter_context(distributed.unless_alone(f"vLLM did not start: {error}. {advice}"))
            raise

    problem = problem_on_any_rank(check_adapters, policy)
    with ExitStack() as failed:
        problem = problem or problem_on_any_rank(import_vllm) or problem_on_any_rank(start)
    problem = problem or problem_on_any_rank(check_sampler, started[0], policy)
    if problem:
        shut_down()
    return None if problem else started[0], problem


def check_shared(sampler: SharedSampler, policy: Policy) -> None:
    if policy.kernel is None:
        raise Unsupported("it needs shared-prompt attention")
    check_sampler(sampler, policy)


def check_compiled_steps(sampler: SharedSampler, policy: Policy) -> None:
    """Graphs save more than compiling does, so none may be lost to it."""
    sampler.is_compiled, before = True, graphs_of(sampler)
    check_shared(sampler, policy)
    if sampler.graphs and graphs_of(sampler) != before:
        problem, sampler.graphs.problem = sampler.graphs.problem, None
        raise Unsupported(f"its steps could not be captured: {problem}")


def graphs_of(sampler: SharedSampler) -> str:
    """What its last trial could capture."""
    graphs = sampler.graphs
    sizes = [size for replays in graphs.replays.values() for size in replays] if graphs else []
    if not graphs or not sizes:
        return "without graphs"
    return f"as CUDA graphs up to {max(sizes)} rows" if graphs.problem else "as CUDA graphs"


def compile_steps(sampler: SharedSampler, policy: Policy, setting: str) -> str:
    """Of a sampler that has passed, if it then passes again. Returns what to say of that."""
    if compile_setting(policy, setting) == "off":
        return ""
    problem = problem_on_any_rank(check_compiled_steps, sampler, policy)
    gc.collect()  # what the compiler leaves behind refers to the rounded weights
    if problem is None:
        return "; compiled"
    require(setting == "auto", f"model.compile=on cannot be used: {problem}")
    sampler.is_compiled = False
    return f"; not compiled: {problem}"


@torch.no_grad()
def check_sampler(sampler: Sampler, policy: Policy) -> None:
    """It ends asleep."""
    # An engine keeps its own precision and windows, and compiled steps would be compiled again.
    if not isinstance(sampler, ModelSampler) or sampler.is_compiled:
        compare_replies(sampler, policy, policy.dtype)
        return
    with short_windows(policy, sampler.policy):
        for dtype in precisions(policy):
            # `generate` may round to the weights' precision, whatever they are widened to.
            if isinstance(sampler, SharedSampler) or not needs_widening(sampler.policy, dtype):
                compare_replies(sampler, policy, dtype)


def compare_replies(sampler: Sampler, policy: Policy, dtype: torch.dtype) -> None:
    """Sample a few tokens, for stock attention to score in the same precision."""
    is_ours = isinstance(sampler, ModelSampler)
    in_turns = is_ours and sampler.config.has_turns  # to an engine, a later turn is only a prompt
    prompts = [2 * prompt for prompt, _ in probe_pairs(policy)[::2]]

    def respond(requests: list[Request], _: float) -> None:
        for reply in (request.reply for request in requests):
            if len(reply.ids) < 9:  # long answers and short ones are read in different ways
                reply.observe(prompts[0][: 5 if len(reply.ids) < 3 else 2])
            else:
                reply.is_over = True

    def score(requests: list[Request]) -> dict[str, Tensor]:
        mask = [x for r in requests for x in r.reply.is_sampled]
        pairs = [(request.prompt, request.reply.ids) for request in requests]
        with judge.using(None, dtype):
            logprobs = own_pass(judge, pairs, lambda own: judge(own)[0])
        return {"log-probs": logprobs[mask]}

    sampler.sleep()  # as before every step
    sampler.sync_weights(policy)
    tried, samples, judge = sampler, 3, policy
    if isinstance(sampler, ModelSampler):
        tried = cramped(sampler, policy, prompts, dtype)
        samples = tried.config.batch_limit // len(prompts) + 1
        if dtype != policy.dtype:  # a split policy cannot change precision. The sampler's copy can
            judge = sampler.policy
    longest = 12 if in_turns else 6
    groups = make_requests(prompts, range(len(prompts)), samples, longest)
    with widened(judge, dtype), judge.using(kernel_in(dtype, policy.kernel), dtype):
        for limit in [3, longest] if sampler.config.partial else [longest]:
            for request in (request for group in groups for request in group):
                request.limit = limit
            tried.write(groups, Sampling(1.0), respond if in_turns else None)
        if judge is policy:
            sampler.sleep()
        requests = [request for group in groups for request in group[-3:]]
        found = [x for request in requests for x in request.reply.logprobs]
        sampled = {"log-probs": torch.tensor(found, device=policy.device)}
        rounds_partial_sums = judge.split and judge.split.tensor_group
        alike = is_ours and not rounds_partial_sums
        tolerance = TOLERANCE if alike and isinstance(tried, SharedSampler) else FOREIGN_TOLERANCE
        compare_with_stock(judge, dtype, sampled, partial(score, requests), alike, tolerance)
    sampler.sleep()


def cramped(
    sampler: ModelSampler, policy: Policy, prompts: list[list[int]], dtype: torch.dtype
) -> ModelSampler:
    """One of the same kind, in which a reply must wait, prefill takes pieces and turns end soon."""
    config = replace(sampler.config, max_batch=3 * len(prompts) - 1, max_tokens=12)
    budget = min(map(len, prompts)) if sampler.budget < sys.maxsize else sampler.budget
    small = type(sampler)(policy, sampler.tokenizer, config, budget)
    if needs_widening(sampler.policy, dtype):  # joined layers would read the bf16 weights
        small.joins_layers = False
    if config.has_turns:
        small.stop_ids = set(range(0, policy.vocab_size, 2))
    if isinstance(sampler, SharedSampler) and isinstance(small, SharedSampler):
        small.is_compiled, small.graphs = sampler.is_compiled, None
        if sampler.is_static and dtype == policy.dtype:
            # With the run's rows: libraries choose their kernels by size, and the compiler tunes.
            replies = math.ceil(config.prompts / distributed.world_size()) * config.samples
            replies *= config.pieces
            config.max_batch = max(config.batch_limit, min(sampler.config.batch_limit, replies))
            small.graphs = sampler.graphs
    return small


# --- So that a small batch shows a fault ----------------------------------------------------------
def precisions(network: Network) -> list[torch.dtype]:
    """To compare in: the run's own, and fp32, whose noise hides no fault."""
    is_quantized = any(parameter.dtype not in NUDGE for parameter in network.parameters())
    return [network.dtype] if is_quantized else list(dict.fromkeys([network.dtype, torch.float32]))


def needs_widening(network: Network, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and any(p.dtype == torch.bfloat16 for p in network.parameters())


@contextmanager
def widened(network: Network, dtype: torch.dtype) -> Iterator[None]:
    """Lets bf16 weights compute in fp32. Each part of a layer is in fp32 only while it runs."""
    if not needs_widening(network, dtype):
        yield
        return
    modules, head = list(network.lm.modules()), network.lm.get_output_embeddings()
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    large = {*network.layers(), *tables}
    forwards: dict[Any, Any] = {
        part: in_fp32(part)(part.forward) for part in modules if large.isdisjoint(part.modules())
    }
    if type(head) is nn.Linear:  # whole, it can take gigabytes
        forwards[head] = partial(in_slices, head)
    with ExitStack() as hooks, replaced(forwards), torch.no_grad():  # or backward keeps each copy
        for table in tables:
            hooks.enter_context(table.register_forward_hook(lambda _, __, rows: rows.float()))
        yield


def in_slices(layer: nn.Linear, x: Tensor) -> Tensor:
    output = torch.cat([fp32_linear(x, rows) for rows in layer.weight.split(WIDENED_ROWS)], dim=-1)
    return output if layer.bias is None else output + layer.bias


@contextmanager
def in_fp32(module: nn.Module) -> Iterator[None]:
    narrow = {p: p.data for p in module.parameters() if p.dtype == torch.bfloat16}
    try:
        for parameter, data in narrow.items():
            parameter.data = data.float()
        yield
    finally:
        for parameter, data in narrow.items():
            parameter.data = data


@contextmanager
def short_windows(*networks: Network) -> Iterator[None]:
    """A real window has hundreds of tokens, which a small batch would never reach."""
    modules = [module for network in networks for module in network.modules()]
    owners = modules + [module.config for module in modules if hasattr(module, "config")]
    with ExitStack() as after:
        for fields in map(vars, owners):  # some layers keep a copy of their config's
            window = fields.get("sliding_window")
            if isinstance(window, int) and window > SHORT_WINDOW:
                after.callback(fields.update, sliding_window=window)
                fields["sliding_window"] = SHORT_WINDOW
        yield
