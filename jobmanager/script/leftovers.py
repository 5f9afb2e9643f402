"""The part of the job script that ends the processes which a program has left running.

They would change the files of a checkpoint or of the next attempt, and not every scheduler ends
them. Each is found by a variable that it has inherited.
"""

_MARK = 'GRAMWAY_PROCESS="$GRAMWAY_JOB_ID.$gramway_task.$1"'

#: This runs in the process that then becomes the program. `$1` is its rank.
MARK = f"export {_MARK}"

# They first get two seconds, since one may still be writing what the program has given it.
END = f"""\
  for gramway_signal in 0 0 TERM KILL KILL; do
    gramway_pids=$(command -p grep -lszxF {_MARK} /proc/[0-9]*/environ |
      command -p tr -cd '0-9\\n')
    [ "$gramway_pids" ] || break
    echo "$gramway_pids" | command -p xargs /bin/sh -c 'kill "-$0" "$@"' $gramway_signal 2>/dev/null
    command -p sleep 1
  done
"""
