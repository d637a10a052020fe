# The first process of a cluster's namespaces. It runs the control plane, in the cluster's folder.
set -eu
. "$(dirname "$0")/shield.sh"

read -r outer_pid _ </proc/self/stat # /proc is still the caller's.
mount -t proc proc /proc
shield /proc "$PWD/shield"
hostname control
# The nodes' disks hold overlays, and the upper half of one cannot lie on another.
[ "$(stat -f -c %T disks)" != overlayfs ] || mount -t tmpfs disks disks

ip -batch - <<END
link set lo up
link add lan up address 02:00:00:00:01:00 type bridge
address add $CONTROL/24 dev lan
route add 10.96.0.0/16 dev lan
END
for number in $(seq "$MOST_NODES"); do
    ip route add "10.244.$number.0/24" via "10.200.0.$((10 + number))"
done
# The bridge is only a switch, so this namespace's rules must not see what the nodes exchange.
filter=/proc/sys/net/bridge/bridge-nf-call-iptables
[ ! -e $filter ] || echo 0 >$filter
echo "$outer_pid" >control.pid

run() { "$@" >>"logs/$1.log" 2>&1; }

run etcd --data-dir=etcd --unsafe-no-fsync --logger=zap --log-level=warn \
    --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379 &
# The feature that is turned off needs a newer etcd.
run kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --bind-address="$CONTROL" --advertise-address="$CONTROL" \
    --service-cluster-ip-range=10.96.0.0/16 --allow-privileged \
    --feature-gates=SizeBasedListCostEstimate=false \
    --tls-cert-file=keys/api.crt --tls-private-key-file=keys/api.key --client-ca-file=keys/ca.crt \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file=keys/accounts.crt \
    --service-account-signing-key-file=keys/accounts.key \
    --kubelet-client-certificate=keys/admin.crt --kubelet-client-key=keys/admin.key \
    --kubelet-preferred-address-types=InternalIP &
until kubectl get --raw=/readyz >/dev/null 2>&1; do sleep 0.4; done

common="--kubeconfig=keys/admin.conf --leader-elect=false --secure-port=0"
run kube-controller-manager $common --root-ca-file=keys/ca.crt \
    --service-account-private-key-file=keys/accounts.key --flex-volume-plugin-dir="$PWD/flex" \
    --node-monitor-period=1s --node-monitor-grace-period=15s --node-eviction-rate=10 \
    --kube-api-qps=200 --kube-api-burst=400 &
run kube-scheduler $common &
run coredns -conf Corefile &
touch control.ready

# It lets the API server and the tests reach Services. It wants a Node, so it is given the first,
# and it exits if that is deleted.
until kubectl get node node-1 >/dev/null 2>&1; do sleep 1; done
while :; do
    run kube-proxy --config=kube-proxy.json --hostname-override=node-1 || sleep 1
done
