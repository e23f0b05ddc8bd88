"""The Triton backend: GPU kernels, built ahead of time on machines that need no GPU."""
