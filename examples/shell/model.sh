# The model, which train.sh sources.

loss() { # SLOPE
    LC_ALL=C awk -v slope="$1" 'BEGIN { print (slope - 3) ^ 2 }'
}

updated() { # SLOPE LR
    LC_ALL=C awk -v slope="$1" -v lr="$2" 'BEGIN { print slope - lr * 2 * (slope - 3) }'
}
