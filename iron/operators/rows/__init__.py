"""The rows unit, on which RMSNorm, GLU, RoPE, Add and the quantizing of activations share one core."""
