"""The CPU target: vectorised, threaded C."""
