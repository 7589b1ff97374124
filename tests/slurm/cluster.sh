#!/usr/bin/env bash
# cluster.sh start|stop FOLDER: a real SLURM of two nodes on this machine's loopback, for root.
# Needs Debian's slurmctld, slurmd, slurm-client and munge. Use it with SLURM_CONF=FOLDER/slurm.conf.
set -euo pipefail
folder=$2
export SLURM_CONF=$folder/slurm.conf

if [[ $1 == stop ]]; then
  scancel --user=root || true
  sleep 2
  for file in "$folder"/*.pid; do kill "$(< "$file")" || true; done
  exit 0
fi

mkdir -p "$folder"/{state,spool}
head -c 128 /dev/urandom > "$folder/munge.key"
chmod 600 "$folder/munge.key"
munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
  --pid-file="$folder/munge.pid" --log-file="$folder/munge.log" --seed-file="$folder/munge.seed"

# The nodes' names are addresses, so that the job's node list can be dialled as on a real cluster.
cat > "$SLURM_CONF" <<CONF
ClusterName=megarl
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd-%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2
NodeName=127.0.0.1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=16818 CPUs=1
NodeName=127.0.0.2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=16819 CPUs=1
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
slurmctld
slurmd -N 127.0.0.1
slurmd -N 127.0.0.2
for _ in {1..30}; do
  [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]] && exit 0
  sleep 1
done
tail "$folder"/*.log >&2
exit 1
