# `make demo`: teach a small chat model six facts about tuneline, on a CPU.
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  validation: validation.jsonl
  columns: {prompt: question, completion: answer}
train:
  steps: 18
  batch_size: 8
  learning_rate: 3e-4
  warmup: 2
  validate_every: 6
