# REINFORCE++: Hu et al. 2025, arXiv 2501.03262, in the form without a group baseline. For the
# other, set algo.advantage=centered algo.kl_in=loss algo.kl_estimator=k2.
# Departures: the KL weight is OpenRLHF's default, and the mean over tokens and the one update a
# rollout are our choices. None of the three was checked against the paper's own table.
algo:
  reset: true  # to the defaults, first
  advantage: reinforce
  whiten: true
  gamma: 1
  average: token
  kl_coef: 0.01
  kl_estimator: k1
  kl_in: reward
  minibatches: 1
