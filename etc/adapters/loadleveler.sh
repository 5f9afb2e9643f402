#!/bin/sh
# An adapter for IBM LoadLeveler, as a script. It has not been tested on a real LoadLeveler.
#
#   [services.jobmanager-loadleveler]
#   adapter = "loadleveler.sh"
#   launcher = "poe"
#   mpi_launcher = "poe"
#
# gramway has checked that the RSL_ variables used here are plain words.

verb=$1
shift
case $verb in
submit)
  reply=$({
    echo "# @ job_name = $GRAMWAY_TAG"
    echo "# @ executable = $1"
    echo "# @ output = /dev/null"
    echo "# @ error = /dev/null"
    echo "# @ restart = no"
    [ -z "$RSL_QUEUE" ] || echo "# @ class = $RSL_QUEUE"
    [ -z "$RSL_PROJECT" ] || echo "# @ account_no = $RSL_PROJECT"
    [ -z "$RSL_MAX_WALL_TIME" ] || echo "# @ wall_clock_limit = $((RSL_MAX_WALL_TIME * 60))"
    if [ "$RSL_COUNT" -gt 1 ]; then
      echo "# @ job_type = parallel"
      echo "# @ node = ${RSL_HOST_COUNT:-1}"
      echo "# @ total_tasks = $RSL_COUNT"
    fi
    echo "# @ queue"
  } | llsubmit -) || exit
  # The job is "host.123", and its one step, which llq lists, is "host.123.0".
  printf '%s\n' "$reply" | sed -n 's/.*The job "\([^"]*\)".* has been submitted.*/\1.0/p'
  ;;
poll)
  queue=$(llq -u "$(id -un)" -r %id %st %jn) || exit 75
  printf '%s\n' "$queue" | while IFS='!' read -r id state name; do
    job="$id tag=${name%% *}"
    case $id:$state in
    *"no job status"*) ;;
    *:I | *:D | *:P | *:NQ | *:XP) echo "$job pending" ;;
    *:H | *:S | *:HS) echo "$job held the job is held" ;;
    *:R | *:ST | *:CP | *:CK | *:V | *:VP) echo "$job running" ;;
    *:E | *:EP | *:MP) echo "$job suspended" ;;
    *:C) echo "$job done" ;;
    *:CA | *:RM | *:X | *:NR | *:TX) echo "$job failed its state is $state" ;;
    *:?*) echo "$job unchanged" ;;
    *) echo "$id" ;; # an unreadable line makes the poll fail, so the queue does not seem empty
    esac
  done
  ;;
find)
  queue=$(llq -u "$(id -un)" -r %id %jn) || exit 75
  printf '%s\n' "$queue" | sed -n "s/!$1\$//p"
  ;;
cancel) llcancel "$1" ;;
hold) llhold "$1" ;;
release) llhold -r "$1" ;;
honours) echo queue project host_count ;;
*) exit 64 ;;
esac
