"""parallel.pipeline: each stage of ranks holds some consecutive layers, and hands its states on.

A pipeline is one rank of each stage. The last one gets the batches of them all, and makes its
passes as a plain step does: hooks fetch its first layer's input, and send that input's gradient
back. The ranks before it run one forward, one backward, a pass ahead for each stage that follows:

    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
    stage 1      F0 F1    B0 F2 B1 F3 B2    B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3

Every rank runs the model's own code on the same ids, so it has the masks, the positions and the
shape of what it will receive. Other stages' weights keep their names, on the meta device.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from config import UserError, require
from parallel import spread
from support import logprobs

OUT_OF_TURN = (
    "under parallel.pipeline, a loss can make only one pass, over the network that it trains. "
    "Make other passes in update.annotate, by logprobs_under"
)


def check(lm: Any, layers: list[nn.Module], count: int, name: str) -> None:
    """Refuse a model that has no `count` stages. Needs its shapes only, not its weights."""
    text, refusal = lm.config.get_text_config(), f"parallel.pipeline={count} cannot split {name}"
    require(count <= len(layers), f"{refusal}: it has only {len(layers)} layer(s)")
    advice, plan = "parallel.shard=full works on any model", text.base_model_pp_plan
    require(plan, f"{refusal}: transformers has no pipeline plan for {text.model_type}. {advice}")
    # Some families inherit a plan, and pass more than states from layer to layer.
    parts = {weight.partition(".")[0] for weight, _ in lm.get_decoder().named_parameters()}
    others = ", ".join(sorted(parts - set(plan)))
    require(not others, f"{refusal}: its plan has no stage for {others}. {advice}")
    shares_keys = getattr(text, "num_kv_shared_layers", 0)
    require(not shares_keys, f"{refusal}: its layers share keys and values. {advice}")
    try:
        run_without_layers(lm.get_decoder(), layers)
    except Exception as error:  # a model's own code can fail in any way
        raise UserError(f"{refusal}: its layers return more than states. {advice}") from error


@torch.no_grad()
def run_without_layers(body: nn.Module, layers: list[nn.Module]) -> None:
    """A trial on a model without weights. Its ends get empty ones, which take no memory."""
    for layer in layers:
        layer.forward = pass_on
    for module in set(body.modules()).difference(*(layer.modules() for layer in layers)):
        module.to_empty(device="cpu", recurse=False)
    body(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)


def weights_by_layer(
    model: nn.Module, layers: list[nn.Module], embeddings: nn.Module
) -> list[set[Tensor]]:
    """The embeddings go with the first layer, all else with the last, and tied ones with both."""
    weights: list[set[Tensor]] = [set(layer.parameters()) for layer in layers]
    placed = {module for part in (embeddings, *layers) for module in part.modules()}
    weights[0].update(embeddings.parameters())
    for module in set(model.modules()) - placed:
        weights[-1].update(module.parameters(recurse=False))
    return weights


def size_of(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def even_stages(sizes: Sequence[int], count: int) -> list[range]:
    """The layers of each stage, such that the squares of the stages' sizes have the least sum."""

    @cache
    def best(start: int, left: int) -> tuple[int, list[int]]:
        if left == 1:
            return sum(sizes[start:]) ** 2, [len(sizes)]
        options = []
        for stop in range(start + 1, len(sizes) - left + 2):
            squares, stops = best(stop, left - 1)
            options.append((sum(sizes[start:stop]) ** 2 + squares, [stop, *stops]))
        return min(options)

    return [range(*ends) for ends in pairwise([0, *best(0, count)[1]])]


def home_of(parameter: Tensor) -> int | None:
    """The lowest rank of the first stage that holds it. None without stages."""
    return vars(parameter).get("home")


class Handover(Exception):
    """Ends the model's forward pass after a stage's last layer, with that layer's states."""


