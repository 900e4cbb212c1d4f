"""Networks: RGB in 0..1 to named tensors."""
