"""reward.model: a sequence classifier whose score is the reward."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from support.console import say
from support.precision import extend_autocast

REWARD_BATCH_TOKENS = 4096


class RewardModel:
    """A sequence classifier. It reads text, not ids, so its tokenizer need not be the policy's."""

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype, context: int | None) -> None:
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        extend_autocast(self.model)
        self.dtype = dtype
        config = self.model.config.get_text_config()
        if config.pad_token_id is None:
            config.pad_token_id = -1  # nothing is padded, but transformers batches only with one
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

    @torch.no_grad()
    def score(self, exchanges: Sequence[tuple[str, str]]) -> list[float]:
        """For each question and reply, the one logit, or the log-odds of the second label."""
        texts = [self.encode(question, reply) for question, reply in exchanges]
        by_length = defaultdict(list)  # texts of one length need no padding
        for index, ids in enumerate(texts):
            by_length[len(ids)].append(index)
        scores, device = torch.zeros(len(texts)), self.model.device
        for length, indices in by_length.items():
            for batch in torch.tensor(indices).split(max(1, REWARD_BATCH_TOKENS // length)):
                inputs = torch.tensor([texts[index] for index in batch], device=device)
                with torch.autocast(device.type, torch.bfloat16, self.dtype == torch.bfloat16):
                    output = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs))
                logits = output.logits.float().cpu()  # (B, labels)
                scores[batch] = logits[:, 0] if logits.shape[1] == 1 else logits.diff()[:, 0]
        return scores.tolist()
