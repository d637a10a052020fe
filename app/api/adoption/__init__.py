"""What `decamp adopt` learns of a running process, with the rights of its user."""
