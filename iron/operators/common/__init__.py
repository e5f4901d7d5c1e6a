"""What the operators share: the base classes, and helpers for arrays, weights and accuracy."""
