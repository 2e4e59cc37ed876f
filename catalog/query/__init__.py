"""From SQL to tables and manifests."""
