"""reward.model: a sequence classifier whose score is the reward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grading.conventions import Context, Replies
from reading.conversation import words_of
from reward import Score
from support.console import say
from support.precision import extend_autocast

REWARD_BATCH_TOKENS = 4096
# Padding on the right changes no score of these kinds, and each is tested for it. Others may pool
# the last position (XLNet), mix in the padding (FNet, ConvBERT) or go by the batch's width.
DECODERS = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3"}
DECODERS |= {"olmo2", "smollm3", "gpt2", "gpt_neox", "opt"}
ENCODERS = {"bert", "roberta", "xlm-roberta", "distilbert", "electra", "deberta-v2", "modernbert"}


def can_be_padded(model: Any) -> bool:
    is_stock = type(model).__module__.startswith("transformers.models.")
    # LongRoPE chooses its frequencies by the longest text of a batch.
    is_longrope = "longrope" in str(getattr(model.config, "rope_parameters", None))
    return is_stock and model.config.model_type in DECODERS | ENCODERS and not is_longrope


def needs_mask(model: Any) -> bool:
    """Causal attention never sees what is on its right. With a mask it is slower, and waits."""
    config = model.config
    looks_ahead = getattr(config, "use_bidirectional_attention", False)
    is_causal = config.model_type in DECODERS and getattr(config, "is_causal", True)
    return not (can_be_padded(model) and is_causal and not looks_ahead)


def batches_of(texts: list[list[int]], may_pad: bool) -> list[list[int]]:
    """Indices, the longest text first. One that is over the budget is a batch by itself."""
    batches: list[list[int]] = []
    width = room = 0
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        if room < 1 or not (may_pad or len(texts[index]) == width):
            batches.append([])
            width = len(texts[index])
            room = REWARD_BATCH_TOKENS // width
        batches[-1].append(index)
        room -= 1
    return batches


class RewardModel:
    """A sequence classifier. It reads text, not ids, so its tokenizer need not be the policy's."""

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype, context: int | None) -> None:
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        extend_autocast(self.model)
        self.dtype = dtype
        self.config = self.model.config.get_text_config()
        self.own_pad = self.config.pad_token_id
        limits = [context, self.tokenizer.model_max_length, 2**31]
        self.limit = min(limit for limit in limits if limit)
        self.tokenizer.truncation_side = "left"  # the answer is at the end
        self.warned_of_length = False

    def encode(self, question: str, reply: str) -> list[int]:
        text, chat = f"{question}\n{reply}", bool(self.tokenizer.chat_template)
        if chat:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            text = self.tokenizer.apply_chat_template(turns, tokenize=False)
        ids = self.tokenizer.encode(
            text, add_special_tokens=not chat, truncation=True, max_length=self.limit
        )
        if len(ids) == self.limit and not self.warned_of_length:
            self.warned_of_length = True
            say(f"warning: reward.model reads only the last {self.limit} tokens of a longer text")
        return ids

    def pad_for(self, texts: list[list[int]]) -> int:
        """A decoder scores the last token that is not its pad, so one in no text changes nothing.

        -1 if these texts cannot be padded.
        """
        vocabulary = range(self.config.vocab_size if can_be_padded(self.model) else 0)
        if self.own_pad not in (None, -1):
            return self.own_pad if self.own_pad in vocabulary else -1
        used = set().union(*texts)
        pad = next((token for token in vocabulary if token not in used), -1)
        self.config.pad_token_id = pad  # transformers batches only with one
        return pad

    def logits_of(self, texts: list[list[int]], pad: int) -> Tensor:
        width, device = len(texts[0]), self.model.device

        def padded(rows: list[list[int]], filler: int) -> Tensor:
            rows = [row + [filler] * (width - len(row)) for row in rows]
            # A copy from memory that is not pinned would wait for the pass before.
            pinned = torch.tensor(rows, pin_memory=device.type == "cuda")
            return pinned.to(device, non_blocking=True)

        # Without a cache, transformers waits once a pass. To make a window's, it waits each layer.
        options: dict[str, Any] = {"use_cache": not getattr(self.config, "sliding_window", None)}
        if needs_mask(self.model):
            options = {"attention_mask": padded([[1] * len(ids) for ids in texts], 0)}
        with torch.autocast(device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            return self.model(input_ids=padded(texts, pad), **options).logits.float()

    def grade(self, replies: Replies, context: Context) -> list[Score]:
        """As a term of the reward."""
        pairs = zip(context.conversations, replies, strict=True)
        values = self.score([(words_of(asked), reply) for asked, (reply, _) in pairs])
        return [Score(value, correct=None, formatted=None) for value in values]

    @torch.no_grad()
    def score(self, exchanges: Sequence[tuple[str, str]]) -> list[float]:
        """For each question and reply, the one logit, or the log-odds of the second label."""
        texts = [self.encode(question, reply) for question, reply in exchanges]
        if not texts:
            return []
        pad = self.pad_for(texts)
        batches = batches_of(texts, may_pad=pad >= 0)
        passes = [self.logits_of([texts[index] for index in batch], pad) for batch in batches]
        logits = torch.cat(passes).cpu()  # (texts, labels)
        scores = torch.zeros(len(texts))
        order = [index for batch in batches for index in batch]
        scores[order] = logits[:, 0] if logits.shape[1] == 1 else logits.diff()[:, 0]
        return scores.tolist()
