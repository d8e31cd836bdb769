model: {base: ./base}
data: {train: train.jsonl, validation: 0.2}
train: {steps: 4, batch_size: 4, learning_rate: 1e-2, device: cpu, precision: fp32}
