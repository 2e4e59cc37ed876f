"""`catalog view`: a page for looking at rows, selections and training steps.

    page/ --request--> server.py --> child.py --> a function of jobs.py --messages--> page/

The server opens neither the catalog nor a shard. Each request is a job in a new process, which
holds the catalog only while it queries, and ends at a time limit or when the page stops listening.
"""
