# Dr. GRPO: Liu et al. 2025, Understanding R1-Zero-Like Training, arXiv 2503.20783.
# GRPO without its divisions by the group's std and by the reply's length, and without KL.
# Departures: none known. The 8 updates a rollout are those of the authors' example.
algo:
  reset: true  # to the defaults, first
  advantage: centered
  average: constant
  minibatches: 8
