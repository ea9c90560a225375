# GRPO on TinyZero's puzzles with the built-in prompt: the starting point for a model of your own.
#   torchrun --nproc-per-node=8 train.py countdown model.path=NAME_OR_FOLDER
# All else is at the defaults in config.py. It needs a GPU, and has not been run at this size.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
