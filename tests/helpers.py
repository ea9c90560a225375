import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import data
import distributed
import evaluate
import train
from config import Config, DataConfig
from environment import chat_for
from episodes import Actor
from grading.conventions import Context, Trial
from grading.functions import load_graders
from harness import identity, startup, tiny
from harness.records import LOCK
from model import Policy
from parallel.stopping import Stops
from reading.chat import Chat
from reading.conversation import user, words_of
from support import cli
from support.console import Clock
from support.imports import PACKAGES

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
SMALL_TINY = [
    "tiny",
    "model.device=cpu",
    "data.max_number=9",
    "data.max_target=27",
    "tiny.width=32",
    "tiny.heads=4",
    "rollout.prompts=8",
    "eval.size=20",
    "algo.entropy_coef=0.02",  # so that every step of a short test has a gradient
    "steps=3",
]
TOKENIZER = tiny.build_tokenizer(DataConfig(prompt="{numbers} {target}", max_target=99))
VOCAB = len(TOKENIZER)
EOS = TOKENIZER.eos_token_id

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.15,  # large, so that attending to a wrong token shows
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_RULE = {
    "num_hidden_layers": 4,  # three of them linear, as in the real models
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
DELTA_EXPERTS = DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 16}
CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] + ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
SERVED = {
    "llama": {},
    "qwen2": {**WINDOWS, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "mistral": {"sliding_window": 5},
    "phi3": {},
    "olmo2": {},
    "smollm3": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "cohere": {"logit_scale": 0.3},
    "gemma3_text": {**WINDOWS, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_neox": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gemma4_text": GEMMA4,
    "gpt_oss": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1, "conv_bias": True},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_EXPERTS,
    "qwen3_next": DELTA_EXPERTS,
}
NOT_SERVED = {  # with a word from the reason
    "llama4_text": ({"num_local_experts": 2, "intermediate_size_mlp": 48}, "chunked"),
    "jamba": ({"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "linear_att"),
    "bloom": ({}, "its own"),
    "falcon": ({}, "layout|its own"),
    "mamba": ({}, "linear_attention|its own"),
}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED |= {"n_group": 1, "topk_group": 1}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
OTHERS = {  # which only the `hf` sampler's tests and benchmarks/families.py try
    "gemma3n_text": GEMMA4 | {"laurel_rank": 4},
    "olmo3": WINDOWS,
    "olmo_hybrid": DELTA_RULE,
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "glm4_moe": {**ROUTED, "head_dim": 8},
    "deepseek_v3": {
        **ROUTED,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"], 16),
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
    },
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "falcon_mamba": {},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 64},
    "granitemoehybrid": {
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 16,
    },
    "nemotron_h": {
        **ROUTED,
        **dict.fromkeys(["mamba_num_heads", "mamba_head_dim", "ssm_state_size", "chunk_size"], 8),
        "moe_shared_expert_intermediate_size": 16,
        "num_hidden_layers": 4,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 8},
    "minimax": {"num_local_experts": 4, "block_size": 8},
}
EXTRAS = OTHERS | {family: extras for family, (extras, _) in NOT_SERVED.items()} | SERVED


def random_lm(family="llama", **changes):
    defaults = AutoConfig.for_model(family)
    known = vars(defaults)  # Gemma 4 refuses to name one head size for all its layers
    shape = {key: value for key, value in SHAPE.items() if key in known or hasattr(defaults, key)}
    if family == "falcon":
        del shape["head_dim"]
    config = AutoConfig.for_model(family, **shape | EXTRAS.get(family, {}) | changes)
    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in lm.named_parameters():
        if name.endswith("A_log"):  # as it is drawn, a state is forgotten within a token or two
            parameter.data -= 6
        elif name.endswith(("sinks", "conv.bias")):
            parameter.data.normal_()
    return lm


def large_bias_lm(query, key):
    """Like Qwen2.5's, its first layer has large biases on the slowest rotary pairs."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    shape = {
        "hidden_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
    }
    lm = random_lm(**shape, attention_bias=True, initializer_range=0.05, rope_parameters=rope)
    first = lm.model.layers[0].self_attn
    for layer, size in [(first.q_proj, query), (first.k_proj, key)]:
        heads = layer.bias.data.view(-1, 128)
        heads[:, [62, 63, 126, 127]] = size * (1 + 0.1 * torch.randn(len(heads), 4))
    return lm


@torch.no_grad()
def logprob_gap(sampler, prompt_length=30):
    """Between the sampler and its policy, as the trainer runs it."""
    prompts = [random_ids(seed, prompt_length - 3 * seed) for seed in range(5)]
    groups = sampler.sample(prompts, range(5), samples=5, temperature=1.0)
    pairs = [(p, reply.ids) for p, group in zip(prompts, groups, strict=True) for reply in group]
    found = torch.tensor([x for group in groups for reply in group for x in reply.logprobs])
    return (found - sampler.policy(pairs)[0].cpu()).abs().mean().item()


def shared_policy(family="llama", **changes):
    policy = Policy(random_lm(family, **changes))
    policy.use("sdpa")
    return policy


def save_lm(lm, folder):
    lm.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def byte_tokenizer(chat_template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)


def word_tokenizer(words, chat_template=None):
    """Any other word is a question mark to it."""
    vocabulary = {word: index for index, word in enumerate(["<end>", "?", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=chat_template
    )


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8", newline="")
    return path


def random_ids(seed, length):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def uneven_pairs():
    """Prompts that begin alike, repeated and nested replies, and a reply of one token."""
    opening = random_ids(0, 4)
    prompts = [opening + random_ids(1, 7), opening + random_ids(2, 2), random_ids(3, 1), opening]
    long = random_ids(4, 9)
    replies = [long, random_ids(5, 1), long[:4], long, long[:2] + random_ids(6, 3)]
    return [(prompt, reply) for prompt in prompts for reply in replies]


def stock_distributions(lm, prompt, reply, temperature=1.0):
    """The oracle: one sequence, alone, through the model's own forward."""
    ids = torch.tensor([prompt + reply], device=lm.device)
    logits = lm(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=-1)


def stock_logprobs(lm, pairs, temperature=1.0):
    return torch.cat(
        [stock_distributions(lm, p, r, temperature)[range(len(r)), r] for p, r in pairs]
    )


def flat_gradient(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


class LiveTensors(TorchDispatchMode):
    """The most bytes that the tensors made in this mode take at any one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.count(func(*args, **kwargs or {}))

    def count(self, result):
        if isinstance(result, torch.Tensor):
            storage = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self.storages[storage.cdata] = storage, result.untyped_storage().nbytes()
            self.storages = {k: v for k, v in self.storages.items() if not v[0].expired()}
            self.peak = max(self.peak, sum(size for _, size in self.storages.values()))
        return result


@contextmanager
def counted(owner, name):
    """A list that gets an entry for each call of `owner.name`."""
    calls, work = [], getattr(owner, name)

    def counting(*args, **kwargs):
        calls.append(None)
        return work(*args, **kwargs)

    with mock.patch.object(owner, name, counting):
        yield calls


def assert_close_in_norm(found, expected, tolerance=1e-5):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


def run_training(*args):
    """Without the plot, which takes longer than a short run. The command's own test has it."""
    with mock.patch("harness.log.Log.plot"):
        return train.train(args).folder


def evaluated(*args):
    evaluate.main(cli.load_config(identity.with_moved_inputs(cli.evaluation_arguments(args))))


def steady_adam():
    """For runs whose weights are compared to rounding.

    Adam's first step is lr * g / (|g| + eps). At the usual eps of 1e-8, a gradient that happens to
    be as small as its own rounding error decides a whole step, and which one does varies with the
    processor. A larger eps keeps the step linear there, and leaves out no weight.
    """
    return mock.patch("update.make_optimizer", partial(distributed.make_optimizer, eps=1e-5))


def prepared(config):
    """The actor and the learner."""
    folder = Path(config.out)
    folder.mkdir(exist_ok=True)
    session = startup.Session(CPU, folder, None, Clock(), Stops(Clock()))
    inputs = startup.load_inputs(config, session, startup.Passed(), for_training=True)
    learner = startup.load_learner(inputs)
    actor = startup.load_actor(inputs, learner.policy)
    startup.resume(inputs, learner, actor)
    return actor, learner


def actor_for(config, sampler):
    graders, chat = load_graders(config, None), chat_for(config, sampler.tokenizer)
    return Actor(config, None, sampler, graders, chat, Clock(), Stops(Clock()))


def prompt_for(config, tokenizer, row):
    return data.build_prompt(Chat(config, tokenizer), row)


def context_for(replies):
    """As for a model without a chat template, and with a token for each word."""
    texts, asked = [reply for reply, _ in replies], [messages_of(row) for _, row in replies]
    ids = [list(range(len(text.split()))) for text in texts]
    return Context(texts, asked, list(map(words_of, asked)), ids)


def messages_of(row):
    prompt = row.get("prompt") or row.get("question", "")
    return prompt if isinstance(prompt, list) else [user(prompt)]


def grade_all(replies, config):
    """As a run with these `reward` settings does."""
    context = context_for(replies)
    return load_graders(Config(reward=config), None, Trial(replies, context)).grade(
        replies, context
    )


def momenta(run, step=1):
    """Of each network. After the first step, they are linear in that step's gradients."""
    state = {}
    for path in run.glob(f"checkpoints/step-{step}/*.safetensors"):
        for key, rows in load_file(path).items():
            name, _, first = key.rpartition("@")
            if name.endswith("/exp_avg"):
                assert (name, int(first)) not in state  # no two ranks write the same rows
                state[name, int(first)] = rows.flatten()
    roles = sorted({name.partition("/")[0] for name, _ in state})
    return [torch.cat([state[k] for k in sorted(state) if k[0].startswith(role)]) for role in roles]


def assert_same_gradients(found, expected, tolerance=2e-5):
    pairs = list(zip(momenta(found), momenta(expected), strict=True))
    assert pairs
    for ours, theirs in pairs:
        assert_close_in_norm(ours, theirs, tolerance)


def assert_same_run(found, expected):
    """But for rounding."""
    assert metrics_of(found) == [pytest.approx(m, rel=1e-3, abs=1e-5) for m in metrics_of(expected)]
    for name in ("samples.jsonl", "eval/step-3.jsonl"):
        assert read_jsonl(found / name) == read_jsonl(expected / name)


def assert_identical(found, expected, renamed=None):
    """`renamed` maps the names of the first run's sources to the second's."""
    assert torch.equal(weights_of(found / "final"), weights_of(expected / "final"))
    assert metrics_of(found) == metrics_of(expected)  # the KL too: the reference is the first model
    samples = read_jsonl(found / "samples.jsonl")
    for line in samples:
        if line.get("source") in (renamed or {}):
            line["source"] = renamed[line["source"]]
    assert samples == read_jsonl(expected / "samples.jsonl")
    assert names(found / "eval") == names(expected / "eval")


def copy_project(folder, *extras):
    """Its source and recipes, and any other folders or files that are named."""
    folder.mkdir(exist_ok=True)
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("configs", *PACKAGES, *extras))]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != LOCK)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def metrics_of(run):
    """Without the times and the sampler's passes, which tell how the work was laid out."""
    records, effort = read_jsonl(run / "metrics.jsonl"), ("time/", "rollout/")
    return [{k: v for k, v in record.items() if not k.startswith(effort)} for record in records]


