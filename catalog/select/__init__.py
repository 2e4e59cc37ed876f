"""`catalog select` and `catalog mix`. The work is done by the queries in sql/."""
