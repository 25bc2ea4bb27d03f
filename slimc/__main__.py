from slimc.cli import main

main()
