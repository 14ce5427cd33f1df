# shellcheck shell=bash
# Sourced by each file of tests/system/. It leaves the shell at the top of the
# checkout, with a folder $scratch that goes away at the end.

set -euo pipefail
part=${0##*/}
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
: "${RESULTS:?run this through tests/run}"
PATH=$KUBE_BIN:$PATH:/usr/sbin:/sbin
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
skip_reason=

# needs [root|isolation|PROGRAM]...: the checks up to the next `needs` are skipped without these.
needs() {
  local need
  skip_reason=
  for need; do
    case $need in
      root) [[ $EUID == 0 && $(awk '{ print $3; exit }' /proc/self/uid_map) -gt 1 ]] ;;
      isolation) tests/lab/isolate printenv LAB_ISOLATED >/dev/null ;;
      *) command -v "$need" >/dev/null ;;
    esac || skip_reason+="${skip_reason:+, }$need"
  done
  skip_reason=${skip_reason:+needs $skip_reason}
}

can_run() { [[ -z $skip_reason ]]; }

# check FUNCTION [ARGUMENT...]: one test. It fails at its first failing command.
check() {
  local name="$part: ${1//_/ }${2:+ (${*:2})}" outcome status
  if can_run; then
    set +e # not `||`, which would turn -e off inside too
    (
      set -eE
      shopt -s inherit_errexit
      trap 'echo "${BASH_SOURCE[0]}:$LINENO: failed: $BASH_COMMAND" >&2' ERR
      "$@"
    ) </dev/null >"$scratch/check.log" 2>&1
    status=$?
    set -e
    if ((status == 0)); then outcome="passed $name"; else outcome="failed $name"; fi
    ((status == 0)) || { tail -n 40 "$scratch/check.log"; after_failure; }
  else
    outcome="skipped $name: $skip_reason"
  fi
  echo "$outcome" | tee -a "$RESULTS"
}

# A part redefines this to show its logs.
after_failure() { :; }

# `! COMMAND` never trips -e.
refute() { if "$@"; then echo "should have failed: $*" >&2; return 1; fi; }

equal() { [[ $1 == "$2" ]] || { printf 'expected: %s\n     got: %s\n' "$2" "$1" >&2; return 1; }; }

contains() { [[ $1 == *"$2"* ]] || { printf 'expected within: %s\n            got: %s\n' "$2" "$1" >&2; return 1; }; }

within() { # SECONDS COMMAND...: tries every $POLL seconds, by default 1
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || { echo "not within $1 s: ${*:2}" >&2; return 1; }
    sleep "${POLL:-1}"
  done
}

completes_a_join() { # BINARY: as client and as server, from outside the checkout
  (cd "$scratch" && NODE_AUTHORIZER_BIN=$1 "$OLDPWD/tests/demo")
}
