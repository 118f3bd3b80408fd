from dnspath.cli import main

main()
