# SAPO: Gao et al. 2025, Soft Adaptive Policy Optimization, arXiv 2511.20347.
# Its gate takes the place of the clip, so clip_fraction stays 0.
# Departures: the 4 updates a rollout are our choice.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  loss: sapo
  sapo_tau: [1, 1.05]
  average: reply
  minibatches: 4
