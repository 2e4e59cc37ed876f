"""Each workload at its real shape with small bytes, beside the script that it replaces."""
