"""Objectives, optimizers, and the one loop that runs every stage."""
