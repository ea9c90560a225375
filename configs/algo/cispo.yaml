# CISPO: MiniMax 2025, MiniMax-M1, arXiv 2506.13585.
# Departures: the paper does not state its cap, and 5 is TRL's, after ScaleRL (arXiv 2510.13786). The
# 4 updates a rollout are our choice. Dynamic sampling and the length penalty are left off.
algo:
  advantage: grpo
  loss: cispo
  clip_low: 1  # no floor
  clip_high: 4  # the cap is 1 + 4
  average: token
  minibatches: 4

  # The rest are at their defaults, and set so that no earlier config shows through.
  whiten: false
  gamma: 1
  gae_lambda: 1
  ratio: token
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
