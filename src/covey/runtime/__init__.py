"""Processes, threads, signals and files: what every other package runs on. It knows no model."""
