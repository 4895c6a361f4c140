"""What differs between the kinds of script.

The module for a `Kind` has `record(check)`, which makes the first run, and `install(probe)`, which installs a
rank's hooks.
"""
