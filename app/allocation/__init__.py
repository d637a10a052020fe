"""`decamp exec`: one job inside an allocation that an outside scheduler gives, and takes back.

The `wrapper` runs an ordinary executor as a temporary node, and leaves every decision about saves
and restores to the core: a fleet's (`remote`), or one in this process (`alone`). Its own part is
to hear the scheduler (`watcher`), to be the only wrapper of its job (`lock`), and to leave
nothing behind (`workspace`).
"""
