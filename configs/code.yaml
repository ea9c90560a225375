# GRPO on programming problems with tests. Programs run under bubblewrap: see docs/tasks.md.
#   torchrun train.py code data.train=problems.parquet
# It needs a GPU, and has not been run at this size.
model:
  path: Qwen/Qwen2.5-Coder-1.5B-Instruct
data:
  task: code
  max_prompt_tokens: 2048
rollout:
  stop: []
