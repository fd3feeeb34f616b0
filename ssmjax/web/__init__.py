"""The dashboard, the report and the completions endpoint."""
