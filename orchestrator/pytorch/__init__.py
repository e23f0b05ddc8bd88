"""The backend for `torch.compile`: FX graphs of aten ops become programs, with PyTorch running what is left."""
