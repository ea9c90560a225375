"""rollout.backend=hf: stock transformers as the sampler, which serves any model."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import distributed
from rollout import Job, ModelSampler, Request, Respond, Sampling, awaiting, going_on


class BatchSampler(ModelSampler):
    """Decodes batch after batch, each to its end."""

    def write(
        self, groups: list[list[Request]], sampling: Sampling, respond: Respond | None = None
    ) -> None:
        """No reply can join a batch midway, so those that have their answers take a turn."""
        requests = [request for group in groups for request in group]
        while (ready := going_on(groups)) or (respond and awaiting(requests)):
            began = time.monotonic()
            if ready:
                self.take_turn(ready, sampling)
            # An answer that misses the next turn loses the time of one, so that long is waited for.
            deadline = 2 * time.monotonic() - began
            while respond and (waiting := awaiting(requests)):
                left = deadline - time.monotonic()
                respond(waiting, max(left, 0) if going_on(groups) else math.inf)
                if left <= 0:
                    break

    def take_turn(self, groups: list[list[Request]], sampling: Sampling) -> None:
        with self.job_for(groups, sampling) as job:
            while groups:  # `generate` stops a whole batch once one reply is out of room
                for batch in distributed.pack(groups, job.batch):
                    self.decode(batch, job)
                groups = going_on(groups)

    @abstractmethod
    def decode(self, groups: list[list[Request]], job: Job) -> None:
        """Write the replies of one batch."""


class HFSampler(BatchSampler):
    """`generate` runs greedily, on logits in which only the token drawn here is left."""

    forks = True  # a prompt is prefilled once, and its cache is copied for each reply

    def decode(self, groups: list[list[Request]], job: Job) -> None:
        policy = self.policy
        requests = [request for group in groups for request in group]
        active = list(range(len(requests)))

        def force_drawn_token(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.zeros_like(logits)
            if active:
                live = [requests[row] for row in active]
                self.work["rows"] += len(requests) - len(live)  # computed too, to no purpose
                tokens, going = self.step(live, logits[active], job.sampling)
                forced[active, tokens] = 1.0
                active[:] = [active[row] for row in going]
            return forced

        def all_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), not active, device=ids.device)

        prompts = [request.context for request in requests]
        width = max(len(prompt) for prompt in prompts)
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        # Rows that have ended are run on, and must not pass the model's last position.
        room = min(request.room for request in requests)
        settings = GenerationConfig(max_new_tokens=room)
        sizes = [len(group) for group in groups] if self.forks else [1] * len(requests)
        if len(sizes) * width > job.budget:
            # Never one token: recurrent layers take that for a decoding step, and mask no padding.
            settings.prefill_chunk_size = max(2, job.budget // len(sizes))
        with (
            policy.using(None, policy.dtype),
            policy.fp32_logits(),
            without_sampling_defaults(policy.lm),
            prefilled_once(policy.lm, sizes, width) if max(sizes) > 1 else nullcontext(),
        ):
            policy.lm.generate(
                input_ids=torch.tensor(ids, device=policy.device),
                attention_mask=torch.tensor(mask, device=policy.device),
                generation_config=settings,
                logits_processor=LogitsProcessorList([force_drawn_token]),
                stopping_criteria=StoppingCriteriaList([all_ended]),
            )


class UnforkedSampler(HFSampler):
    """For models whose cache cannot be copied row by row, or that keep a state outside it."""

    forks = False


@contextmanager
def prefilled_once(lm: Any, sizes: list[int], width: int) -> Iterator[None]:
    """The rows come in groups of these sizes, which agree in their first `width` tokens.

    Of those tokens, the model is given one row a group. `generate` goes on as if it had read all.
    """
    first_rows = [0, *accumulate(sizes[:-1])]
    group_of_row = torch.tensor(np.repeat(range(len(sizes)), sizes), device=lm.device)
    unread = width

    def narrow(_: Any, args: Any, inputs: dict[str, Any]) -> Any:
        nonlocal unread
        unread -= inputs["input_ids"].shape[1]
        return args, {k: x[first_rows] if torch.is_tensor(x) else x for k, x in inputs.items()}

    def fork(_: Any, __: Any, output: Any) -> None:
        if not unread:  # this was the last piece
            hooks.close()
            output.logits = output.logits[group_of_row, -1:]
            for value in output.values():  # the cache's name differs between families
                if isinstance(value, Cache):
                    value.reorder_cache(group_of_row)

    with ExitStack() as hooks:
        hooks.enter_context(lm.register_forward_pre_hook(narrow, with_kwargs=True))
        hooks.enter_context(lm.register_forward_hook(fork))
        yield


@contextmanager
def without_sampling_defaults(lm: Any) -> Iterator[None]:
    """Hide the checkpoint's top-k, penalties and the like, which fill any option left unset."""
    defaults, lm.generation_config = lm.generation_config, GenerationConfig()
    try:
        yield
    finally:
        lm.generation_config = defaults


class UncachedSampler(BatchSampler):
    """Reruns the whole text for each token: slow, and right even where `generate` is not.

    Some models ignore its padding mask, count positions from the padding, or have a faulty cache.
    """

    def decode(self, groups: list[list[Request]], job: Job) -> None:
        requests = [request for group in groups for request in group]
        while requests:
            texts, last = [request.context for request in requests], []
            rows = max(1, job.budget // max(map(len, texts)))
            for first in range(0, len(texts), rows):
                with self.policy.using(None, self.policy.dtype):
                    states, paths = self.policy.padded(texts[first : first + rows])
                last.append(states.flatten(0, 1)[[path[-1] for path in paths.values()]])
            _, going = self.step(requests, self.policy.logits(torch.cat(last)), job.sampling)
            requests = [requests[row] for row in going]
