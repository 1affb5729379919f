#!/bin/sh
# Fits the slope of y = 3x by gradient descent, and goes on from its checkpoint if there is one.
#
#     ./train.sh LR STEPS OUT [METRICS]
#
# The result is OUT/slope.txt. Each step appends a JSON line to METRICS, or to OUT/metrics.jsonl.
set -eu
lr=$1 steps=$2 out=$3
metrics=${4:-$out/metrics.jsonl}
. "$(dirname "$0")/model.sh"

mkdir -p "$out"
step=0 slope=0
if [ -f "$out/checkpoint.txt" ]; then
    read -r step slope <"$out/checkpoint.txt"
fi

while [ "$step" -lt "$steps" ]; do
    step=$((step + 1))
    slope=$(updated "$slope" "$lr")
    echo "{\"step\": $step, \"loss\": $(loss "$slope")}" >>"$metrics"
    echo "$step $slope" >"$out/next.txt"
    mv "$out/next.txt" "$out/checkpoint.txt"
done
echo "$slope" >"$out/slope.txt"
echo "The slope is $slope after $step steps."
