"""What each op means for sharding: its factor rule and, where it needs one, its local form."""
