# GRPO on GSM8K (Cobbe et al. 2021, arXiv 2110.14168), evaluated on its test set.
# The data comes through the optional `datasets`; or set data.train and data.eval to files.
# It needs a GPU, and has not been run at this size.
steps: 230  # two epochs
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  task: math
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test
rollout:
  prompts: 64
  max_tokens: 512
  stop: []
