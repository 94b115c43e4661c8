"""The node's network interfaces."""
