"""The fixpoint loop: look up, compile, re-split."""
