# LoRA on GSM8K (openai/gsm8k, MIT). For QLoRA, add: model.lora.bits=4
# For a local copy of the data, add: data.train=gsm8k.jsonl
#
#   tuneline run examples/lora.yaml
#   tuneline generate examples/lora.yaml --prompt 'A pen costs $3. How much do 4 pens cost?'
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: {path: openai/gsm8k, subset: main}
  validation: 0.003
  columns: {prompt: question, completion: answer}
train:
  steps: 10
  batch_size: 4
  learning_rate: 5e-4
