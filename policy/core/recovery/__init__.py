"""Adopts jobs whose records were lost."""
