"""Derives commands, outcomes and statistics."""
