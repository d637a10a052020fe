"""Works out what is wanted of a running job, and whether something blocks that for now."""
