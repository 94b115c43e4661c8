"""Careful access to the host's files, programs and mounts, for every subject."""
