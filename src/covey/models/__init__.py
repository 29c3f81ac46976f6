"""Load a model, adapt it with LoRA, and run it on the fast or the general path."""
