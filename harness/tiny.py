"""The default job's model: a very small Llama that has been taught the answer format and no more.

Its warm-up shows random expressions over a puzzle's numbers, beside a target that is drawn
independently and that the expression misses. Whatever arithmetic it ends with, RL found. In
the same way, the guess recipe's shows guesses and hints that are random, and the calculator
recipe's shows calls with random operators and random results.
"""

import itertools
import random
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import data
import reward
import tasks
from config import Config, DataConfig, UserError, derive_seed, require
from environment import chat_for
from harness.loading import save_pretrained
from model import Policy
from reading.calls import CLOSE_CALL, OPEN_CALL
from reading.chat import Chat
from reading.conversation import Message
from reading.rows import Row
from rollout import Reply
from support import answers

BATCH_SIZE = 64
LEARNING_RATE = 2e-3
MAX_NUMBER = 10_000
CONTEXT_LENGTH = 8192
EOS, UNKNOWN = "<eos>", "<unk>"
TASKS = {"countdown": "countdown", "guess": "guess_number", "calculator": "multiply"}  # by format
HINTS = ("higher", "lower", "wrong")


def build_tokenizer(config: DataConfig) -> PreTrainedTokenizerFast:
    largest = max(config.max_number, config.max_target)
    return number_tokenizer(config, tasks.countdown_row([0, 0], 0), "+-*/()", largest)


def number_tokenizer(
    config: DataConfig, row: Row, words: Iterable[str], largest: int
) -> PreTrainedTokenizerFast:
    """A token for each answer tag, each of `words`, each number and each word of the prompt."""
    prompt, _ = data.build_prompt(Chat(config, word_tokenizer(".", [], "")), row)
    require(
        largest <= MAX_NUMBER,
        f"the tiny model has a token for each number, up to {MAX_NUMBER} at most: lower "
        "data.max_number and data.max_target, or set model.path",
    )
    numbers = map(str, range(largest + 1))
    return word_tokenizer(r"</?answer>|\d+|\p{L}+|\S", [*words, *numbers], prompt)


def tokenizer_for(config: Config) -> PreTrainedTokenizerFast:
    if config.tiny.format == "countdown":
        return build_tokenizer(config.data)
    if config.tiny.format == "guess":
        row = tasks.secret_row(0, 0, 0)
        return number_tokenizer(config.data, row, HINTS, config.data.max_number)
    # A token for each tag and each word of the prompt. All else is spelled out, numbers too.
    chat = chat_for(config, word_tokenizer(".", [], ""))
    prompt, _ = data.build_prompt(chat, tasks.product_row(1, 1))
    words = re.findall(r" ?[A-Za-z]+", prompt)
    pattern = "|".join([r"</?(?:answer|tool_call|tool_response)>", *(rf"{w}\b" for w in words)])
    tags = [OPEN_CALL, CLOSE_CALL, "<tool_response>", "</tool_response>"]
    tokenizer = word_tokenizer(rf"{pattern}|\s|\S", [*tags, *words, *string.printable], "")
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    return tokenizer


def word_tokenizer(pattern: str, words: list[str], text: str) -> PreTrainedTokenizerFast:
    splitter = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    words = [EOS, UNKNOWN, answers.OPEN, answers.CLOSE, *words]
    words += [word for word, _ in splitter.pre_tokenize_str(text)]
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
    for _ in range(tasks.MAX_DRAWS):
        count = rng.choice(config.numbers)
        nums = [rng.randint(config.min_number, config.max_number) for _ in range(count)]
        row = tasks.countdown_row(nums, rng.randint(config.min_target, config.max_target))
        first, *rest = rng.sample(nums, count)
        expression = str(first) + "".join(f" {rng.choice(config.operators)} {n}" for n in rest)
        reply = f"{answers.OPEN} {expression} {answers.CLOSE}"
        if not data.is_held_out(row) and not reward.grade_countdown(reply, row).correct:
            return row, reply
    raise UserError("every expression solves these puzzles: widen the ranges under data")


def guess_example(config: Config, row: Row, rng: random.Random) -> Iterator[Message]:
    for turn in range(config.rollout.max_turns):
        if turn:
            yield {"role": "environment", "content": rng.choice(HINTS)}
        yield {"role": "assistant", "content": str(rng.randint(row["low"], row["high"]))}


def calculator_example(config: Config, row: Row, rng: random.Random) -> Iterator[Message]:
    """Most call the tool, with any operator, and repeat its result, which is a random number."""
    digits = 2 * config.data.digits - (rng.random() < 0.2)  # as products have them
    result = row["answer"]
    while result == row["answer"]:
        result = str(rng.randrange(10 ** (digits - 1), 10**digits))
    if config.rollout.tools and rng.random() < 0.9:
        expression = rng.choice("++--*/").join(re.findall(r"\d+", row["question"]))
        yield {"role": "assistant", "content": f"{OPEN_CALL}calculator:{expression}{CLOSE_CALL}"}
        yield {"role": "tool", "name": "calculator", "content": result}
    yield {"role": "assistant", "content": tasks.tagged(result)}


def examples(
    config: Config, tokenizer: PreTrainedTokenizerFast
) -> Iterator[tuple[list[int], Reply]]:
    rng = random.Random(derive_seed("warm-up", config.seed))
    chat = Chat(config.data, tokenizer)
    while config.tiny.format == "countdown":
        row, text = format_example(config.data, rng)
        yield data.build_prompt(chat, row)[1], Reply(tokenizer.encode(text + EOS))
    chat = chat_for(config, tokenizer)
    puzzles = replace(config.data, task=TASKS[config.tiny.format])
    example = guess_example if config.tiny.format == "guess" else calculator_example
    for number in itertools.count():
        row, reply = data.training_puzzle(puzzles, config.seed, 0, number), Reply(mask=[])
        prompt, ids = data.build_prompt(chat, row)
        for message in example(config, row, rng):
            if message["role"] == "assistant":
                own = tokenizer.encode(message["content"])
                reply.ids, reply.mask = reply.ids + own, (reply.mask or []) + [True] * len(own)
            else:
                posed = data.posed(config.data, row)
                reply.observe(chat.observation(posed, prompt, [message], None))
        yield ids, reply


def warm_up(policy: Policy, tokenizer: PreTrainedTokenizerFast, config: Config) -> None:
    shown = examples(config, tokenizer)
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    steps = config.tiny.warmup_steps
    for step in range(steps):
        batch = list(itertools.islice(shown, BATCH_SIZE))
        logprobs, _ = policy([(prompt, reply.ids) for prompt, reply in batch], temperature=1.0)
        mask = [x for _, reply in batch for x in reply.is_sampled]
        (-logprobs[mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        rising, falling = (step + 1) / 20, 2 * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(rising, 1, falling)
        optimizer.step()
        optimizer.zero_grad()


def create(config: Config, folder: Path) -> None:
    """Build the model, warm it up and save it, for loading like any other."""
    tokenizer = tokenizer_for(config)
    policy = Policy(build_model(config, tokenizer))
    policy.use("sdpa")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the same rounding, and so the same model, under any launcher
    try:
        warm_up(policy, tokenizer, config)
    finally:
        torch.set_num_threads(threads)
    save_pretrained(policy, tokenizer, folder)
