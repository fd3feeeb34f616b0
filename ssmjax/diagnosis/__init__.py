"""`doctor`: whether JAX works on this machine's device, and how fast."""
