"""`python -m catalog.workloads.web`."""

import sys

from catalog import ShardcatError
from catalog.workloads.web import main

if __name__ == "__main__":
    try:
        main()
    except ShardcatError as error:
        sys.exit(f"Error: {error}")
