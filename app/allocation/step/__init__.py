"""A job of several tasks, as `srun decamp exec` starts it: one gang, with a member in each task.

Task 0 is the `leader`. It holds the job's lock and its engine, and decides how all tasks end. Each
other task is a `follower`, whose executor reaches that engine over a `link`. Followers find the
leader by the `contact` that it puts in the store.
"""
