"""Save a run, and go on from the save as if it had never stopped. Start reading at ``hook``."""
