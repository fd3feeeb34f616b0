"""`doctor`: whether JAX computes correctly on this machine, and what to do if it does not."""
