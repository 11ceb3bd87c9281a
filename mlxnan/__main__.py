"""`python -m mlxnan`."""

import sys

from mlxnan.cli import main

sys.exit(main())
