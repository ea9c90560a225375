import re

import pytest

from config import UserError
from support import cli


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("rollout.sample=4", "Did you mean rollout.samples?"),
        ("lr=1e-5", "Did you mean critic.lr or optim.lr?"),
        ("model=gpt2", "Did you mean model.path"),
        ("zzz=1", "--help lists"),
        ("steps=many", "steps must be a whole number, not 'many'"),
        ("steps=2.5", "whole number"),
        ("steps=", "steps needs a value"),
        ("steps", "write steps=VALUE"),
        ("steps=0", "steps must be at least 1"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=-1", "at least 0"),
        ("optim.betas=[0.9]", "two numbers"),
        ("rollout.temperature=0", "above 0"),
        ("rollout.samples=1", "at least 2"),
        ("rollout.stop=[a", "no list"),
        ('rollout.stop=[""]', "empty"),
        ("reward.shuffle=maybe", "true or false"),
        ("model.attention=fast", "one of auto, flash, sdpa"),
        ("data.numbers=[3,9]", "at most 6"),
        ("data.numbers=[]", "at least one"),
        ("data.operators=+^", "from +-*/"),
        ("data.min_number=50", "above data.max_number"),
        ("data.prompt=Solve it", "{numbers} and {target}"),
        ("algo.minibatches=1000", "only 512 replies"),
        ("algo.critic_warmup=5", "needs algo.advantage=gae"),
        ("critic.path=gpt2", "needs algo.advantage=gae"),
        ("algo.gamma=0.9", "reinforce or gae"),
        ("algo.kl_stop=0.1", "several updates"),
        ("algo.kl_stop=0", "above 0"),
        ("algo.kl_target=0.1", "kl_coef above 0"),
        ("algo.overlong_buffer=0.2", "negative rewards"),
        ("tiny.heads=5", "multiple"),
        ("--steps=3", "key=value"),
        ("missing.yaml", "no config file or recipe named 'missing.yaml'"),
    ],
)
def test_bad_arguments_are_explained(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        cli.load_config([argument])
