import sys

from gapmed_bayes.cli import main

sys.exit(main())
