#!/bin/sh
# Written by gramway. It lets the processes of a job send each other lines of text.
usage='usage: "$GRAMWAY_PEER" [-t SECONDS] send RANK TEXT | receive RANK | exchange TEXT | barrier'
PATH=/usr/bin:/bin LC_ALL=C
folder=$GRAMWAY_POST own_rank=$GRAMWAY_WORLD_RANK size=$GRAMWAY_WORLD_SIZE deadline=
# The ranks from $first to $end - 1 share this process's folder.
first=$((own_rank - GRAMWAY_RANK)) end=$((own_rank - GRAMWAY_RANK + GRAMWAY_SIZE))

fail() {
  printf 'gramway peer: %s\n' "$2" >&2
  exit "$1"
}

is_number() {
  case $1 in '' | *[!0-9]* | 0?* | ????????*) return 1 ;; esac
}

is_local() {
  [ "$1" != all ] && [ "$1" -ge $first ] && [ "$1" -lt $end ]
}

check_rank() {
  is_number "$1" && [ "$1" -lt "$size" ] || fail 2 "give a rank from 0 to $((size - 1))"
  is_local "$1" || check_relay
}

check_relay() {
  [ "$GRAMWAY_RELAYED" = yes ] ||
    fail 1 'no co-allocator is running to reach the other subjobs; submit the request and wait for it'
}

# Set $number to how many messages of the kind $1 this process has sent or received.
load_count() {
  number=0 count_file=$folder/count.$own_rank.$1
  [ ! -s "$count_file" ] || read -r number <"$count_file"
  [ "$number" -lt 10000 ] || fail 1 'the limit of 10,000 such messages is reached; connect directly'
}

save_count() {
  echo $((number + 1)) >"$count_file"
}

write() {
  printf '%s\n' "$2" >"$folder/part.$own_rank.$$" && mv "$folder/part.$own_rank.$$" "$1" || exit 1
}

put() {
  case $2 in *'
'*) fail 2 'a message is one line; encode its newlines' ;; esac
  [ ${#2} -le 4096 ] || fail 2 'a message has at most 4096 bytes; connect directly'
  if [ "$1" = all ] || is_local "$1"; then write "$folder/$own_rank.$1.$number" "$2"; fi
  if ! is_local "$1" && [ "$size" -gt $((end - first)) ]; then
    write "$folder/out/$own_rank.$1.$number" "$2"
  fi
}

# Wait for the next message from rank $1 to $2, and put it in $text.
take() {
  file=$folder/$1.$2.$number gone=$folder/gone.$1 tries=0
  if is_local "$1"; then gone=$folder/out/left.$(($1 - first)); else : >>"$folder/out/listening"; fi
  until [ -e "$file" ]; do
    [ -d "$folder" ] || fail 1 'the job has ended'
    [ ! -e "$gone" ] || ended_rank=$1
    for range in "$folder"/ended.*; do
      range=${range##*/ended.}
      [ "$range" = '*' ] || [ "$1" -lt "${range%.*}" ] || [ "$1" -ge "${range#*.}" ] || ended_rank=$1
    done
    : "$folder"/none* "$folder"/out/none* # Listing a folder refreshes the NFS cache.
    [ ! -e "$file" ] || break
    [ "$ended_rank" != "$1" ] || fail 1 "rank $1 has ended without sending the message"
    [ -z "$deadline" ] || [ "$(date +%s)" -le "$deadline" ] || fail 3 "timed out waiting for rank $1"
    if [ $((tries += 1)) -lt 100 ]; then sleep 0.02; else sleep 0.2; fi
  done
  IFS= read -r text <"$file"
}

exchange() {
  [ "$size" -eq $((end - first)) ] || check_relay
  load_count all
  [ -e "$folder/$own_rank.all.$number" ] || put all "$1" # It exists if an earlier call timed out.
  rank=0 texts=
  while [ $rank -lt "$size" ]; do
    take $rank all
    texts="$texts$text
" rank=$((rank + 1))
  done
  save_count
}

[ -n "$folder" ] || fail 2 'this command works only in the processes of a job'
[ "$size" -gt 1 ] || first=0 end=1
mkdir -p "$folder" || exit
ended_rank=
if [ "$1" = -t ] && is_number "$2"; then
  deadline=$(($(date +%s) + $2))
  shift 2
fi
case $1.$# in
send.3) check_rank "$2" && load_count "to.$2" && put "$2" "$3" && save_count ;;
receive.2) check_rank "$2" && load_count "from.$2" && take "$2" "$own_rank" && save_count && printf '%s\n' "$text" ;;
exchange.2) exchange "$2" && printf %s "$texts" ;;
barrier.1) exchange '' ;;
*) fail 2 "$usage" ;;
esac
