"""Where trajectories begin and end."""
