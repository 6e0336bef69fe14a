"""Small tools that every feature uses, and that know nothing of trainers."""
