#!/usr/bin/env bash
# On a TPU worker: `start`, `logs` or `stop SECONDS` for the trainer, which outlives the login.
# The run holds `lock` while it lives, so a process id left from before a reboot is never signalled.
set -euo pipefail
lib=$(cd "$(dirname "$0")" && pwd)
home=$(cd "$lib/../../.." && pwd)
cd "$home"

running() {
  ! flock -s -n lock true
}

start() {
  exec 9>lock
  if ! flock -w 2 9; then
    echo "error: $HOSTNAME is running already" >&2
    exit 2
  fi
  mkdir -p logs
  ln -sf "logs/$(date -u +%Y%m%d-%H%M%S)-$$.log" log
  rm -f status
  : >log
  setsid nohup bash "$lib/tpu_worker.sh" supervise >>log 2>&1 </dev/null &
  echo $! >pid
  echo "$HOSTNAME: started"
}

supervise() {
  trap 'echo $? >"$home/status"' EXIT
  # shellcheck source=launch/lib/train.sh
  source "$lib/train.sh"
}

# Ends when the trainer does, and with its status.
logs() {
  if [[ ! -e log ]]; then
    echo "no run was started here" >&2
    exit 2
  fi
  if running; then tail -n +1 -s 0.2 --pid="$(<pid)" -f log; else cat log; fi
  if [[ ! -s status ]]; then
    echo "$HOSTNAME: the run was killed" >&2
    exit 137
  fi
  # gcloud takes 255 for a broken connection, and would run this again.
  exit $(($(<status) == 255 ? 1 : $(<status)))
}

stop() {
  if ! running; then
    echo "$HOSTNAME: nothing is running"
    return
  fi
  kill -TERM "$(<pid)" 2>/dev/null || true
  echo "$HOSTNAME: waiting up to $1 s for the run to save"
  if ! flock -s -w "$1" lock true; then
    kill -KILL -- "-$(<pid)"
    echo "$HOSTNAME: killed; the run will resume from its last checkpoint" >&2
    exit 1
  fi
  echo "$HOSTNAME: stopped"
}

"$@"
