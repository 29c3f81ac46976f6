"""Pure functions of tensors: the loss, importance weights, and top-k and top-p truncation."""
