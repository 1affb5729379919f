"""What made a result: its code, data, environment, defaults and parent."""
