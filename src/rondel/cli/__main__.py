"""`python -m rondel.cli` is the `rondel` command."""

import sys

from rondel.cli import main

sys.exit(main())
