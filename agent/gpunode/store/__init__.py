"""Durable records in SQLite, and the revision that watchers follow."""
