# Masked importance sampling, as in IcePop: Ling Team 2025, arXiv 2510.18855. A token is weighted by
# the trainer's probability over the sampler's, or by 0 where that is out of range. For TRL's mask on
# whole replies, set algo.importance_level=reply algo.importance_range=[0,3].
# Departures: no KL term, and the one update a rollout is our choice. With rollout.lag the clip acts
# too, around the sampler's probability, and the range bounds staleness and mismatch together.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  importance_range: [0.5, 5]
  average: reply
  minibatches: 1
