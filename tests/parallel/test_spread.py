import peft
import pytest
import torch
from helpers import random_lm, save_lm, torchrun, weights_of
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightConverter

from parallel import spread


@pytest.mark.slow
def test_three_ranks_load_compare_and_save_a_model_of_which_none_has_the_whole(tmp_path):
    models = {
        "tied": random_lm("qwen3", tie_word_embeddings=True).bfloat16(),
        "experts": random_lm("qwen3_moe", num_experts=6),
        "few-experts": random_lm("qwen3_moe"),  # the last rank has none
        "transposed": random_lm("gpt2"),
        "not-served": random_lm("falcon"),  # a comparison fails in the middle of a pass
        "recurrent": random_lm("qwen3_5_text"),
    }
    for name, lm in models.items():
        save_lm(lm, tmp_path / "models" / name)
    base = save_lm(random_lm(), tmp_path / "base")
    settings = peft.LoraConfig(init_lora_weights=False)
    adapted = peft.get_peft_model(type(random_lm()).from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "models/adapter")
    shape = {"num_hidden_layers": 16, "hidden_size": 192, "intermediate_size": 960}
    save_lm(random_lm(**shape, initializer_range=0.02), tmp_path / "deep")

    result = torchrun(3, "tests/spread_worker.py", tmp_path)
    assert result.returncode == 0, result.stderr
    assert torch.equal(weights_of(tmp_path / "final"), weights_of(tmp_path / "deep"))


def test_weights_that_are_joined_from_several_in_the_files_are_not_read_by_rows(monkeypatch):
    lm = random_lm("qwen3_moe")
    assert spread.can_read_rows(lm)
    joined = WeightConverter(["a.weight", "b.weight"], "ab.weight", [Concatenate(dim=0)])
    rules = [*get_model_conversion_mapping(lm), joined]
    monkeypatch.setattr(spread, "get_model_conversion_mapping", lambda _: rules)
    assert not spread.can_read_rows(lm)
