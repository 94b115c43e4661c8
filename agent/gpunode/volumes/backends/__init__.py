"""How each kind of pool keeps a volume on disk."""
