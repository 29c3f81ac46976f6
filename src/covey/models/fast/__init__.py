"""The fast path: covey's own forward pass for Llama-like models, over a tree of tokens."""
