"""Linux's interfaces: /proc, mounts, cgroups, sockets and other users' rights."""
