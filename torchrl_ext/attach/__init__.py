"""How hooks join a trainer: all of them plan, and then all edits are made, or none.

``hook`` is their base class, ``priority`` their order, and ``attachment`` starts and ends them.
"""
