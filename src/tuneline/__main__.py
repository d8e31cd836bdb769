"""`python -m tuneline`."""

from tuneline.cli.main import main

main()
