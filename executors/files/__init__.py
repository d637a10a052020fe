"""A job's files outside its declared directories: what it wrote, and what it holds open.

While the job runs, `tracker` learns from `watcher` what it writes, and keeps those `changes` in the
store. At a save, a `snapshot` of the files becomes the image's `index` and `contents`. At a
restore, `plan` compares them with what the node has, and `restore` puts that right. `job_files`
is the way in to all this.
"""
