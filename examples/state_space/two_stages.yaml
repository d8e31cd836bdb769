# Your own model class, from scratch, with fill-in-the-middle in two stages: issue text, then code.
# The bug reports in issues.jsonl are made up, and model-written. The code is Python's standard
# library; for another copy of it, add: 'stages.code.data.train=/path/to/lib/python3.11/*.py'
#
#   tuneline run examples/state_space/two_stages.yaml
#   tuneline generate examples/state_space/two_stages.yaml --prefix 'def ' --suffix '):' --temperature 1
model:
  class: gated_ssm.py:GatedSSM
  tokenizer: bytes  # One token for each byte. The sentinels are added to it.
  overrides: {hidden_size: 128, num_hidden_layers: 2}
data:
  train: issues.jsonl
  max_length: 128
  fim: {rate: 0.5, spm_rate: 0.5}
train:
  batch_size: 16
  learning_rate: 1e-2
stages:
  - name: issues
    data: {validation: 0.15}
    train: {steps: 20, validate_every: 10}
  - name: code
    data: {train: /usr/lib/python3*/c*.py, validation: 0.1}
    train: {steps: 200, validate_every: 100}
