"""Reading XP folders: states, tables and logs."""
