"""What the core gives out: commands to executors, outcomes to those who wait, and statistics."""
