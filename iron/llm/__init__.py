"""Language models without torch: their settings, tensors and text."""
