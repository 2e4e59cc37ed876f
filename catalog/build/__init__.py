"""`catalog build`: from files to rows in the catalog."""
