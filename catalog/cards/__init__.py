"""Rows as HTML, for `catalog report` and `catalog view`.

`reading.py` reads rows, `card.py` decides how each value is shown, and `cards.html` lays that out.
Only that template makes markup, and it escapes all that it is given.
"""
