"""Teaches the model of --init-from to reply, from conversations or instructions."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "adamw", "learning_rate": 1e-3, "beta2": 0.99, "clip": 1.0}
    schedule = {"name": "wsd", "warmup_steps": 20, "decay_fraction": 0.8}
    size = {"epochs": 2, "most_epochs": 3, "batch_size": 8}
    config = ConfigDict()
    config.model = {}
    config.data = {"validation_fraction": 0.05}
    config.evaluation = {"every_steps": 250}
    config.samples = {"tokens": 0}
    config.stages = [{"name": "chat", "objective": "chat", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
