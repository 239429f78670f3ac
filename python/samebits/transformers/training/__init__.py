"""The modules of a trainable model: samebits' ops in the forward pass, and PyTorch's in the backward pass."""
