#!/usr/bin/env bash
# On a host: runs the trainer, and exits with its status. TERM or USR1 makes it save and exit.
#
# Slurm signals every process of a task, and the environment workers must live to finish the
# iteration. So Slurm sends USR1, which they all ignore, and the trainer alone gets TERM from here.
set -euo pipefail
# shellcheck source=launch/lib/job.sh
source "$(dirname "${BASH_SOURCE[0]}")/job.sh"

export PATH=$venv/bin:$PATH PYTHONUNBUFFERED=1
trap '' USR1
"$venv/bin/python" experiments/run.py "${flags[@]}" &
trainer=$!
trap 'trap "" TERM USR1; kill -TERM "$trainer" 2>/dev/null || true' TERM USR1

# A trapped signal ends `wait` early. Once the trainer has gone, `wait` gives its own status.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done
status=0
wait "$trainer" || status=$?
echo "$HOSTNAME: the trainer exited with status $status"
exit "$status"
