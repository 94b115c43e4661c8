"""Job buffers: local space for one job, filled before it starts and saved after it ends."""
