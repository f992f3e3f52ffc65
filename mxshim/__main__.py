import sys

from mxshim.cli import main

sys.exit(main())
