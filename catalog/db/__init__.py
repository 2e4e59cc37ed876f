"""The catalog's file: connections, locks, records and views."""
