"""`python -m kernelyard` is the `kernelyard` command."""

from kernelyard.orchestrator.cli.main import app

app(prog_name="kernelyard")
