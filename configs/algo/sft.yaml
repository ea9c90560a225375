# Supervised steps on the rows' own replies: the cold start of DeepSeek-R1, arXiv 2501.12948.
# A step takes rollout.prompts rows and samples nothing. The loss is transformers' own: the mean
# cross-entropy over the replies' tokens. The recipes' learning rates are for RL, so set optim.lr.
algo:
  reset: true  # to the defaults, first
  loss: sft
  average: token
