"""The run folder: manifest, logs and checkpoints."""
