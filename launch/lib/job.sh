# shellcheck shell=bash
# On a host: enters the shipped code, and reads what the launcher left in it.
# Sets venv, extras and flags, and exports the user's variables.
# shellcheck disable=SC2034

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
venv=$(dirname "$PWD")/venv # Beside the code, so that the next start finds it installed.
extras=$(<.launch/extras)
flags=()
while IFS= read -r -d '' word; do flags+=("$word"); done <.launch/flags
if [[ -f .launch/variables ]]; then
  while IFS= read -r -d '' word; do export "${word?}"; done <.launch/variables
fi
