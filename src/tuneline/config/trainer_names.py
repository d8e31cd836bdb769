"""Our key for each argument name of Trainer, TRL and LLaMA-Factory."""

TRAINER_NAMES: dict[str, str] = {
    "evaluation_strategy": "Set data.validation, and train.validate_every for the interval.",
    "warmup_ratio": "Use train.warmup.",
    "per_device_train_batch_size": "Use train.batch_size: examples per step over all devices.",
}