class Stage:
    """This rank's part of one network. Make it before sharding, and `connect` it after."""

    def __init__(self, network: Any, pipeline: Any) -> None:
        self.network, self.pipeline, self.index = network, pipeline, pipeline.rank()
        self.stages_after = pipeline.size() - 1 - self.index
        self.unsent: list[dist.P2POp] = []
        self.is_due = False  # in the last stage: the others make this pass too
        weights = weights_by_layer(network, network.layers(), network.lm.get_input_embeddings())
        self.spans = even_stages(list(map(size_of, weights)), pipeline.size())
        held = [set().union(*weights[span.start : span.stop]) for span in self.spans]
        require(
            not network.trainable() or all(any(p.requires_grad for p in own) for own in held),
            "lora.targets leave a stage of parallel.pipeline with nothing to train",
        )
        self.holders = {
            name: [stage for stage, own in enumerate(held) if parameter in own]
            for name, parameter in network.named_parameters()
        }
        self.layers = [network.layers()[number] for number in self.spans[self.index]]
        ends = set(network.parameters()).difference(*(x.parameters() for x in network.layers()))
        drop(network, ends - held[self.index])

    def connect(self) -> None:
        network, span = self.network, self.spans[self.index]
        layers, embeddings = network.layers(), network.lm.get_input_embeddings()
        ranks_a_stage = dist.get_world_size() // self.pipeline.size()
        for name, parameter in network.named_parameters():
            vars(parameter)["home"] = self.holders[name][0] * ranks_a_stage
        if self.index > 0:
            width = embeddings.weight.shape[1]
            embeddings.forward = lambda ids: torch.zeros(*ids.shape, width, device=ids.device)
        # Sharded states have the precision of compute. The final norm, which says so, may be away.
        embeddings.register_forward_hook(lambda _, __, states: states.to(network.dtype))
        for layer in layers[: span.start]:
            layer.forward = pass_on
        layers[span.start].register_forward_pre_hook(self.fetch_input, prepend=True)
        if self.stages_after:
            layers[span.stop].forward = hand_over
            network.forward = self.forward
        # NCCL's first call in a group must have all of its ranks, which no exchange has.
        dist.all_reduce(torch.zeros(1, device=network.device), group=self.pipeline)

    def fetch_input(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.index == 0:
            self.exchange()
            return args
        require(self.is_due or self.stages_after, OUT_OF_TURN)
        self.is_due = False
        states = self.receive(self.index - 1, like=args[0])
        if torch.is_grad_enabled():
            states.requires_grad_().register_hook(partial(self.send, self.index - 1))
        return states, *args[1:]

    def forward(self, pairs: Any) -> Tensor:
        """The network's, before the last stage."""
        try:
            self.network.reply_states(pairs)
        except Handover as handover:
            return handover.args[0].to(self.network.dtype)
        raise RuntimeError("the model has skipped a layer")

    def feed(self, batches: list[Any], before_backward: Callable[[int], None]) -> None:
        """Before the last stage: the passes over these batches of pairs."""
        waiting: deque[Tensor] = deque()
        for number in range(len(batches) + self.stages_after):
            if number < len(batches):
                waiting.append(self.network(batches[number]))
                logprobs.release_holes(waiting[-1])
                self.send(self.index + 1, waiting[-1])
            if number >= self.stages_after:
                states = waiting.popleft()
                if torch.is_grad_enabled():
                    before_backward(number - self.stages_after)
                    states.backward(self.receive(self.index + 1, like=states))

    def finish(self) -> None:
        """After the last pass. Tied embeddings have a gradient at each end, and get the sum."""
        self.exchange()
        for name, parameter in self.network.named_parameters():
            if len(self.holders[name]) > 1 and parameter.grad is not None:
                other = sum(self.holders[name]) - self.index
                gradient = parameter.grad.to_local()
                mine = gradient.to(self.network.device)
                self.send(other, mine)
                gradient.copy_(mine + self.receive(other, like=mine))

    def send(self, stage: int, tensor: Tensor) -> None:
        """It leaves with the next receive. On NCCL, two ranks that both send first would hang."""
        sent = tensor.detach().contiguous()
        self.unsent.append(dist.P2POp(dist.isend, sent, group=self.pipeline, group_peer=stage))

    def receive(self, stage: int, like: Tensor) -> Tensor:
        room = like.new_empty(like.shape)
        self.exchange(dist.P2POp(dist.irecv, room, group=self.pipeline, group_peer=stage))
        return room

    def exchange(self, *receives: dist.P2POp) -> None:
        operations, self.unsent = [*self.unsent, *receives], []
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()


def pass_on(states: Tensor, *_: Any, **__: Any) -> Tensor:
    return states


def hand_over(states: Tensor, *_: Any, **__: Any) -> None:
    raise Handover(states)


def drop(module: nn.Module, weights: Iterable[Any]) -> None:
    spread.replace(module, {p: nn.Parameter(p.to("meta"), p.requires_grad) for p in weights})
