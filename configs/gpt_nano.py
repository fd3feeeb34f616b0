"""nanoGPT's CPU recipe for Tiny Shakespeare, setting for setting."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "adamw", "learning_rate": 1e-3, "beta2": 0.99, "weight_decay": 0.1, "clip": 1.0}
    schedule = {"name": "cosine", "warmup_steps": 100, "final_factor": 0.1}
    size = {"steps": 2000, "batch_size": 12, "seq_len": 64, "order": "random"}
    config = ConfigDict()
    config.model = {"name": "gpt", "depth": 4, "width": 128, "heads": 4, "context": 64}
    config.data = {"tokenizer": "char"}
    config.seed = 1337
    config.evaluation = {"every_steps": 250}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
