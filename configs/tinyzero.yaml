# TinyZero's published recipe (github.com/Jiayi-Pan/TinyZero): PPO with a critic on Qwen2.5-3B.
#   torchrun --nproc-per-node=2 train.py tinyzero out=runs/tinyzero
# It has not been run at this size. To try it on a CPU, give it a small model and batch:
#   python train.py tinyzero model.path=HuggingFaceTB/SmolLM2-135M rollout.prompts=4 \
#     rollout.max_tokens=16 eval.size=8 steps=2
#
# Departures: those of algo/ppo; the grader is stricter (see reward.py); and unless data.train and
# data.eval name TinyZero's parquet files, puzzles are generated and get the built-in prompt.
#
# Memory, by arithmetic: unsharded, a rank needs about 95 GB before activations and the cache.
#   2 x 80 GB or more   parallel.shard=full model.recompute=true
#   1 x 80 GB           the same, parallel.offload=true and parallel.defer_reduce=true, with about
#                       120 GB of host memory
#   1 x 24 GB           model.path=Qwen/Qwen2.5-1.5B lora.rank=32 optim.lr=1e-5 model.recompute=true
steps: 19200  # TinyZero's 15 epochs of about 330,000 puzzles: an upper limit, so watch the curves
model:
  path: Qwen/Qwen2.5-3B
data:
  chat_template: off  # a base model, though its tokenizer has a template
rollout:
  prompts: 256
  samples: 1
  max_tokens: 1024
  stop: []
algo:  # as in algo/ppo
  advantage: gae
  whiten: true
  average: token
  entropy_coef: 0.001
  kl_coef: 0.001
  kl_estimator: k1
  kl_in: reward
  minibatches: 4
critic:
  lr: 1e-5
optim:
  lr: 1e-6
  weight_decay: 0.01
eval:
  every: 100
  size: 1024
save:
  every: 100
