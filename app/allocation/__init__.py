"""`decamp exec`: one job inside an allocation that an outside scheduler gives, and takes back.

The `wrapper` runs an ordinary executor as a temporary node, and leaves every decision about saves
and restores to the core: a fleet's (`nats_engine`), or one in this process (`embedded_engine`).
The wrapper itself detects the end of the allocation (`termination`), sees the job out of it
(`departure`), makes sure that it is its job's only wrapper (`job_lock`), and cleans up when it ends
(`workspace`). The wrappers that one `srun` starts act as one (`step`).
"""
