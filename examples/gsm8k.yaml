# Grade-school maths as chat, from OpenAI's GSM8K (MIT licence).
# With a local copy: tuneline run examples/gsm8k.yaml data.train=train.jsonl train.steps=30
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  validation: 0.01
  columns: {prompt: question, completion: answer}
train:
  batch_size: 16
  learning_rate: 1e-4
