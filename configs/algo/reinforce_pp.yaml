# REINFORCE++: Hu et al. 2025, arXiv 2501.03262, in the form without a group baseline. For the
# other, set algo.advantage=centered algo.kl_in=loss algo.kl_estimator=k2.
# Departures: the KL weight is OpenRLHF's default, and the mean over tokens and the one update a
# rollout are our choices. None of the three was checked against the paper's own table.
algo:
  advantage: reinforce
  whiten: true
  gamma: 1
  average: token
  kl_coef: 0.01
  kl_estimator: k1
  kl_in: reward
  minibatches: 1

  # The rest are at their defaults, and set so that no earlier config shows through.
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
