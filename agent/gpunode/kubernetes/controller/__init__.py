"""Keeps each SharePod's pods and claims. It needs no access to any agent."""
