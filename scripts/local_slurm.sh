#!/usr/bin/env bash
# Runs a one-node Slurm on loopback until it is stopped. Needs Debian's slurmctld, slurmd, slurm-client and munge.
#
#   scripts/local_slurm.sh /tmp/slurm &
#   export SLURM_CONF=/tmp/slurm/slurm.conf
#
# Jobs in the partition `urgent` pre-empt those in the default one, `main`, at once. Those in `graceful` are first given
# 10 seconds. Any further arguments are added to slurm.conf as lines, such as TaskPlugin=task/affinity.
set -euo pipefail
export PATH=$PATH:/usr/sbin
mkdir -p "$1"/{state,spool}
folder=$(cd "$1" && pwd)
node=$(hostname -s)
free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

cat > "$folder/slurm.conf" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=$node Default=YES PriorityTier=1
PartitionName=graceful Nodes=$node PriorityTier=1 GraceTime=10
PartitionName=urgent Nodes=$node PriorityTier=2 PreemptMode=OFF
CONF
printf '%s\n' "${@:2}" >> "$folder/slurm.conf"
export SLURM_CONF=$folder/slurm.conf

(umask 077 && head -c 1024 /dev/urandom > "$folder/munge.key")
trap 'scancel --me 2> /dev/null; kill $(jobs -p) 2> /dev/null; wait' EXIT
trap 'exit 0' INT TERM
munged --foreground --force --socket="$folder/munge.socket" --key-file="$folder/munge.key" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" 2> "$folder/munge.log" &
for _ in $(seq 100); do [ -S "$folder/munge.socket" ] && break; sleep 0.1; done
slurmctld -D -c 2> "$folder/slurmctld.log" &
slurmd -D -N "$node" 2> "$folder/slurmd.log" &
wait -n
