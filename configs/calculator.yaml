# A tool, with no download, in minutes on a CPU: a tiny model learns to multiply two numbers of three
# digits by calling a calculator. Its warm-up shows calls with a random operator and a random
# result, which the answer repeats, and guesses without a call. RL has to find which call pays.
# The control is rollout.tools=[].
steps: 60
tiny:
  format: calculator
  heads: 4
  warmup_steps: 600  # it must learn to copy a number digit by digit
data:
  task: multiply
  prompt: "{question}"
rollout:
  tools: [calculator]
  max_turns: 3
  prompts: 32
  samples: 8
  max_tokens: 40
  max_batch: 2048
reward:
  format: 0  # the warm-up has taught it,
  check: false  # so the prompt need not say how to mark the answer
algo:  # as in tiny.yaml
  advantage: maxrl
  average: token
optim:
  lr: 3e-4
  betas: [0.9, 0.99]
  micro_batch_tokens: 8192
eval:
  every: 20
  size: 500
log:
  show_every: 30
