"""The second half of a step: from graded groups to advantages and optimizer updates."""
