"""PPO's critic: a language model's body with a scalar head, on the policy's attention paths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import pretrained
from config import require
from model import Network, Pair
from pretrained import Source


class Critic(Network):
    def __init__(self, body: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(body, dtype)
        with torch.no_grad():
            width = self.reply_states([([0], [0])]).shape[-1]
        # Zeros, not random numbers: every rank gets the same head, and the first values are 0.
        self.weight = nn.Parameter(torch.zeros(width, device=self.device))
        self.bias = nn.Parameter(torch.zeros(1, device=self.device))

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """The value just before each reply token, reply after reply."""
        return self.reply_states(pairs).float() @ self.weight.float() + self.bias

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        return self.lm(input_ids=ids, use_cache=False, **inputs).last_hidden_state


def load_critic(source: Source, device: torch.device, dtype: torch.dtype) -> Critic:
    """From a causal LM, with a new head, or from a reward model, with that model's head."""
    if not pretrained.is_classifier(source):
        lm = pretrained.load_weights(AutoModelForCausalLM, source)
        return Critic(lm.base_model.to(device), dtype)
    classifier = pretrained.load_weights(AutoModelForSequenceClassification, source)
    head: Any = getattr(classifier, "score", None)  # what transformers' causal classifiers call it
    require(
        isinstance(head, nn.Linear) and head.out_features == 1,
        f"{source.key}: a critic can start only from a causal classifier with one output, and "
        f"{source.path} is not one",
    )
    critic = Critic(classifier.base_model.to(device), dtype)
    with torch.no_grad():
        critic.weight.copy_(head.weight[0])
        if head.bias is not None:
            critic.bias.copy_(head.bias)
    return critic
