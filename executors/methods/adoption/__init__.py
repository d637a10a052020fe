"""Takes over processes that decamp did not start, by restoring a dump of them in a sandbox."""
