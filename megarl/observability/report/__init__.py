"""`megarl report`: one self-contained HTML page that compares the curves of runs."""
