"""The kernel cache. It sees only labels and bytes."""
