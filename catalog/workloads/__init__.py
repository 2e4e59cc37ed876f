"""Five data pipelines under the names that their projects gave them. See docs/workloads.md.

Each module uses only what `catalog` and `loaders` export, so it can be copied and changed.
"""
