#!/bin/sh
# Two jobs, and a switch with room for one. The first gossips while the urgent one runs.
set -eu
script=$(dirname "$0")/gossip.py lab=compete-$$ folder=$(mktemp -d)
trap 'switchsum lab down $lab; rm -r "$folder"' EXIT
trap exit INT TERM

# Waits until the first job is on that path.
await() {
    until switchsum ctl jobs --lab $lab | grep -Eq "^first +2 +$1 "; do
        kill -0 $first
        sleep 0.5
    done
}

switchsum lab up $lab --topo star:2 --slots 512 --policy fifo
switchsum ctl priority urgent 2 --lab $lab
switchsum run --lab $lab --job first -- python "$script" --until "$folder/stop" &
first=$!
await switch
switchsum run --lab $lab --job urgent -- python "$script"
await switch
touch "$folder/stop"
wait $first
