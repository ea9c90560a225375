# Dr. GRPO: Liu et al. 2025, Understanding R1-Zero-Like Training, arXiv 2503.20783.
# GRPO without its divisions by the group's std and by the reply's length, and without KL.
# Departures: none known. The 8 updates a rollout are those of the authors' example.
algo:
  advantage: centered
  average: constant
  minibatches: 8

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
