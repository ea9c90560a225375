# TinyZero's second task: the product of two numbers of data.digits digits, generated.
# It needs a GPU, and has not been run at this size.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  task: multiply
