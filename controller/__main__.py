from pqslice.controller.cli.main import main

main()
