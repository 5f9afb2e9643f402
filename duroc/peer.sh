#!/bin/sh
# Written by gramway. It lets the processes of a job send each other lines of text.
usage='usage: "$GRAMWAY_PEER" [-t SECONDS] send RANK TEXT | receive RANK | exchange TEXT | barrier'
PATH=/usr/bin:/bin LC_ALL=C
post=$GRAMWAY_POST me=$GRAMWAY_WORLD_RANK size=$GRAMWAY_WORLD_SIZE deadline=
# The ranks from $first to just below $end share our folder.
first=$((me - GRAMWAY_RANK)) end=$((me - GRAMWAY_RANK + GRAMWAY_SIZE))

fail() {
  printf 'gramway peer: %s\n' "$2" >&2
  exit "$1"
}

is_number() {
  case $1 in '' | *[!0-9]* | 0?* | ????????*) return 1 ;; esac
}

is_near() {
  [ "$1" != all ] && [ "$1" -ge $first ] && [ "$1" -lt $end ]
}

check_rank() {
  is_number "$1" && [ "$1" -lt "$size" ] || fail 2 "give a rank from 0 to $((size - 1))"
  is_near "$1" || check_relay
}

check_relay() {
  [ "$GRAMWAY_RELAYED" = yes ] ||
    fail 1 'no co-allocator has stayed to reach the other subjobs; wait for the request'
}

# $number is how often we have done that before.
recall() {
  number=0 tally=$post/count.$me.$1
  [ ! -s "$tally" ] || read -r number <"$tally"
  [ "$number" -lt 10000 ] || fail 1 'that is the 10,001st such message; connect directly'
}

remember() {
  echo $((number + 1)) >"$tally"
}

write() {
  printf '%s\n' "$2" >"$post/part.$me.$$" && mv "$post/part.$me.$$" "$1" || exit 1
}

put() {
  case $2 in *'
'*) fail 2 'a message is one line; encode it' ;; esac
  [ ${#2} -le 4096 ] || fail 2 'a message has at most 4096 bytes; connect directly'
  if [ "$1" = all ] || is_near "$1"; then write "$post/$me.$1.$number" "$2"; fi
  if ! is_near "$1" && [ "$size" -gt $((end - first)) ]; then
    write "$post/out/$me.$1.$number" "$2"
  fi
}

# $text is the message from $1 to $2.
take() {
  file=$post/$1.$2.$number gone=$post/gone.$1 tries=0
  if is_near "$1"; then gone=$post/out/left.$(($1 - first)); else : >>"$post/out/listening"; fi
  until [ -e "$file" ]; do
    [ -d "$post" ] || fail 1 'the job has ended'
    [ ! -e "$gone" ] || has_gone=$1
    for range in "$post"/ended.*; do
      range=${range##*/ended.}
      [ "$range" = '*' ] || [ "$1" -lt "${range%.*}" ] || [ "$1" -ge "${range#*.}" ] || has_gone=$1
    done
    : "$post"/none* "$post"/out/none* # a listing makes NFS look again
    [ ! -e "$file" ] || break
    [ "$has_gone" != "$1" ] || fail 1 "rank $1 has ended without sending it"
    [ -z "$deadline" ] || [ "$(date +%s)" -le "$deadline" ] || fail 3 "rank $1 sent nothing in time"
    if [ $((tries += 1)) -lt 100 ]; then sleep 0.02; else sleep 0.2; fi
  done
  IFS= read -r text <"$file"
}

exchange() {
  [ "$size" -eq $((end - first)) ] || check_relay
  recall all
  [ -e "$post/$me.all.$number" ] || put all "$1" # it is there if we timed out before
  rank=0 texts=
  while [ $rank -lt "$size" ]; do
    take $rank all
    texts="$texts$text
" rank=$((rank + 1))
  done
  remember
}

[ -n "$post" ] || fail 2 'this is for the processes of a job'
[ "$size" -gt 1 ] || first=0 end=1
mkdir -p "$post" || exit
has_gone=
if [ "$1" = -t ] && is_number "$2"; then
  deadline=$(($(date +%s) + $2))
  shift 2
fi
case $1.$# in
send.3) check_rank "$2" && recall "to.$2" && put "$2" "$3" && remember ;;
receive.2) check_rank "$2" && recall "from.$2" && take "$2" "$me" && remember && printf '%s\n' "$text" ;;
exchange.2) exchange "$2" && printf %s "$texts" ;;
barrier.1) exchange '' ;;
*) fail 2 "$usage" ;;
esac
