# Teach a model to fill gaps in code, on the source of Python's standard library.
# For another copy of it, add: 'data.train=/path/to/lib/python3.11/*.py'
#
#   tuneline run examples/fill_in_the_middle.yaml
#   tuneline generate examples/fill_in_the_middle.yaml --prefix 'def ' --suffix '):' --temperature 1
model:
  base: distilbert/distilgpt2  # It has no sentinels, so four are added.
data:
  train: /usr/lib/python3*/*.py
  validation: /usr/lib/python3*/json/scanner.py
  max_length: 128
  fim: {rate: 0.9, spm_rate: 0.5}
train:
  steps: 30
  batch_size: 4
  learning_rate: 2e-4
