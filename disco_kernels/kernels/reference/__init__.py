"""Plain PyTorch: the definition of every kernel, and the path for devices that have none."""
