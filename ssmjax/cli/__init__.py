"""The command line: parsing and printing only. Heavy imports stay inside the commands."""
