model: {path: HuggingFaceTB/SmolLM2-135M}
data:
  numbers: [3]
  max_number: 9
  min_target: 1
  max_target: 27
  operators: "+-"
  prompt: |
    Make the target from the numbers. Use each number exactly once, with + - * / and parentheses only. The last answer counts.

    Numbers: 7, 6, 4. Target: 9.
    <answer>7+6-4</answer>

    Numbers: {numbers}. Target: {target}.
rollout: {prompts: 8, samples: 8, max_tokens: 12}
reward: {format: 0}
algo: {advantage: relative, average: token}
optim: {lr: 3e-5}
