"""The `vllm` sampler: an engine in this rank's process, which sleeps during the update."""

import importlib.util
import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import distributed
from attention import Unsupported, rope_switches
from config import RolloutConfig, derive_seed, require
from lora import adapted_layers, as_in_files, merged_weights
from model import Policy
from rollout import CACHE_SHARE, Request, Respond, Sampler, Sampling, awaiting

CPU_CACHE_BYTES = 2**30  # left to itself, vLLM takes most of the machine's memory
ENGINE_STEPS = 16  # between two looks for replies that have had their answers
SECONDS_APART = 0.01  # the longest that a rank waits for an answer without its engine's other ranks
RELOADING = "vllm.model_executor.model_loader.reload.layerwise"
TEARDOWN = ExitStack()  # one for the process, as vLLM's own groups and allocator are


def import_vllm() -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise Unsupported("it is not installed")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so tensors need no copy
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fp32 attention would be TF32
    # Reloading by layer loses what a loader copies by itself, such as gpt-oss's experts.
    os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
    from vllm import LLM, SamplingParams

    logging.getLogger("vllm.model_executor.models.utils").addFilter(is_news)
    return LLM, SamplingParams


def is_news(record: logging.LogRecord) -> bool:
    """vLLM would warn at every step that it rounds our fp32 weights."""
    return "with dtype torch.float32 into" not in record.getMessage()


class VllmSampler(Sampler):
    """In this rank's process. It starts on random weights, so its check shows that ours arrive."""

    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        super().__init__(policy, tokenizer, config)
        if config.ranks_per_engine > 1:
            self.waits_for_ranks, self.peers = True, distributed.neighbours(config.ranks_per_engine)
        engine, self.parameters = import_vllm()
        check_room_for_vllm(policy, config)
        options = engine_options(policy, config)
        precision, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
        try:
            prepare_teardown()
            self.llm = engine(**options)
        finally:  # it sets these for the whole process
            torch.set_float32_matmul_precision(precision)
            torch.set_num_threads(threads)
        self.can_sleep, self.is_asleep = options.get("enable_sleep_mode", False), False
        TEARDOWN.callback(self.close)

    def close(self) -> None:
        # Freed in its sleep, memory is released twice, and that error would stop the next engine.
        if self.can_sleep and self.llm.llm_engine.is_sleeping():
            with suppress(RuntimeError):  # after a failure, there may be no room to wake in
                torch.accelerator.empty_cache()
                self.llm.wake_up()
        forget_layers()
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm

    def sleep(self) -> None:
        if self.can_sleep and not self.is_asleep:
            self.llm.sleep(level=2)  # drops the weights and the cache
            self.is_asleep = True

    def sync_weights(self, policy: Policy) -> None:
        was_asleep, self.is_asleep = self.is_asleep, False
        if was_asleep:
            torch.accelerator.empty_cache()  # vLLM cannot use what torch's allocator holds on to
            self.llm.wake_up(tags=["weights"])
        weights = as_in_files(policy.lm, merged_weights(policy))
        # Unlike the model's own load_weights, this lays fused experts out for their kernel again.
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        for _ in weights:  # gathering a shard takes every rank, wanted or not
            pass
        if was_asleep:
            self.llm.wake_up(tags=["kv_cache"])
        self.llm.reset_prefix_cache()  # it holds keys and values of the old weights

    def write(
        self, groups: list[list[Request]], sampling: Sampling, respond: Respond | None = None
    ) -> None:
        """A reply that is answered joins those that the engine is writing."""
        requests, engine = [request for group in groups for request in group], self.llm.llm_engine
        running: dict[str, Request] = {}  # this rank's, by the engine's names for them
        while True:
            known = set(running.values())
            running |= self.submit([r for r in requests if r.goes_on and r not in known], sampling)
            waiting = awaiting(requests) if respond else []
            is_busy = engine.has_unfinished_requests()
            if not is_busy and not self.with_peers([request.place for request in waiting]):
                return
            if respond and waiting:
                patience = SECONDS_APART if self.waits_for_ranks else math.inf
                respond(waiting, 0 if is_busy else patience)
            for _ in range(ENGINE_STEPS):
                for output in engine.step() if engine.has_unfinished_requests() else []:
                    if output.finished and output.request_id in running:
                        self.take(running.pop(output.request_id), output.outputs[0])

    def submit(self, requests: list[Request], sampling: Sampling) -> dict[str, Request]:
        me = distributed.rank()
        jobs = [(me, r.context, turn_seed(r), r.room) for r in requests]
        jobs = self.with_peers(jobs)  # the ranks of one engine must all submit the same
        if not jobs:
            return {}
        needed = max(len(ids) + left for _, ids, _, left in jobs)
        room = self.llm.llm_engine.model_config.max_model_len
        require(
            needed <= room,
            f"vLLM has room for {room} tokens, and a prompt with its reply needs {needed}: raise "
            "rollout.vllm_memory, or lower data.max_prompt_tokens or rollout.max_tokens",
        )
        names = self.llm.enqueue(
            [{"prompt_token_ids": ids} for _, ids, _, _ in jobs],
            [self.parameters_for(seed, left, sampling) for _, _, seed, left in jobs],
            use_tqdm=False,
        )
        # Its outputs go by these names without their random ending.
        mine = [n.partition("-")[0] for job, n in zip(jobs, names, strict=True) if job[0] == me]
        return dict(zip(mine, requests, strict=True))

    def take(self, request: Request, output: Any) -> None:
        for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            if not self.extend(request, token, logprobs[token].logprob):
                break

    def with_peers(self, items: list[Any]) -> list[Any]:
        return distributed.gather(items, self.peers) if self.waits_for_ranks else items

    def parameters_for(self, seed: int, max_tokens: int, sampling: Sampling) -> Any:
        """A request for each reply: with n > 1, neighbouring seeds would repeat replies."""
        return self.parameters(
            **sampling._asdict(),
            seed=seed,
            max_tokens=max_tokens,
            stop=self.config.stop,
            stop_token_ids=sorted(self.stop_ids),
            skip_special_tokens=False,  # a stop string may be one
            detokenize=bool(self.config.stop),
            logprobs=0,
        )


