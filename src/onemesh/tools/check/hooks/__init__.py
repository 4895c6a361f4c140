"""What each rank records while the script runs, or takes over from the recorded run."""
