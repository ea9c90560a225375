# GRPO on a file of your own, with a built-in grader or with yours.
#   torchrun train.py custom data.train=mine.csv reward.function=mine.py:grade
# `python data.py mine.csv reward.function=mine.py:grade` shows how the rows are parsed.
# The default model needs a GPU. On a CPU, add
#   model.path=HuggingFaceTB/SmolLM2-135M-Instruct rollout.prompts=4 rollout.max_tokens=64.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  transfer: false  # a forgotten data.train is an error
rollout:
  max_tokens: 512
  stop: []
