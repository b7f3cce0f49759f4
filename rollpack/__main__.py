from rollpack.cli import main

main()
