# DPPO: Divergence Proximal Policy Optimization, arXiv 2602.04879, with the values of verl's example.
# For its KL form, set algo.dppo_divergence=kl algo.dppo_delta=0.05.
# Departures: without rollout.lag the old probabilities are the trainer's, as for every loss here. The
# advantage, the mean over tokens and the 4 updates a rollout are our choices.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  loss: dppo
  dppo_divergence: tv
  dppo_delta: 0.15
  average: token
  minibatches: 4
