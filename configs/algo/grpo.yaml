# GRPO: Shao et al. 2024, DeepSeekMath, arXiv 2402.03300.
# Departures: the paper gives no clip value, and 0.2 is convention; with one update a rollout it is
# never reached. The reference stays the first model, as in the paper's non-iterative form.
algo:
  advantage: grpo
  average: reply
  kl_coef: 0.04
  kl_estimator: k3
  kl_in: loss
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