def weights_of(folder):
    weights = load_file(Path(folder) / "model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


SEARCHED = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = {"PYTHONPATH": SEARCHED, "PYTHONIOENCODING": "utf-8"}
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def command(*args, cwd=ROOT, timeout=600, **variables):
    return subprocess.run(
        list(map(str, args)),
        cwd=cwd,
        env=os.environ | ENVIRONMENT | variables,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )


def python(*args, **options):
    return command(sys.executable, *args, **options)


def torchrun(ranks, *args):
    if sys.platform == "win32":
        return python("ranks.py", ranks, *args)
    return python(*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", *args)


def started(*args, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def nodes(count, *args, ranks_each=1):
    """Launchers that meet over loopback. NCCL is told that they are hosts, so can share a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*TORCHRUN, f"--nnodes={count}", f"--nproc-per-node={ranks_each}"]
    flags += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        started(*flags, f"--node-rank={n}", *args, NCCL_HOSTID=f"node-{n}", NCCL_SOCKET_IFNAME="lo")
        for n in range(count)
    ]


def outputs_of(launchers):
    """Of those that all succeed."""
    try:
        outputs = [launcher.communicate(timeout=300)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    assert not any(launcher.returncode for launcher in launchers), "\n".join(outputs)
    return outputs


def is_running(marker):
    """Whether any process has `marker` in its command line. For Linux."""

    def command_line(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    return any(marker.encode() in command_line(path) for path in Path("/proc").glob("*/cmdline"))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
