#!/bin/sh
# Four replicas train under torchft. One is killed and started again, and the others go on.
# It needs the extra `torchft`.
set -eu
script=$(dirname "$0")/replicas.py lab=replicas-$$ log=$(mktemp)
trap 'switchsum lab down $lab; rm "$log"' EXIT
trap exit INT TERM
export TORCHFT_LIGHTHOUSE=http://h1:29510 RUST_LOG=warn

replica() {
    switchsum run --lab $lab --hosts "h$1" --job replicas -- python "$script" "$1"
}

switchsum lab up $lab --topo star:4
switchsum lab exec $lab h1 -- torchft_lighthouse --bind 0.0.0.0:29510 --min_replicas 3 \
    --quorum_tick_ms 10 --heartbeat_timeout_ms 3000 >/dev/null 2>&1 &
others=
for number in 1 2 3; do
    replica $number &
    others="$others $!"
done
replica 4 >"$log" 2>&1 &
victim=$!
until grep -q "4 replicas" "$log"; do
    kill -0 $victim || { cat "$log"; exit 1; }
    sleep 0.1
done
echo "killing replica 4"
switchsum lab kill $lab h4
switchsum lab start $lab h4
replica 4
for each in $others; do
    wait "$each"
done
