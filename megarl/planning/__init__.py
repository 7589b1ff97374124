"""Works out a job's memory and time from its config and its models' shapes, without weights."""
