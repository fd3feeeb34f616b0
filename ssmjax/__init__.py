"""Train small state-space language models with JAX."""