def turn_seed(request: Request) -> int:
    """Another for each turn and piece, or they would all draw alike."""
    written = len(request.reply.ids)
    return derive_seed(request.seed, written) if written else request.seed


def prepare_teardown() -> None:
    """Before the engine starts, since one that fails halfway leaves its groups behind too."""
    from vllm.distributed import cleanup_dist_env_and_memory

    if dist.is_initialized():  # vLLM would end the default group, which is ours or the caller's
        destroy = dist.destroy_process_group
        TEARDOWN.callback(setattr, dist, "destroy_process_group", destroy)
        dist.destroy_process_group = partial(destroy_subgroup, destroy)
    TEARDOWN.callback(cleanup_dist_env_and_memory)
    TEARDOWN.callback(forget_layers)


def forget_layers() -> None:
    """vLLM's notes for reloading refer to their own weak keys, and so keep every weight alive."""
    getattr(sys.modules.get(RELOADING), "LAYERWISE_INFO", {}).clear()


def destroy_subgroup(destroy: Callable[[Any], None], group: Any = None) -> None:
    could_wait = sys.exception() and distributed.world_size() > 1  # for ranks that have not failed
    if group is not None and not could_wait:
        destroy(group)


def shut_down() -> None:
    """End this process's engine, if it has one. Do so before the default group ends."""
    TEARDOWN.close()


def check_adapters(policy: Policy) -> None:
    """The comparison with stock cannot see this: adapters start as no change."""
    if adapted_layers(policy) and policy.dtype != torch.float32:
        raise Unsupported(
            "it takes LoRA's adapters merged into bf16 weights, where most of an update rounds "
            "away. Set rollout.backend=shared, which keeps them apart, or model.dtype=fp32"
        )


def check_room_for_vllm(policy: Policy, config: RolloutConfig) -> None:
    """Beforehand, since an engine that runs out of memory may not give it back."""
    if policy.device.type == "cuda":
        share = config.vllm_memory * torch.cuda.get_device_properties(policy.device).total_memory
        weights = policy.lm.num_parameters() * policy.dtype.itemsize / config.ranks_per_engine
        if weights > CACHE_SHARE * share:
            raise Unsupported(
                f"its weights take {weights / 1e9:.1f} GB, and it can have only {share / 1e9:.1f} "
                "GB (rollout.vllm_memory, or what training leaves)"
            )


def engine_options(policy: Policy, config: RolloutConfig) -> dict[str, Any]:
    is_launched = distributed.launched_ranks() > 1  # uni takes GPU 0
    options = {
        "model": policy.lm.name_or_path,
        "load_format": "dummy",
        "hf_overrides": partial(as_trained, policy.lm.config, type(policy.lm).__name__),
        "language_model_only": True,  # no vision tower, and no memory set aside for images
        "dtype": str(policy.dtype).removeprefix("torch."),
        "trust_remote_code": policy.lm.is_remote_code(),  # it was, if this model could be loaded
        "distributed_executor_backend": "external_launcher" if is_launched else "uni",
        "tensor_parallel_size": config.ranks_per_engine,
        "max_num_seqs": config.batch_limit,
        # -1 is the longest that fits in the cache. LongRoPE's frequencies go by this length.
        "max_model_len": min(rope_switches(policy.lm.config), default=-1),
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # not the checkpoint's top-k and penalties
        "logprobs_mode": "processed_logprobs",  # the default leaves the temperature out
        "seed": 0,
        "disable_log_stats": True,
    }
    if policy.device.type == "cpu":
        return options | {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    return options | {
        "gpu_memory_utilization": config.vllm_memory,
        "enable_sleep_mode": policy.device.type == "cuda",
        "enable_extensible_kv_cache": False,  # or it would grow into the trainer's memory
    }


def as_trained(trained: Any, architecture: str, config: Any) -> Any:
    """The checkpoint's config, changed so that vLLM builds the model that the trainer holds."""
    text = config.get_text_config()
    if text is not config and text.model_type == trained.model_type:
        config = text  # transformers has loaded the text part alone
        config.architectures = [architecture]
    if not hasattr(trained, "quantization_config"):  # transformers may have dequantized the files
        vars(config).pop("quantization_config", None)
    # An adapter may have added tokens, or untied the output layer.
    text.vocab_size = trained.get_text_config().vocab_size
    if getattr(trained, "tie_word_embeddings", None) is False:
        config.tie_word_embeddings = text.tie_word_embeddings = False
    # The trainer's logits are not rounded to bf16 either.
    config.head_dtype = text.head_dtype = "float32"
    return config
