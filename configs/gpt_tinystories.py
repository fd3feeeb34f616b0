"""A GPT of 162M parameters for TinyStories in cl100k tokens, on a GPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "adamw", "learning_rate": 6e-4, "beta2": 0.95, "weight_decay": 0.1}
    schedule = {"name": "cosine", "warmup_steps": 100, "final_factor": 0.1}
    size = {"steps": 4000, "batch_size": 8, "seq_len": 512}
    config = ConfigDict()
    config.model = {"name": "gpt", "depth": 12, "width": 768, "heads": 12, "context": 512, "vocabulary_size": 100_352}
    config.data = {"tokenizer": "cl100k"}
    config.precision = "bf16"
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
