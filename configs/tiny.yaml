# The default job: no download, and a few minutes on a CPU. A very small Llama is taught the answer
# format alone (see harness/tiny.py), and RL has to find the arithmetic.
#
# The objective is GRPO's loop with MaxRL's advantage, (R - mean) / mean, and a mean over tokens.
# There is no KL term and no entropy bonus. That advantage gives the puzzles that are rarely solved
# the most weight, which keeps the policy from settling on one pattern of signs.
steps: 1000
data:
  numbers: [3]
  max_number: 20
  min_target: 1
  max_target: 60
  operators: "+-"
  prompt: "Make {target} from {numbers}:"
rollout:
  prompts: 64
  samples: 8
  max_tokens: 8
  max_batch: 2048
reward:
  format: 0  # the warm-up has taught it
algo:
  advantage: maxrl
  average: token
optim:
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.2
  micro_batch_tokens: 8192
eval:
  every: 100
  size: 500
save:
  every: 100
log:
  show_every: 200
# What the other objectives need here. Several updates a step need a lower learning rate, or the policy
# collapses. And with no KL term or tight clip to hold it back, it settles on one pattern of signs
# before it has learned to read the target, unless groups are large enough to keep trying the others.
under:
  algo/masked_is:
    rollout: {prompts: 32, samples: 32}
  algo/ppo algo/cispo algo/dual_clip algo/sapo algo/dppo algo/scalerl:
    rollout: {prompts: 32, samples: 32}
    optim: {lr: 5e-4}
  algo/dr_grpo:
    rollout: {prompts: 64, samples: 32}
    optim: {lr: 3e-4}
  algo/gspo:
    optim: {lr: 5e-4}
  algo/dapo:
    optim: {lr: 2e-4}
  algo/distill:  # as many replies a step, but a teacher's signal needs no groups
    rollout: {prompts: 512, samples: 1}
