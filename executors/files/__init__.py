"""Tracks, saves and restores the files that a job writes or holds open.

While the job runs, `tracker` learns from `watcher` what it writes, and keeps those `changes` in the
store. At a save, a `snapshot` of the files becomes the image's `index` and `contents`. At a
restore, `history` says who wrote what, `planner` compares the `wanted` files with what the node
has, and `restore` carries out its `plan`. `retention` later removes what that set aside.
`job_files` is the entry point. `kept_layers` keeps what a container wrote after it has ended.
"""
