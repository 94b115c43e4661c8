"""What spans subjects: identity, conditions and the whole-state snapshot."""
