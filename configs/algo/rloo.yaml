# RLOO: Ahmadian et al. 2024, Back to Basics, arXiv 2402.14740. The reply is one action.
# Departures: one update a rollout where the paper takes two, which keeps its loss on-policy. The KL
# weight is the paper's as TRL's index of papers gives it.
algo:
  reset: true  # to the defaults, first
  advantage: rloo
  average: sum
  kl_coef: 0.03
  kl_estimator: k1
  kl_in: reward
  minibatches: 1
