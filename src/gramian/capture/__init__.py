"""PyTorch modules to graphs, and back."""
