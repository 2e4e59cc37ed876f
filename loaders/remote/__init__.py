"""Object storage: `stores` talks to it, `files` makes objects files, and `spans` fetches rows."""
