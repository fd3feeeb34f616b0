"""Fine-tunes the model of --init-from to choose among a context's continuations."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "adamw", "learning_rate": 1e-4, "beta2": 0.99, "clip": 1.0}
    schedule = {"name": "cosine", "warmup_steps": 100, "final_factor": 0.1}
    size = {"epochs": 2, "most_epochs": 3, "batch_size": 4}
    config = ConfigDict()
    config.model = {}
    config.evaluation = {"every_steps": 250}
    config.samples = {"tokens": 0}
    config.stages = [
        {"name": "decisions", "objective": "decisions", **size, "optimizer": optimizer, "schedule": schedule}
    ]
    return config
