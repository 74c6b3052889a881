import sys

from kvbaton.cli.main import main

sys.exit(main())
