"""vLLM as a sampler, inside each rank's own process.

The engine starts with random weights and gets the policy's through `load`, so the start-up
comparison proves that they arrive.
"""

import importlib.util
import os
from typing import Any

import torch

import distributed
from attention import Unsupported
from config import RolloutConfig, require
from lora import merged_weights
from model import Policy
from rollout import Request, Sampler

CPU_CACHE_BYTES = 2**30  # left to itself, vLLM takes most of the machine's memory


def import_vllm() -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise Unsupported("it is not installed")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so tensors need no copy
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fp32 attention would be TF32
    from vllm import LLM, SamplingParams

    return LLM, SamplingParams


def engine_options(policy: Policy, config: RolloutConfig) -> dict[str, Any]:
    options = {
        "model": policy.lm.name_or_path,
        "load_format": "dummy",
        "dtype": str(policy.dtype).removeprefix("torch."),
        "trust_remote_code": policy.lm.is_remote_code(),  # it was, if this model could be loaded
        "distributed_executor_backend": "external_launcher"
        if distributed.world_size() > 1
        else "uni",
        "tensor_parallel_size": config.ranks_per_engine,
        "max_num_seqs": config.max_batch,
        "max_model_len": -1,  # the longest that fits in the cache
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


class VllmSampler(Sampler):
    def __init__(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> None:
        super().__init__(policy, tokenizer, config)
        engine, self.parameters = import_vllm()
        options = engine_options(policy, config)
        precision, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
        try:
            self.llm = engine(**options)
        finally:  # it sets these for the whole process
            torch.set_float32_matmul_precision(precision)
            torch.set_num_threads(threads)
        self.can_sleep, self.is_asleep = options.get("enable_sleep_mode", False), False
        self.waits_for_ranks = config.ranks_per_engine > 1

    def sleep(self) -> None:
        if self.can_sleep and not self.is_asleep:
            self.llm.sleep(level=2)  # drops the weights and the cache
            self.is_asleep = True

    def load(self, policy: Policy) -> None:
        if self.is_asleep:
            torch.accelerator.empty_cache()  # vLLM cannot use what torch's allocator holds on to
            self.llm.wake_up(tags=["weights"])
        weights = merged_weights(policy)
        self.llm.apply_model(lambda model: model.load_weights(weights))
        for _ in weights:  # gathering a shard takes every rank, wanted or not
            pass
        if self.is_asleep:
            self.llm.wake_up(tags=["kv_cache"])
        self.is_asleep = False
        self.llm.reset_prefix_cache()  # it holds keys and values of the old weights

    def write(self, groups: list[list[Request]], temperature: float) -> None:
        requests = [request for group in groups for request in group]
        me, size = distributed.rank(), self.config.ranks_per_engine
        jobs = [(me, request.prompt, request.seed) for request in requests]
        if size > 1:  # the ranks of one engine must all submit the same
            jobs = [job for job in distributed.gather(jobs) if job[0] // size == me // size]
        needed = max((len(prompt) for _, prompt, _ in jobs), default=0) + self.config.max_tokens
        room = self.llm.llm_engine.model_config.max_model_len
        require(
            needed <= room,
            f"vLLM has room for {room} tokens, and a prompt with its reply needs {needed}: raise "
            "rollout.vllm_memory, or lower data.max_prompt_tokens or rollout.max_tokens",
        )
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for _, prompt, _ in jobs],
            [self.sampling(seed, temperature) for _, _, seed in jobs],
            use_tqdm=False,
        )
        mine = [out.outputs[0] for job, out in zip(jobs, outputs, strict=True) if job[0] == me]
        for request, output in zip(requests, mine, strict=True):
            for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
                if not self.extend(request.reply, token, logprobs[token].logprob):
                    break

    def sampling(self, seed: int, temperature: float) -> Any:
        """A request for each reply: with n > 1, neighbouring seeds would repeat replies."""
        return self.parameters(
            seed=seed,
            temperature=temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            max_tokens=self.config.max_tokens,
            stop=self.config.stop,
            stop_token_ids=sorted(self.stop_ids),
            skip_special_tokens=False,  # a stop string may be one
            detokenize=bool(self.config.stop),
            logprobs=0,
        )
