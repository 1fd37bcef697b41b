#!/usr/bin/env bash
# Trains on a Cloud TPU VM or pod that exists already.
#
#   launch/tpu.sh start TPU [OPTIONS] [GCLOUD FLAGS] -- --config=FILE --workdir=DIR [...]
#   launch/tpu.sh logs  TPU [--worker=N] [GCLOUD FLAGS]
#   launch/tpu.sh stop  TPU [OPTIONS] [GCLOUD FLAGS]
#
# gcloud flags, such as --zone=ZONE and --project=PROJECT, go to its ssh and scp commands.
# With start, --env=NAME=VALUE sets an environment variable on every worker.
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
parse "$@"
need gcloud "see https://cloud.google.com/sdk/docs/install"

gcloud=(gcloud compute tpus tpu-vm) flags=() variables=() worker=all
for flag in ${tool_flags[@]+"${tool_flags[@]}"}; do
  case $flag in
    --env=[A-Za-z_]*=*) variables+=("${flag#--env=}") ;;
    --env*) fail "write --env=NAME=VALUE" ;;
    --worker=*) worker=${flag#*=} ;;
    --tunnel-through-iap) gcloud=(gcloud alpha compute tpus tpu-vm) flags+=("$flag") ;;
    *) flags+=("$flag") ;;
  esac
done
[[ $worker == all || $action == logs ]] || fail "$action acts on every worker; drop --worker"
flags+=("--worker=$worker")

home=.stepcredit # On each worker, under the login's home.

on_workers() {
  run "${gcloud[@]}" ssh "$name" "${flags[@]}" "--command=$1"
}

control() {
  local script=$home/code/launch/lib/tpu_worker.sh
  on_workers "if [ -f $script ]; then bash $script $*; else echo no run was started here >&2; exit 2; fi"
}

check_workers() {
  local states
  states=$(on_workers "mkdir -p -m 700 $home && { flock -s -n $home/lock echo idle || echo busy; }")
  [[ $states != *busy* ]] || fail "$name is running already; use $0 logs, or $0 stop"
  [[ $states != *idle*idle* || $workdir != \~/* ]] ||
    fail "the workers of a pod share no home folder; give a gs:// path as --workdir"
}

start() {
  check_workers
  make_scratch
  copy_code "$scratch/code" tpu
  if [[ ! $dry_run ]] && ((${#variables[@]})); then
    printf '%s\0' "${variables[@]}" >"$scratch/code/.launch/variables"
  fi
  COPYFILE_DISABLE=1 run tar -c -z -f "$scratch/code.tar.gz" -C "$scratch" code
  run "${gcloud[@]}" scp "$scratch/code.tar.gz" "$name:$home/" "${flags[@]}"
  on_workers "cd $home && rm -rf code && tar -x -z -f code.tar.gz && bash code/launch/lib/install.sh"
  # A step of its own: no worker starts unless all are ready, and all start together.
  control start
  [[ $detach ]] || control logs
}

case $action in
  start) start ;;
  logs) control logs ;;
  stop) control stop "$grace" ;;
esac
