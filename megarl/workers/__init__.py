"""Users' rewards, tools and agents run in worker processes, while their rank goes on decoding."""
