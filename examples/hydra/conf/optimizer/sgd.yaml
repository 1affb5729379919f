momentum: 0.0
