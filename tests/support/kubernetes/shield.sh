# A kubelet sets six kernel settings that belong to the whole machine, unless they have its values.
# So it is shown files with those values, and nothing outside net/ can be written.
# Usage: shield PROC SCRATCH-FOLDER
shield() {
    mount --bind "$1/sys/net" "$1/sys/net"
    mount --rbind "$1/sys" "$1/sys"
    mount -o remount,bind,ro "$1/sys"
    mkdir -p "$2"
    while read -r setting value; do
        echo "$value" >"$2/${setting##*/}"
        mount --bind "$2/${setting##*/}" "$1/sys/$setting"
    done <<END
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END
}
