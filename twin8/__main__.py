import sys

from twin8.cli import main

sys.exit(main())
