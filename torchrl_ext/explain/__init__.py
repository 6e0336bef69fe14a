"""``explain``: say what a trainer will do, from its facts and its hooks' plans.

``report`` has the function and its result, ``table`` puts the rules' ``Forecast`` into words, and
``trials`` plans a hook before a finding recommends it.
"""
