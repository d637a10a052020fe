# Boots a node from the disk that is the current folder. It starts in the cluster's namespaces and
# the node's cgroup namespace, and ends up as the node's first process, in the node's own root.
set -eu

if [ "$1" = connect ]; then
    if [ -n "$UNIFIED_CGROUP" ]; then # It can give out controllers only while it has no process.
        mkdir "$UNIFIED_CGROUP/system"
        echo 0 >"$UNIFIED_CGROUP/system/cgroup.procs"
        for controller in $(cat "$UNIFIED_CGROUP/cgroup.controllers"); do
            echo "+$controller" >"$UNIFIED_CGROUP/cgroup.subtree_control"
        done
    fi
    exec unshare --net --mount --uts --ipc --pid --fork --kill-child sh "$0" boot
fi
. "$(dirname "$0")/shield.sh"

# /proc is still the cluster's, whose first process is on the other end of the cable.
read -r outer_pid _ </proc/self/stat
nsenter --net=/proc/1/ns/net ip link add "cable$NUMBER" up master lan type veth \
    peer name eth0 address "02:00:00:00:01:0$NUMBER" netns "/proc/$outer_pid/ns/net"
ip -batch - <<END
link set lo up
link set eth0 up
address add 10.200.0.$((10 + NUMBER))/24 dev eth0
route add 10.96.0.0/16 dev eth0
END
for other in $(seq "$MOST_NODES" | grep -vx "$NUMBER"); do
    ip route add "10.244.$other.0/24" via "10.200.0.$((10 + other))"
done
echo 1 >/proc/sys/net/ipv4/ip_forward
hostname "$NAME"

attach() { # FOLDER-IN-THE-NODE MOUNT-ARGUMENTS...
    at=root$1
    shift
    mkdir -p "$at"
    mount "$@" "$at"
}
mount --bind root root
for each in usr etc; do
    mkdir -p $each $each.work
    attach /$each -t overlay -o "lowerdir=/$each,upperdir=$each,workdir=$each.work" overlay
done
for each in bin sbin lib lib64; do ln -sfn usr/$each root/$each; done
mkdir -p root/root root/tmp root/var/lib root/var/log root/var/tmp
chmod 1777 root/tmp root/var/tmp
ln -sfn ../run root/var/run
attach /run -t tmpfs -o mode=755 tmpfs
attach /opt/kubernetes/packages --bind -o ro "$PACKAGES"
attach /opt/kubernetes/servers --bind -o ro "$SERVERS"
attach /var/log/node --bind "$CLUSTER/logs/$NAME"
[ ! -d "$CLUSTER/shared" ] || attach /mnt/shared --bind "$CLUSTER/shared"

# Privileged pods get every device of their node, so it has none of this machine's disks.
attach /dev -t tmpfs -o mode=755 tmpfs
for each in null zero full random urandom tty kmsg; do cp -a /dev/$each root/dev; done
mkdir root/dev/net
mknod -m 666 root/dev/net/tun c 10 200 # CRIU looks for it.
for each in $GPU_DEVICES; do mknod -m 666 "root$each" c 1 5; done
[ -z "$GPU_DEVICES" ] || attach /dev/fake-driver --bind "$CLUSTER/driver"
attach /dev/pts -t devpts -o newinstance,ptmxmode=666,mode=620 devpts
attach /dev/shm -t tmpfs tmpfs
ln -s pts/ptmx /proc/self/fd root/dev

attach /proc -t proc proc
shield root/proc root/run/shield
cat /proc/sys/kernel/random/uuid >root/run/boot_id
mount --bind root/run/boot_id root/proc/sys/kernel/random/boot_id

attach /sys -t sysfs -o ro sysfs
[ -n "$UNIFIED_CGROUP" ] || attach /sys/fs/cgroup -t tmpfs -o mode=755 tmpfs
for each in $HIERARCHIES; do # FOLDER:CONTROLLERS
    case ${each#*:} in
    "") attach "${each%:*}" -t cgroup2 cgroup2 ;;
    name=*) attach "${each%:*}" -t cgroup -o "none,${each#*:}" cgroup ;;
    *) attach "${each%:*}" -t cgroup -o "${each#*:}" cgroup ;;
    esac
done

cd root
mkdir -p .old
pivot_root . .old
cd /
export PATH="$NODE_PATH"
hash -r
umount --lazy /.old
rmdir /.old
mount --make-rshared /
echo "$outer_pid" >/var/log/node/pid

# As under systemd, a service that is killed comes back.
exec env -i PATH="$PATH" sh -c '
serve() { while :; do "$@" >>"/var/log/node/$1.log" 2>&1; sleep 1; done; }
serve containerd --config=/etc/kubernetes/containerd.toml &
until [ -e /etc/kubernetes/has-images ] && [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
serve kubelet --config=/etc/kubernetes/kubelet.json --kubeconfig=/etc/kubernetes/node.conf \
    --node-ip="$1" --housekeeping-interval=30s &
serve kube-proxy --config=/etc/kubernetes/kube-proxy.json &
wait' init "10.200.0.$((10 + NUMBER))"
