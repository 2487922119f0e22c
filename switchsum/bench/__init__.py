"""`switchsum bench`: `measure` starts a `rank` on each host of a lab, and `report` shows it."""
