# GSPO: Zheng et al. 2025, Group Sequence Policy Optimization, arXiv 2507.18071.
# Departures: none known. It is computed in the paper's per-token form, which has the same gradient.
algo:
  advantage: grpo
  ratio: reply
  clip_low: 3e-4
  clip_high: 4e-4
  average: reply
  minibatches: 4

  # The rest are at their defaults, and set so that no earlier config shows through.
  whiten: false
  gamma: 1
  gae_lambda: 1
  loss: clip
  entropy_coef: 0
  importance_cap: null
  epochs: 1
  kl_coef: 0
  kl_estimator: k3
  kl_in: loss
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
