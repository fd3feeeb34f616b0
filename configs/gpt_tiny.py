"""A two-layer GPT of 359,040 parameters that trains in seconds."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    model = {"name": "gpt", "depth": 2, "width": 64, "heads": 2, "context": 64}
    model |= {"dropout": 0.1, "norm_bias": True, "tied": False}
    optimizer = {"name": "adamw", "learning_rate": 3e-4, "beta2": 0.95, "weight_decay": 0.1, "clip": 1.0}
    schedule = {"name": "cosine", "warmup_steps": 40, "final_factor": 0.1}
    size = {"steps": 200, "batch_size": 2, "seq_len": 64}
    config = ConfigDict()
    config.model = model
    config.data = {"tokenizer": "bpe:2000"}
    config.seed = 42
    config.evaluation = {"every_steps": 50}
    config.samples = {"every_steps": 100}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
