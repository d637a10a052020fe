"""Adapters that let a framework save itself."""
