"""What the three matmuls share: the packed weight, its layout, and the base class."""
