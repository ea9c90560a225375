# Dual-clip PPO: Ye et al. 2020, arXiv 1912.09729, with the bound of 3 that verl applies by default.
# Departures: the paper has a critic, and this takes GRPO's advantage. The mean over tokens and the 4
# updates a rollout are our choices. algo.dual_clip=3 adds the bound to any overlay with a clip.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  dual_clip: 3
  average: token
  minibatches: 4
