steps: 1000
data:
  numbers: [3]
  max_number: 20
  min_target: 1
  max_target: 60
  operators: "+-"
  prompt: "Make {target} from {numbers}:"
rollout:
  prompts: 32
  samples: 8
  max_tokens: 8
  max_batch: 1024
reward:
  format: 0
algo:
  advantage: relative
  average: token
  entropy_coef: 0.05
optim:
  lr: 1e-3
eval:
  every: 50
  size: 500
