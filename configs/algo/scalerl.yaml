# ScaleRL: Khatri et al. 2025, The Art of Scaling Reinforcement Learning Compute, arXiv 2510.13786.
# Its fp32 logits are the rule here. The std is taken over the groups that are left.
# Departures: 4 updates a rollout stand for its asynchronous sampling. Long replies are cut off, not
# interrupted, and prompts that have become easy are not retired.
algo:
  reset: true  # to the defaults, first
  advantage: batch
  drop_tied: true
  loss: cispo
  clip_low: 1  # no floor
  clip_high: 4  # the cap is 1 + 4
  average: group
  minibatches: 4
