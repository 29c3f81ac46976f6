"""The general path: any causal model, through its own forward pass."""
