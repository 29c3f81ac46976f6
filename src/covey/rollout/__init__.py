"""Rollouts: tokenize examples, generate groups of episodes for them, and evaluate a policy."""
