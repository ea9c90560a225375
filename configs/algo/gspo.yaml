# GSPO: Zheng et al. 2025, Group Sequence Policy Optimization, arXiv 2507.18071.
# Departures: none known. It is computed in the paper's per-token form, which has the same gradient.
# With rollout.lag, staleness alone exceeds this clip: see the oracle in docs/objectives.md.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  ratio: reply
  clip_low: 3e-4
  clip_high: 4e-4
  average: reply
  minibatches: 4
