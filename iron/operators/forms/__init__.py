"""The forms in which the matmuls take activations, and the steps of the rows unit that make them."""
