"""The page and the report. They read run folders, and never start JAX."""
