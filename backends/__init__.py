"""What a kernel is, and how a target builds and launches one."""
