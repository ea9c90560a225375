# Dr. GRPO's recipe (Liu et al. 2025, arXiv 2503.20783): Qwen2.5-Math-1.5B on MATH, with greedy
# evaluation on MATH-500. It needs GPUs, and has not been run at this size.
# The data comes through the optional `datasets`; or set data.train and data.eval to files.
#
# Departures: the paper keeps MATH's levels 3 to 5, where this takes the whole training set; the
# prompt is the built-in one; and so is the grader.
model:
  path: Qwen/Qwen2.5-Math-1.5B
data:
  task: math
  train: DigitalLearningGmbH/MATH-lighteval@train
  eval: HuggingFaceH4/MATH-500@test
rollout:
  prompts: 128
  samples: 8
  max_tokens: 3000
  stop: []
algo:  # as in algo/dr_grpo
  advantage: centered
  average: constant
  minibatches: 8
optim:
  lr: 1e-6
  betas: [0.9, 0.95]
