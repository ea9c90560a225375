# On-policy distillation from teacher.path: after Agarwal et al. 2023, arXiv 2306.13649, in the form
# of tinker-cookbook. A sampled token's advantage is the teacher's log-prob of it less the policy's.
# To add that to a task's reward, give teacher.path with any other overlay.
algo:
  reset: true  # to the defaults, first
  advantage: none
  average: token
