"""How often an off-policy learner updates, and how often its target network follows."""
