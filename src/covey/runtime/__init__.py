"""Child processes, RPC, event loops, signals and files. Nothing here knows of models."""
