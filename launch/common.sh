# shellcheck shell=bash
# What the launchers share. They source it.

dry_run=false

# Prints the calling script's opening comment.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# The arguments as one line that a shell reads back unchanged.
quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

# Runs a command, or in a dry run prints it.
run() {
  if $dry_run; then quoted "$@"; else "$@"; fi
}

# Whether running again can help: a host was lost (75, 134) or killed (137, 143).
is_resumable() {
  [[ $1 =~ ^(75|134|137|143)$ ]]
}
