#!/bin/bash
# Runs a command beside a real SLURM of one node, and then stops that. Both are in a network namespace that
# has loopback alone, so nothing can reach the daemons, and they can reach nothing.
#
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
if [ -z "${PRIVATE_SLURM:-}" ]; then
    PRIVATE_SLURM=1 exec unshare --net --uts "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with no address but 127.0.0.1, getaddrinfo finds no IPv4

folder=$(mktemp -d)
chmod 755 "$folder"
mkdir "$folder/controller" "$folder/node"
(umask 077 && head -c 1024 /dev/urandom >"$folder/munge.key")
echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"  # version 2 needs systemd
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=5  # a requeued job waits that long
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPidFile=$folder/controller.pid
StateSaveLocation=$folder/controller
SlurmdPidFile=$folder/node.pid
SlurmdSpoolDir=$folder/node
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU  # and not memory, of which one job would take all
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END

daemons=()
start() {
    "$@" >>"$folder/daemons.log" 2>&1 &
    daemons+=($!)
}
await() {
    for _ in {1..60}; do
        "$@" && return
        sleep 1
    done
    cat "$folder/daemons.log" >&2
    return 1
}
node_is_idle() { [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; }
stop() {
    set +e
    scancel --user=root && await node_is_idle
    kill "${daemons[@]}"
    wait
    rm -r "$folder"
}
trap stop EXIT

start munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed"
await test -S "$folder/munge.socket"
start slurmctld -D
start slurmd -D -N localhost
await node_is_idle
"$@"
