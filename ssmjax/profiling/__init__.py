"""Reads a profiler trace of a compiled step into time by named phase."""
