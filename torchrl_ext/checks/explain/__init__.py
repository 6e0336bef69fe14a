"""Say what a trainer will do, and list its traps."""
