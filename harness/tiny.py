"""The default job's model: a very small Llama that has been taught the answer format and no more.

Its warm-up shows random expressions over a puzzle's numbers, beside a target that is drawn
independently and that the expression misses. Whatever arithmetic it ends with, RL found.
"""

import random
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import data
import reward
from config import Config, DataConfig, UserError, derive_seed, require
from model import Policy, save_pretrained
from support import answers
from support.rows import Row

BATCH_SIZE = 64
LEARNING_RATE = 2e-3
MAX_NUMBER = 10_000
CONTEXT_LENGTH = 8192
EOS, UNKNOWN = "<eos>", "<unk>"


def build_tokenizer(config: DataConfig) -> PreTrainedTokenizerFast:
    """A token for each number, operator and answer tag, and for each word of the prompt."""
    largest = max(config.max_number, config.max_target)
    require(
        largest <= MAX_NUMBER,
        f"the tiny model has a token for each number, up to {MAX_NUMBER} at most: lower "
        "data.max_number and data.max_target, or set model.path",
    )
    splitter = pre_tokenizers.Split(Regex(r"</?answer>|\d+|\p{L}+|\S"), "removed", invert=True)
    prompt = data.plain_text(config, data.countdown_row([0, 0], 0))
    words = [EOS, UNKNOWN, answers.OPEN, answers.CLOSE, *"+-*/()", *map(str, range(largest + 1))]
    words += [word for word, _ in splitter.pre_tokenize_str(prompt)]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    backend.pre_tokenizer = splitter
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, pad_token=EOS, unk_token=UNKNOWN
    )


def build_model(config: Config, tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    # Not Qwen2: beside its config, AutoTokenizer swaps a saved tokenizer for Qwen's own.
    shape = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=config.tiny.width,
        intermediate_size=2 * config.tiny.width,
        num_hidden_layers=config.tiny.layers,
        num_attention_heads=config.tiny.heads,
        max_position_embeddings=CONTEXT_LENGTH,
        initializer_range=0.05,  # at the usual 0.02, so narrow a model is slow to learn to copy
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed("tiny model", config.seed))
        return LlamaForCausalLM(shape)


def format_example(config: DataConfig, rng: random.Random) -> tuple[Row, str]:
    """A row and a well-formed reply that does not solve it."""
    for _ in range(data.MAX_DRAWS):
        count = rng.choice(config.numbers)
        nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
        row = data.countdown_row(nums, rng.randint(config.min_target, config.max_target))
        first, *rest = rng.sample(nums, count)
        expression = str(first) + "".join(f" {rng.choice(config.operators)} {n}" for n in rest)
        reply = f"{answers.OPEN} {expression} {answers.CLOSE}"
        if not data.is_held_out(row) and not reward.grade_countdown(reply, row).correct:
            return row, reply
    raise UserError("every expression solves these puzzles: widen the ranges under data")


def warm_up(policy: Policy, tokenizer: PreTrainedTokenizerFast, config: Config) -> None:
    rng = random.Random(derive_seed("warm-up", config.seed))
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    steps = config.tiny.warmup_steps
    for step in range(steps):
        pairs = []
        for _ in range(BATCH_SIZE):
            row, reply = format_example(config.data, rng)
            _, prompt = data.build_prompt(config.data, tokenizer, row)
            pairs.append((prompt, tokenizer.encode(reply + EOS)))
        logprobs, _ = policy(pairs, temperature=1.0)
        (-logprobs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        rising, falling = (step + 1) / 20, 2 * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(rising, 1, falling)
        optimizer.step()
        optimizer.zero_grad()


def create(config: Config, folder: Path) -> None:
    """Build the model, warm it up and save it, for loading like any other."""
    tokenizer = build_tokenizer(config.data)
    policy = Policy(build_model(config, tokenizer))
    policy.use("sdpa")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the same rounding, and so the same model, under any launcher
    try:
        warm_up(policy, tokenizer, config)
    finally:
        torch.set_num_threads(threads)
    save_pretrained(policy, tokenizer, folder)
