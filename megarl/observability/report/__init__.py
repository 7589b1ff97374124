"""The command `megarl report` writes one self-contained HTML page that compares runs."""
