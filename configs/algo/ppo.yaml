# PPO with GAE (Schulman et al. 2017, arXiv 1707.06347), as TinyZero runs it.
# Departures from TinyZero: losses are means over all of an update's tokens, not means of micro-batch
# means; values line up with their tokens; and the value head starts at zero.
algo:
  reset: true  # to the defaults, first
  advantage: gae
  whiten: true
  gamma: 1
  gae_lambda: 1
  clip_low: 0.2
  clip_high: 0.2
  value_clip: 0.5
  average: token
  entropy_coef: 0.001
  kl_coef: 0.001
  kl_estimator: k1
  kl_in: reward
  minibatches: 4
