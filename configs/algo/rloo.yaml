# RLOO: Ahmadian et al. 2024, Back to Basics, arXiv 2402.14740. The reply is one action.
# Departures: one update a rollout where the paper takes two, which keeps its loss on-policy. The KL
# weight is the paper's as TRL's index of papers gives it.
algo:
  advantage: rloo
  average: sum
  kl_coef: 0.03
  kl_estimator: k1
  kl_in: reward
  minibatches: 1

  # The rest are at their defaults, and set so that no earlier config shows through.
  whiten: false
  gamma: 1
  gae_lambda: 1
  loss: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  entropy_coef: 0
  importance_cap: null
  epochs: 1
  kl_target: null
  kl_horizon: 10000
  kl_stop: null
  value_clip: 0.5
  critic_warmup: 0
  dynamic_sampling: false
  max_rounds: 10
  overlong_buffer: 0
  overlong_penalty: 0.5
  mask_cut_off: false
