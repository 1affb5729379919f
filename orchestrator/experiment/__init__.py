"""Projects, configs, signatures and the XP folder."""
