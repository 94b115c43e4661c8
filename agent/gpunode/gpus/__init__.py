"""GPU discovery through NVML, the inventory and the info file."""
