width: 64
