"""The eager code around the compiled graphs: `prepare`, `unprepare` and `enable`."""
