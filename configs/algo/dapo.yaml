# DAPO: Yu et al. 2025, arXiv 2503.14476.
# Departures: scores stay the grader's, between 0 and 1, where the paper's are -1 and +1, so the
# overlong penalty is halved. After 10 rounds a step trains on the groups it has. Cut-off replies are
# not masked, as in the best run that verl reports. The paper's lr warm-up is optim.warmup_steps=20.
algo:
  reset: true  # to the defaults, first
  advantage: grpo
  average: token
  clip_low: 0.2
  clip_high: 0.28
  minibatches: 16
  dynamic_sampling: true
  max_rounds: 10
  overlong_buffer: 0.2
  overlong_penalty: 0.5
  mask_cut_off: false
