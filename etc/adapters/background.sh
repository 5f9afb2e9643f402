#!/bin/sh
# A complete adapter, for a "scheduler" that runs each job at once, in the background.
# A job's id is its process group.
#
#   gramway init ~/site --service background=etc/adapters/background.sh
#   gramway adapter check ~/site background

verb=$1
shift
case $verb in
submit) # FILE: run it, and print the job's id
  setsid --fork env -i PATH=/usr/local/bin:/usr/bin:/bin \
    sh -c 'echo $$; exec sh "$0" </dev/null >/dev/null 2>&1' "$1" | head -n 1 # waits for the id
  ;;
poll) # ID...: print "ID tag=TAG STATE" for each job that has not ended; fail if ps fails
  processes=$(ps -A -o pid= -o stat= -o args= -ww) || exit 75
  printf '%s\n' "$processes" | awk 'match($0, /gw-[0-9]+-[0-9]+/) {
    print $1, "tag=" substr($0, RSTART, RLENGTH), ($2 ~ /^T/ ? "suspended" : "running") }'
  ;;
cancel) # ID: send TERM, and a second later KILL
  kill -s TERM -- "-$1" && kill -s CONT -- "-$1" && sleep 1
  kill -s KILL -- "-$1" 2>/dev/null || true
  ;;
suspend) kill -s STOP -- "-$1" ;;
resume) kill -s CONT -- "-$1" ;;
honours) echo queue project ;; # accepted and ignored: one queue, no accounting
*) exit 64 ;;                  # no such verb
esac
