"""Whether a candidate replaces the best one, and whether the work is done. There is no I/O here."""
