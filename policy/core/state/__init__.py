"""Everything that the core remembers, and what is derived from it. It decides nothing."""
