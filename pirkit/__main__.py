"""`python -m pirkit`."""

import sys

from pirkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
