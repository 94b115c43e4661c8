"""Pools, their back ends and the volumes in them."""
