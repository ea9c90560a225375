# A pretrained base model on easy countdown, in 15 to 20 minutes on 2 CPU cores.
# The objective is that of tiny.yaml. The worked example is not a held-out puzzle.
steps: 140
model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  numbers: [3]
  max_number: 9
  min_target: 1
  max_target: 27
  operators: "+-"
  prompt: |
    Make the target from the numbers. Use each number exactly once, with + - * / and parentheses only. The last answer counts.

    Numbers: 7, 6, 4. Target: 9.
    <answer>7+6-4</answer>

    Numbers: {numbers}. Target: {target}.
rollout:
  prompts: 8
  samples: 8
  max_tokens: 12
reward:
  format: 0  # the example is enough to teach it
algo:
  advantage: maxrl
  average: token
optim:
  lr: 3e-5
  betas: [0.9, 0.95]
eval:
  every: 20
  size: 117  # all that are held out of so few puzzles
log:
  show_every: 10
