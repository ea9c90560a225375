# CISPO: MiniMax 2025, MiniMax-M1, arXiv 2506.13585.
# Departures: the paper does not state its cap, and 5 is TRL's, after ScaleRL (arXiv 2510.13786). The
# 4 updates a rollout are our choice. Dynamic sampling and the length penalty are left off.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  loss: cispo
  clip_low: 1  # no floor
  clip_high: 4  # the cap is 1 + 4
  average: token
  minibatches: 4
