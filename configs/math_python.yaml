# MATH with a Python interpreter, which the model calls in its chat template's own format.
# It needs GPUs and bubblewrap, and has NOT been run: its settings are a starting point, untuned.
# The data comes through the optional `datasets`; or set data.train and data.eval to files.
model:
  path: Qwen/Qwen2.5-3B-Instruct
data:
  task: math
  train: DigitalLearningGmbH/MATH-lighteval@train
  eval: HuggingFaceH4/MATH-500@test
  prompt: |-
    {question}

    Work through the problem, and run Python where that helps. Write the final answer in \boxed{}.
rollout:
  tools: [python]
  max_turns: 5
  prompts: 128
  samples: 8
  max_tokens: 3000
  stop: []
algo:  # as in math.yaml
  advantage: centered
  average: constant
  minibatches: 8
optim:
  lr: 1e-6
  betas: [0.9, 0.95]
