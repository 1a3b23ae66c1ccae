"""Devices, processes and sharding. Nothing outside this package talks to torch.distributed's groups."""
