"""Fractional GPU shares: placement, turns on a card, and the state that the limiter reads."""
