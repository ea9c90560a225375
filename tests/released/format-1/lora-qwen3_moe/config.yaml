# Written by flatzero. Pass this file as CONFIG to repeat the run.
seed: 1
steps: 2
model:
  path: /project/inputs/qwen3_moe
  attention: auto
  device: cpu
  dtype: auto
  recompute: false
  trust_remote_code: false
lora:
  rank: 2
  alpha: null
  targets: []
tiny:
  layers: 2
  width: 64
  heads: 8
  warmup_steps: 400
  format: countdown
data:
  task: null
  train: []
  eval: []
  columns: []
  decimal_comma: null
  max_prompt_tokens: null
  digits: 3
  numbers:
  - 3
  min_number: 1
  max_number: 20
  min_target: 1
  max_target: 60
  operators: +-
  prompt: 'Make {target} from {numbers}:'
  chat_template: auto
  system: null
  template_args: []
  choice_answers: auto
  transfer: true
rollout:
  backend: auto
  prompts: 2
  samples: 4
  max_tokens: 8
  temperature: 1.0
  stop:
  - </answer>
  max_batch: 2048
  tensor_parallel_size: null
  vllm_memory: 0.4
  static: auto
  env: null
  tools: []
  max_turns: 8
  max_observation: 512
  tool_timeout: 10.0
  workers: null
  lag: 0
reward:
  function: /project/inputs/mine.py:grade
  format: 0.0
  timeout: 5.0
  memory_mb: 1024
  unsafe_code: false
  model: null
  shuffle: false
  terms: []
  weights: []
  completions: auto
  workers: null
  check: false
algo:
  advantage: maxrl
  whiten: false
  gamma: 1.0
  gae_lambda: 1.0
  loss: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  average: token
  entropy_coef: 0.0
  importance_cap: null
  minibatches: 1
  epochs: 1
  kl_coef: 0.04
  kl_estimator: k3
  kl_in: loss
  kl_target: null
  kl_horizon: 10000
  kl_stop: null
  value_clip: 0.5
  critic_warmup: 0
  dynamic_sampling: false
  max_rounds: 10
  overlong_buffer: 0.0
  overlong_penalty: 0.5
  mask_cut_off: false
  drop_tied: false
  dual_clip: null
  importance_range: []
  importance_level: token
  sapo_tau:
  - 1.0
  - 1.05
  dppo_divergence: tv
  dppo_delta: 0.15
critic:
  path: null
  lr: null
optim:
  lr: 0.01
  warmup_steps: 0
  schedule: constant
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.2
  max_grad_norm: 1.0
  micro_batch_tokens: 8192
parallel:
  shard: none
  reshard: true
  defer_reduce: false
  within_node: false
  offload: false
  reduce_dtype: fp32
  bucket_mb: 32.0
  data_parallel_size: null
  sampler_ranks: 0
  tensor: 1
eval:
  every: 0
  size: 500
  samples: 0
  temperature: null
  top_p: 1.0
  top_k: 0
  problem: null
save:
  every: 100
  keep: 2
  best: false
log:
  samples: 4
  show_every: 200
  tensorboard: false
  wandb: null
teacher:
  path: null
  coef: 1.0
