"""Worker processes, in which users' rewards, tools and agents run beside decoding."""
