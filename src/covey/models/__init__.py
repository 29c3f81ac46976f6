"""Find and load a model, adapt it with LoRA, and run it on the fast or the general path.

`network.py` is the interface that the engine uses, and `fast/` and `general/` implement it.
"""
