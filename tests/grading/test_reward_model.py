"""Texts that share a pass get the scores that the stock classifier gives each one alone."""

import warnings

import pytest
import torch
from helpers import EOS, NOT_SERVED, SERVED, SHAPE, TOKENIZER, VOCAB, random_ids
from transformers import AutoConfig, AutoModelForSequenceClassification

from grading import reward_model
from grading.reward_model import DECODERS, ENCODERS, RewardModel

TEXTS = [random_ids(seed, length) for seed, length in enumerate([3, 30, 1, 12, 12, 7, 21])]
TEXTS += [[5, 6, EOS], [5, EOS, 6, 7], [EOS, 5, EOS, EOS], [EOS], [5, 0], [2, 1]]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
EXTRAS = {
    "deberta-v2": {"conv_kernel_size": 3, "relative_attention": True, "pos_att_type": ["c2p"]},
    "modernbert": {"classifier_pooling": "mean", "local_attention": 4},
    "opt": {"word_embed_proj_dim": 32, "ffn_dim": 48},
    "xlnet": {"d_head": 8, "d_inner": 48},
    "convbert": {"embedding_size": 32},
    **{family: extras for family, (extras, _) in NOT_SERVED.items()},
    **SERVED,
}


def classifier_of(family, pad=None, **changes):
    defaults = AutoConfig.for_model(family)
    shape = {key: value for key, value in SHAPE.items() if hasattr(defaults, key)}
    settings = shape | EXTRAS.get(family, {}) | {"pad_token_id": pad} | changes
    config = AutoConfig.for_model(family, num_labels=1, **settings)
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    for parameter in classifier.parameters():  # a pad's embedding begins as zeros, as biases do
        parameter.data += 0.1 * torch.randn_like(parameter)
    return classifier


def scorer(classifier):
    """It takes ids in the place of a reply."""
    judge = RewardModel(classifier, TOKENIZER, torch.float32, None)
    judge.encode = lambda _, ids: ids
    return lambda texts: judge.score([("", ids) for ids in texts])


def passes_for_equal_scores(classifier, calls=(TEXTS,)):
    """The shape of each pass."""
    alone = [[classifier(torch.tensor([ids])).logits.item() for ids in texts] for texts in calls]
    shapes, score = [], scorer(classifier)
    classifier.register_forward_pre_hook(
        lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True
    )
    for texts, expected in zip(calls, alone, strict=True):
        assert score(texts) == pytest.approx(expected, abs=2e-5)
    return shapes


@pytest.mark.parametrize("pad", [None, 0, EOS])
@pytest.mark.parametrize("family", sorted(DECODERS))
def test_a_decoder_scores_all_lengths_in_one_pass(family, pad):
    assert len(passes_for_equal_scores(classifier_of(family, pad))) == 1


@pytest.mark.parametrize("pad", [0, EOS])
@pytest.mark.parametrize("family", sorted(ENCODERS))
def test_so_does_an_encoder(family, pad):
    assert len(passes_for_equal_scores(classifier_of(family, pad))) == 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_so_does_a_decoder_that_looks_ahead(family, changes):
    assert len(passes_for_equal_scores(classifier_of(family, **changes))) == 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("xlnet", {"pad": 0}),
        ("fnet", {"pad": 0}),
        ("convbert", {"pad": 0}),
        ("bloom", {}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
        ("gpt2", {"pad": VOCAB}),  # which has no embedding
    ],
)
def test_any_other_model_batches_only_equal_lengths(family, changes):
    shapes = passes_for_equal_scores(classifier_of(family, **changes))
    assert [width for _, width in shapes] == sorted(set(map(len, TEXTS)), reverse=True)


def test_a_model_with_its_own_code_is_not_padded():
    classifier = classifier_of("llama")
    classifier.__class__ = type("Own", (type(classifier),), {"__module__": "transformers_modules"})
    assert not reward_model.can_be_padded(classifier)


def test_a_pad_that_was_chosen_for_some_texts_may_end_later_ones():
    every_id = [[5, token] for token in range(VOCAB)]
    calls = [[[5], [5, 6]], [[5, 0], [5, 6, 7]], [*every_id, [5]], []]
    assert passes_for_equal_scores(classifier_of("llama"), calls) == [
        (2, 2),
        (2, 3),
        (VOCAB, 2),
        (1, 1),
    ]


def test_padding_counts_towards_the_budget(monkeypatch):
    monkeypatch.setattr(reward_model, "REWARD_BATCH_TOKENS", 25)
    shapes = passes_for_equal_scores(classifier_of("llama"))
    assert shapes == [(1, 30), (1, 21), (2, 12), (3, 7), (6, 3)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU is waited for")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_decoder_without_windows_waits_for_the_gpu_once(family, monkeypatch):
    monkeypatch.setattr(reward_model, "REWARD_BATCH_TOKENS", 25)
    score = scorer(classifier_of(family, use_cache=False).cuda())
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(1)
        try:
            score(TEXTS)
        finally:
            torch.cuda.set_sync_debug_mode(0)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
