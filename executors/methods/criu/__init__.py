"""The `criu` method, which saves a job's processes exactly as they are."""
