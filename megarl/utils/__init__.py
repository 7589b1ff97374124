"""Small parts that know nothing of RL: errors, text files, statistics, worker processes."""
