"""Prometheus: translation of the node's state into samples."""
