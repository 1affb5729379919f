"""Projects: finding one, its settings, its XP folder and its scaffold."""
