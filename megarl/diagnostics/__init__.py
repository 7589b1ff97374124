"""Holds the tools that check or time a job: doctor, selftest and the benchmarks."""
