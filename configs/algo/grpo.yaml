# GRPO: Shao et al. 2024, DeepSeekMath, arXiv 2402.03300.
# Departures: the paper gives no clip value, and 0.2 is convention; with one update a rollout it is
# never reached. The reference stays the first model, as in the paper's non-iterative form.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  average: reply
  kl_coef: 0.04
  kl_estimator: k3
  kl_in: loss
  minibatches: 1
