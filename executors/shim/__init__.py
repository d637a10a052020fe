"""The shim: one process for each member, which does all that touches the job."""
