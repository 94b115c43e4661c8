"""The driver's user-space files, assembled for containers."""
