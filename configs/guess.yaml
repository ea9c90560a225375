# Turns, with no download, in minutes on a CPU: a tiny model learns to find a number from "higher"
# and "lower". Its warm-up shows random guesses and random hints, so RL has to find the search.
# The control is rollout.env=guess_blind, which says only "wrong".
steps: 1200
tiny:
  format: guess
  warmup_steps: 100
data:
  task: guess_number
  max_number: 30
  prompt: "{question}"
rollout:
  env: guess
  max_turns: 6
  prompts: 32
  samples: 8
  max_tokens: 12
  stop: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]  # each number is one token, and so a whole turn
  max_batch: 2048
algo:  # as in tiny.yaml
  advantage: maxrl
  average: token
optim:
  lr: 3e-3
  betas: [0.9, 0.99]
  micro_batch_tokens: 8192
eval:
  every: 100
  size: 273  # all that are held out of so few games
save:
  every: 100
log:
  show_every: 200
