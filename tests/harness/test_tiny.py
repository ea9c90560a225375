import random
import re

import pytest
import torch
from helpers import CPU, SMALL_TINY, prompt_for, weights_of

import data
from config import UserError
from harness import tiny
from harness.loading import Source, load_policy, load_tokenizer
from reward import calculate, grade_countdown
from support import cli
from support.answers import final_answer


def test_the_warm_up_shows_the_format_and_nothing_about_the_target():
    config, rng = cli.load_config([]).data, random.Random(0)
    examples = [tiny.format_example(config, rng) for _ in range(3000)]
    for row, reply in examples:
        score = grade_countdown(reply, row)
        assert (score.formatted, score.correct) == (True, False)
        assert sorted(map(int, re.findall(r"\d+", reply))) == sorted(row["nums"])
        assert not data.is_held_out(row)
    values = [(row["target"], int(calculate(final_answer(reply)))) for row, reply in examples]
    assert torch.tensor(values).T.corrcoef()[0, 1].abs() < 0.06


@pytest.mark.parametrize("recipe", ["tiny", "countdown"])
def test_the_saved_tokenizer_knows_the_prompt_and_reloads_to_the_same_ids(recipe, tmp_path):
    shape = ["tiny.layers=1", "tiny.width=128", "tiny.heads=2", "tiny.warmup_steps=0"]
    config = cli.load_config([recipe, *shape])
    tiny.create(config, tmp_path)
    row, tokenizer = (
        data.training_puzzle(config.data, 0, 1, 0),
        load_tokenizer(Source(str(tmp_path))),
    )
    _, ids = prompt_for(config.data, tokenizer, row)
    assert ids == prompt_for(config.data, tiny.build_tokenizer(config.data), row)[1]
    assert tokenizer.unk_token_id not in ids
    built = load_policy(Source(str(tmp_path)), CPU, torch.float32).lm.config
    assert (built.num_hidden_layers, built.num_attention_heads, built.head_dim) == (1, 2, 64)


def test_the_model_follows_from_the_seed(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        config = cli.load_config([*SMALL_TINY, "tiny.warmup_steps=3", f"seed={seed}"])
        tiny.create(config, tmp_path / name)
    a, b, c = (weights_of(tmp_path / name) for name in "abc")
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


def test_a_vocabulary_of_all_numbers_has_a_limit():
    with pytest.raises(UserError, match="a token for each number"):
        tiny.build_tokenizer(cli.load_config(["data.max_target=1000000000"]).data)
